"""The relay's protocol, with no mount."""

import errno
import os
import random
import resource
import socket
from types import SimpleNamespace

import pytest

from mdsfs.relay import protocol
from mdsfs.relay.kernel import forwarding, wire
from mdsfs.relay.kernel.forwarding import Forwarder
from tests.relay.kernel import FIRST_FILE, FakeDevice, new_counts, reply_to, request, unique_of

TIMEOUT = 120


class Rig:
    def __init__(self):
        self.now, self.room, self.inbox = 0.0, 1 << 30, []
        self.device, self.abandoned = FakeDevice(), []
        self.forwarder = Forwarder(self.device, None, new_counts(), TIMEOUT, lambda: self.now)
        self.start_daemon()

    def start_daemon(self):
        self.inbox = []
        self.forwarder.connect(self._deliver, self.abandoned.append)

    def _deliver(self, data):
        if wire.REQUEST.unpack_from(data)[1] == wire.INIT:
            assert not self.inbox
        elif len(self.inbox) >= self.room:
            return False
        else:
            self.inbox.append(data)
        return True

    def ask(self, inode):
        self.forwarder.forward(data := request(wire.GETATTR, inode))
        return data

    def replace_daemon(self, crashed):
        self.forwarder.disconnect(crashed=crashed)
        self.start_daemon()

    def second_passes(self):
        self.now += 1
        self.forwarder.on_alive()
        self.forwarder.tick()


@pytest.fixture
def rig():
    return Rig()


def test_under_random_kills_each_request_is_answered_once(rig):
    rng, asked = random.Random(3), []
    rig.room = 5
    for _ in range(3000):
        if (roll := rng.random()) < 0.4:
            asked.append(rig.ask(rng.randrange(9)))
        elif roll < 0.95 and rig.inbox:
            answer = reply_to(rig.inbox.pop(rng.randrange(len(rig.inbox))))
            rig.forwarder.on_reply(answer)
            rig.forwarder.on_reply(answer)
        elif roll >= 0.95:
            rig.replace_daemon(crashed=False)
    while rig.inbox:
        rig.forwarder.on_reply(reply_to(rig.inbox.pop()))
    assert len(rig.device.sent) == len(asked)
    assert rig.device.answers() == dict.fromkeys(map(unique_of, asked), 0)


@pytest.mark.parametrize("seed", range(20))
def test_only_the_request_that_crashes_daemons_gets_eio(rig, seed):
    """Among quick requests, and others that wait long for the store."""
    rng, inodes = random.Random(seed), list(range(8))
    rng.shuffle(inodes)
    asked = {inode: rig.ask(inode) for inode in inodes}
    poison, slow, crashes = asked[0], [asked[1], asked[2]], 0
    while len(rig.device.sent) < len(asked):
        if poison in rig.inbox:
            crashes += 1
            rig.replace_daemon(crashed=True)
            continue
        for data in [data for data in rig.inbox if data not in slow or rig.now > 100]:
            rig.inbox.remove(data)
            rig.forwarder.on_reply(reply_to(data))
        if poison not in rig.inbox:
            rig.second_passes()
        assert rig.now < 200
    expected = dict.fromkeys(map(unique_of, asked.values()), 0)
    assert rig.device.answers() == expected | {unique_of(poison): -errno.EIO}
    assert 3 <= crashes <= 6


def test_a_repeat_of_a_poisonous_request_fails_at_once_for_a_minute(rig):
    rig.ask(7)
    for _ in range(3):
        assert not rig.device.sent
        rig.replace_daemon(crashed=True)
    repeat, other = rig.ask(7), rig.ask(8)
    assert (rig.device.answers()[unique_of(repeat)], rig.inbox) == (-errno.EIO, [other])
    rig.now += 61
    assert rig.ask(7) in rig.inbox


def test_with_no_daemon_a_reader_waits_for_the_fetch_timeout(rig):
    early = rig.ask(1)
    rig.now += 1000
    rig.forwarder.disconnect(crashed=False)
    rig.now += TIMEOUT - 1
    late = rig.ask(2)
    rig.forwarder.tick()
    assert not rig.device.sent
    rig.second_passes()
    assert rig.device.answers() == {unique_of(early): -errno.EIO}
    rig.start_daemon()
    assert rig.inbox == [late]


def test_a_reader_that_waits_in_the_relay_can_be_killed_also_once_it_is_forwarded(rig, monkeypatch):
    killed = set()
    monkeypatch.setattr(forwarding, "is_being_ended", lambda pid, **_: pid in killed)
    held, moved = request(wire.GETATTR, 5, pid=1), request(wire.GETATTR, 6, pid=2)
    for data in (held, moved):
        rig.forwarder.hold(data)
        rig.forwarder.interrupt(unique_of(data))
    rig.forwarder.forward(moved)
    assert not rig.device.sent
    killed |= {1, 2}
    rig.second_passes()
    assert rig.device.answers() == {unique_of(data): -errno.EINTR for data in (held, moved)}
    assert rig.abandoned == [[2]]


def test_a_read_ahead_ends_when_its_reader_has_gone(rig, monkeypatch):
    monkeypatch.setattr(forwarding, "has_ended", lambda pid: pid == 2)
    reads = [request(wire.READ, 5, wire.READ_IN.pack(0, 0, pid), pid) for pid in (1, 2)]
    for read in reads:
        rig.forwarder.forward(read)
    rig.second_passes()
    assert rig.device.answers() == {unique_of(reads[1]): -errno.EINTR}
    assert rig.abandoned == [[5, 0, 2]]


@pytest.mark.parametrize(("waited", "forwarded"), [(1, 3), (TIMEOUT, 2)])
def test_the_kernels_second_try_at_a_read_does_not_wait_a_second_time(rig, waited, forwarded):
    def read(size):
        rig.forwarder.forward(data := request(wire.READ, FIRST_FILE, wire.READ_IN.pack(0, 0, size)))
        return unique_of(data)

    first = read(16384)
    rig.now += waited
    rig.forwarder.on_reply(wire.REPLY.pack(wire.REPLY.size, -errno.EIO, first))
    read(4096)
    assert read(4096) not in rig.device.answers() and len(rig.inbox) == forwarded


def test_a_request_that_the_daemon_cancels_by_mistake_is_sent_again(rig):
    asked = rig.ask(1)
    rig.forwarder.on_reply(wire.REPLY.pack(wire.REPLY.size, -errno.EINTR, unique_of(asked)))
    assert rig.inbox == [asked, asked] and not rig.device.sent
    rig.forwarder.on_reply(reply_to(asked))
    assert rig.device.answers() == {unique_of(asked): 0}


def test_a_reply_that_the_relay_cannot_handle_is_eio(rig):
    rig.forwarder.forward(asked := request(wire.LOOKUP, 5))
    rig.forwarder.on_reply(reply_to(asked, b"cut"))
    assert rig.device.answers() == {unique_of(asked): -errno.EIO}


def test_a_message_that_is_lost_for_lack_of_descriptors_is_logged(caplog):
    daemon, relay = socket.socketpair(type=socket.SOCK_SEQPACKET)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with daemon, relay:
        protocol.send(daemon, "lend", descriptors=[daemon.fileno()])
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            message = protocol.receive(relay)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert message.kind == "lost"
    assert "'lend' message was lost" in caplog.text


def test_a_passing_error_of_the_device_is_outlasted_and_a_lasting_one_is_raised(monkeypatch):
    from_kernel, kernel = os.pipe()
    device, pauses = wire.Device(os.open("/", os.O_RDONLY)), []
    os.write(kernel, b"request")
    monkeypatch.setattr(wire, "time", SimpleNamespace(sleep=pauses.append))
    with pytest.raises(IsADirectoryError):
        device.read()
    assert 5 < sum(pauses) < 15
    monkeypatch.setattr(wire.time, "sleep", lambda _: os.dup2(from_kernel, device.fd))
    assert device.read() == b"request"
    for fd in from_kernel, kernel, device.fd:
        os.close(fd)


def test_a_large_answer_travels_beside_the_socket_and_answers_its_read(rig):
    reads = [request(wire.READ, 5, wire.READ_IN.pack(5, at, 1 << 20)) for at in (0, 4096)]
    for read in reads:
        rig.forwarder.forward(read)
    content = random.Random(1).randbytes(1 << 20)
    daemon, relay = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with daemon, relay:
        protocol.send(daemon, "data", {"read": [5, 4096, 1 << 20]}, content)
        rig.forwarder.on_data(protocol.receive(relay))
    rig.forwarder.on_reply(wire.REPLY.pack(wire.REPLY.size, -errno.EIO, unique_of(reads[1])))
    assert [(s.unique, s.body) for s in rig.device.sent] == [(unique_of(reads[1]), content)]
