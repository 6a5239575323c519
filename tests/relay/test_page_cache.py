"""What is left in the page cache."""

import errno
import itertools
import os
import re
import socket
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from mdsfs.relay import protocol
from mdsfs.relay.kernel import wire
from tests.relay.kernel import FIRST_FILE, WarmRelay
from tests.rig.corpus import Corpus

INODE, CONTENT = 9, bytes(range(256)) * 4096
PUSH, DROP = wire.NOTIFY_STORE, wire.NOTIFY_INVAL_INODE


def push_from_daemon(pages):
    daemon, relay = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with daemon, relay:
        protocol.send(daemon, "push", {"inode": INODE, "size": len(CONTENT)}, CONTENT)
        pages.push_from_daemon(protocol.receive(relay))


def test_a_large_file_is_dropped_after_its_first_use_and_never_under_a_handle():
    relay = WarmRelay()
    device, workers, pages = relay.device, relay.workers, relay.pages

    def use(handles):
        device.sent.clear()
        for unique in range(1, handles + 1):
            push_from_daemon(pages)
            pages.open(unique, INODE)
            workers.finish()
        for _ in range(handles):
            assert device.pages[INODE] == CONTENT
            pages.release(INODE)
            workers.finish()
        return device.notifications()

    assert use(2) == [PUSH, DROP]
    assert use(1) == [PUSH]
    assert use(1) == []


def test_an_open_waits_for_a_push_or_a_drop_that_is_under_way():
    relay = WarmRelay()
    push_from_daemon(relay.pages)
    relay.pages.open(101, INODE)
    assert not relay.device.sent
    relay.workers.finish()
    relay.pages.release(INODE)
    relay.pages.open(102, INODE)
    relay.workers.finish()
    assert [sent.unique or sent.code for sent in relay.device.sent] == [PUSH, 101, DROP, 102]


@pytest.mark.parametrize("failing", range(3))
def test_when_answering_one_open_raises_it_gets_eio_and_the_others_are_answered(failing):
    relay, calls = WarmRelay(), itertools.count()
    relay.describe([[(protocol.LITERAL, 0, len(CONTENT))]], CONTENT)
    opens = [relay.open(0) for _ in range(3)]

    def answer(unique, inode, real=relay.pages.open):
        assert next(calls) != failing
        real(unique, inode)

    relay.pages.open = answer
    relay.workers.finish()
    assert relay.device.answers() == dict.fromkeys(opens, 0) | {opens[failing]: -errno.EIO}
    assert FIRST_FILE not in relay.pages.busy and not relay.forwarder.has_requests()


def test_batches_that_are_read_each_epoch_come_from_the_page_cache(mount, tmp_path):
    corpus = Corpus(shards=2, per_shard=200)
    m = mount(corpus.write(tmp_path / "data"))
    folder = m / "batches/100/000000"
    truth = b"".join(corpus.tokens(i).tobytes() for i in range(400))

    def written():
        return int(re.search(r"wchar: (\d+)", Path(f"/proc/{m.pid}/io").read_text())[1])

    def sent_in_an_epoch():
        before = written()
        batches = [load_file(folder / name) for name in os.listdir(folder)]
        assert b"".join(batch["input_ids"].tobytes() for batch in batches) == truth
        return written() - before

    assert sent_in_an_epoch() > len(truth)
    sent_in_an_epoch()
    assert sent_in_an_epoch() < len(truth) / 10
