"""When the relay polls for a request, and when it goes to sleep at once."""

import os
from itertools import count, cycle, islice, repeat

import pytest

from mdsfs.relay.kernel.polling import Poller


class Kernel:
    """A pipe stands for the device. Each look at the clock takes 30 microseconds."""

    def __init__(self):
        self.reading, self.writing = os.pipe()
        self.ticks = count()
        self.poller = Poller(self.reading, lambda: next(self.ticks) * 30e-6)

    def polls(self, pids, in_time):
        """Says for each request whether the relay polled for the next one."""
        polled = []
        for pid, is_there in zip(pids, in_time, strict=False):
            os.write(self.writing, b"." * is_there)
            before = next(self.ticks)
            self.poller.wait(pid)
            ticks = next(self.ticks) - before - 1
            assert ticks <= 10
            polled.append(ticks > 0)
            os.read(self.reading, is_there)
        return polled


@pytest.fixture
def kernel():
    yield (made := Kernel())
    os.close(made.reading)
    os.close(made.writing)


def test_it_polls_for_a_quick_reader_in_spite_of_a_rare_delay(kernel):
    assert sum(kernel.polls([7] * 5000, cycle([True] * 99 + [False]))) > 4500


def test_it_hardly_polls_while_requests_come_late_and_starts_again_afterwards(kernel):
    assert sum(kernel.polls([7] * 5000, cycle([True, True, False]))) < 50
    assert all(kernel.polls([7] * 2000, repeat(True))[1100:])


def test_it_does_not_poll_among_several_readers(kernel):
    assert not any(kernel.polls(islice(cycle([7, 7, 7, 8, 8, 8]), 1000), repeat(True)))
