"""What is left in the page cache."""

import os
import re
from pathlib import Path

from safetensors.numpy import load_file

from mdsfs.relay.kernel import wire
from mdsfs.relay.warm.page_cache import PageCache
from tests.relay.kernel import FakeDevice, ManualWorkers, new_counts
from tests.rig.corpus import Corpus

INODE, CONTENT = 9, bytes(1 << 20)
PUSH, DROP = wire.NOTIFY_STORE, wire.NOTIFY_INVAL_INODE


def test_a_large_file_is_dropped_after_its_first_use_and_never_under_a_handle():
    device, workers = FakeDevice(), ManualWorkers()
    pages = PageCache(device, workers, new_counts())

    def use(handles):
        device.sent.clear()
        for unique in range(1, handles + 1):
            if not pages.holds(INODE):
                pages.push(INODE, len(CONTENT), lambda: [CONTENT])
            pages.open(unique, INODE)
            workers.finish()
        for _ in range(handles):
            assert DROP not in device.notifications()
            pages.release(INODE)
            workers.finish()
        return device.notifications()

    assert use(2) == [PUSH, DROP]
    assert use(1) == [PUSH]
    assert use(1) == []


def test_an_open_waits_for_a_push_or_a_drop_that_is_under_way():
    device, workers = FakeDevice(), ManualWorkers()
    pages = PageCache(device, workers, new_counts())
    pages.push(INODE, len(CONTENT), lambda: [CONTENT])
    pages.open(1, INODE)
    assert not device.sent
    workers.finish()
    pages.release(INODE)
    pages.open(2, INODE)
    workers.finish()
    assert [sent.unique or sent.code + 100 for sent in device.sent] == [104, 1, 102, 2]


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
