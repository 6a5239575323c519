"""Who may use the direct socket, what a descriptor allows, and what a bad client costs others."""

import contextlib
import fcntl
import json
import os
import random
import shutil
import subprocess
import sys
import textwrap

import pytest

from mdsfs.cache import folder as cache_folder
from mdsfs.direct import server
from mdsfs.direct.protocol import MAX_REQUEST_BYTES
from mdsfs.direct.server import MAX_CONNECTIONS_PER_USER
from tests.direct import client
from tests.direct.oracle import SEED, try_request
from tests.rig.corpus import Corpus
from tests.rig.environment import ROOT, wait_until
from tests.rig.mds import read_index
from tests.rig.needs import need
from tests.rig.patching import constant

CORPUS = Corpus(shards=6, per_shard=20, mean_tokens=2000)
GUEST = 61002


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return CORPUS.write(tmp_path_factory.mktemp("data"))


def warm(mounted, index=0):
    assert mounted.value("input_ids", index).read_bytes() == CORPUS.tokens(index).tobytes()
    return mounted / "batches/4"


@pytest.fixture(scope="module")
def served(data, module_mount):
    need("root")
    return module_mount(data, allow_other=True)


def run_as(uid, folder, code, *, in_container=False):
    """Runs code in the folder, with the client's names, and gives what it prints."""
    start = f"from tests.direct.client import *\nos.chdir({str(folder)!r})\nos.setuid({uid})\n"
    command = ["unshare", "--mount"] * in_container + [sys.executable, "-c"]
    done = subprocess.run(
        [*command, start + textwrap.dedent(code)], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_no_listing_shows_the_file(served):
    assert os.listdir(served / "batches/4") == ["000000"]


def test_a_user_who_cannot_read_the_mount_gets_nothing(data, mount):
    need("root")
    folder = warm(mount(data, allow_other=True, file_mode="0400"))
    given = client.grant(folder)
    said = run_as(
        GUEST,
        folder,
        f"""
        try:
            grant(".")
        except PermissionError:
            print("denied")
        for message in b"0" * 32, request([[0, 0, 1]]), {given["loader"].encode()!r}:
            print(answer(connect({given["socket"]!r}), message))
        """,
    )
    assert said.splitlines() == ["denied", *["(b'', [])"] * 3]


def test_a_secret_works_once(served):
    given = client.grant(served / "batches/4")
    for expected in given["daemon"].encode(), b"":
        with client.connect(given["socket"]) as connection:
            assert client.answer(connection, given["loader"].encode())[0] == expected


@pytest.mark.parametrize(("uid", "in_container"), [(GUEST, False), (GUEST, True), (0, True)])
def test_a_descriptor_gives_no_more_than_reading(served, uid, in_container):
    code = """
        fd = first_shard(".")
        print(int.from_bytes(os.pread(fd, 4, 0), "little"), can_write(fd))
    """
    said = run_as(uid, warm(served), code, in_container=in_container)
    assert said == f"{CORPUS.per_shard} False"


def test_a_container_is_still_served_after_the_cache_is_deleted(data, mount):
    need("root")
    mounted = mount(data)
    warm(mounted, 1)
    shutil.rmtree(mounted.cache_dir)
    warm(mounted, 30)
    warm(mounted, 0)
    code = 'print(can_write(first_shard(".") + 0))'
    assert run_as(0, mounted / "batches/4", code, in_container=True) == "False"


def test_a_file_that_the_reader_could_then_write_is_not_lent(tmp_path, mount):
    need("root")
    data = CORPUS.write(tmp_path / "data", compression=None)
    (data / "shard.00000.mds").chmod(0o666)
    folder = warm(mount(data, allow_other=True))
    assert run_as(GUEST, folder, 'print(first_shard("."))') == "None"
    assert run_as(0, folder, 'print(first_shard(".") > 0)') == "True"


BAD_REQUESTS = {
    "a byte": b"\xff",
    "half a head": bytes(16),
    "half a span": client.request([[0, 0, 1]])[:-8],
    "too long": client.request(*[[[0, 0, 1]]] * (MAX_REQUEST_BYTES // 32)),
    "no such lane": client.request([[1, 0, 1]]),
    "before the start": client.request([[0, -1, 1]]),
    "past the end": client.request([[0, len(CORPUS) - 1, 2]]),
    "too large a batch": client.request([[0, 0, 3], [0, 9, 2]]),
    "an overflowing step": client.request([[0, 2**63 - 1, 1]]),
    "an empty span": client.request([[0, 0, 0]]),
    "a batch with no end": client.request([[0, 0, 1]])[:-8] + bytes(8),
    "fewer held than counted": client.request(held=[1, 2])[:-8],
    "reached too far": client.request([[0, 0, 1]], reached=1),
}


@pytest.mark.parametrize("message", BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_a_bad_request_ends_only_its_own_connection(served, message):
    folder = warm(served)
    with client.admitted(folder) as bad, client.admitted(folder) as good:
        assert client.answer(bad, message) == (b"", [])
        reply, descriptors = client.answer(good, client.request([[0, 0, 4]], [[0, 4, 4]]))
    assert (json.loads(reply)["batches"], len(descriptors)) == (2, 2)
    list(map(os.close, descriptors))


def test_only_a_client_that_waits_has_a_shard_fetched_and_a_held_one_is_not_lent(data, mount):
    def ask(**how):
        reply, descriptors = client.answer(connection, client.request([[0, 100, 1]], **how))
        list(map(os.close, descriptors))
        reply = json.loads(reply)
        return reply["batches"], [lent[0] for lent in reply.get("lent", ())], len(descriptors)

    with client.admitted(mount(data) / "batches/4") as connection:
        assert ask() == (0, [], 0)
        assert ask(waits=True) == (1, [5], 2)
        assert ask(held=[5, 10**9]) == (1, [], 1)


def test_a_client_that_asks_and_never_reads_is_dropped(served):
    with client.admitted(warm(served)) as connection, pytest.raises(ConnectionError):
        for _ in range(100_000):
            connection.send(client.request([[0, 0, 1]]))


def test_one_users_idle_connections_leave_room_for_another(served):
    folder = warm(served)
    with contextlib.ExitStack() as stack:
        with pytest.raises(AssertionError):
            for _ in range(MAX_CONNECTIONS_PER_USER + 1):
                stack.enter_context(client.admitted(folder))
        assert run_as(GUEST, folder, 'print(first_shard(".") > 0)') == "True"

    def is_admitted():
        with contextlib.suppress(AssertionError), client.admitted(folder):
            return True

    wait_until(is_admitted, "room for a new connection")


def test_a_silent_handshake_is_ended(data, mount):
    patch = constant(server, "HANDSHAKE_SECONDS", 0.1)
    with client.connect(client.grant(mount(data, patch=patch) / "batches/4")["socket"]) as silent:
        assert silent.recv(1) == b""


@pytest.mark.parametrize("lock", [fcntl.LOCK_SH, fcntl.LOCK_EX])
def test_a_clients_lock_neither_keeps_a_shard_nor_hides_it(data, faulty, mount, lock):
    store, size = faulty(data), max(entry["raw_data"]["bytes"] for entry in read_index(data))
    patch = constant(cache_folder, "_PIN_SECONDS", 0)
    mounted = mount(store, cache_size=size + 40_000, patch=patch)
    fd = client.first_shard(warm(mounted))
    fcntl.flock(fd, lock)
    mounted.kill_daemon()
    assert mounted.value("id", 1).read_text() == CORPUS.name(1)
    assert len(store.gets()) == 1
    warm(mounted, 50)
    assert os.fstat(fd).st_size == 0  # So the descriptor keeps no disk space either.
    os.close(fd)


def test_a_client_that_locks_every_shard_holds_up_no_prefetch(data, faulty, mount):
    store, size = faulty(data), max(entry["raw_data"]["bytes"] for entry in read_index(data))
    patch = constant(cache_folder, "_PIN_SECONDS", 0)
    mounted = mount(store, cache_size=2 * size + 50_000, patch=patch)
    descriptors = []
    for index in 100, 80:
        with client.admitted(warm(mounted, index)) as connection:
            descriptors += client.answer(connection, client.request([[0, index, 1]]))[1]
        fcntl.flock(descriptors[-1], fcntl.LOCK_SH)
    warm(mounted, 0)
    for index in range(1, CORPUS.per_shard):
        warm(mounted, index)
    wait_until(lambda: store.gets("shard.00001.*"), "the next shard to be prefetched")
    list(map(os.close, descriptors))


def test_an_altered_request_is_refused_or_lies_within_the_folder():
    dice, outcomes = random.Random(0), set()
    for _ in range(10_000):
        message = bytearray(SEED)
        for _ in range(dice.randint(1, 3)):
            word = dice.choice([dice.randrange(-2, 40), 2**63 - dice.randint(1, 9), 2**62])
            at, size = 8 * dice.randrange(len(message) // 8), dice.choice([8] * 9 + [0, 1, 32])
            message[at : at + size] = word.to_bytes(8, sys.byteorder, signed=True)
        outcomes.add(try_request(bytes(message)))
    assert outcomes == {True, False}
