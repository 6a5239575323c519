"""The rates and the verdict, on a clock of the test's own."""

import json

import pytest

from mdsfs.watch.counters import Counters
from mdsfs.watch.log import Log
from mdsfs.watch.status import Status
from mdsfs.watch.totals import MountTotals

SHARD = 64 << 20


class Rig:
    def __init__(self):
        self.now = self.busy = 100.0
        self.counters = Counters()
        self.of_relay = {"copying_seconds": 0.0}
        totals = MountTotals(self.counters, of_relay=self.of_relay.copy, busy=lambda: self.busy)
        self.status = Status(self.counters, totals, Log(), {}, self.now, lambda: self.now)

    def after(self, seconds, busy=0.0, copying=0.0, **each_second):
        for _ in range(seconds):
            self.now += 1
            self.busy += busy
            self.of_relay["copying_seconds"] += copying
            for name, step in each_second.items():
                setattr(self.counters, name, getattr(self.counters, name) + step)
            self.status.tick()
        return json.loads(self.status.snapshot())


@pytest.fixture
def rig():
    return Rig()


def test_rates_are_recent_and_totals_are_not(rig):
    rig.after(100, opens=1, misses=1)
    found = rig.after(20, opens=500, served_bytes=1000, hits=3, misses=1)
    assert (found["verdict"], found["opens"], found["misses"]) == ("keeping up", 10_100, 120)
    assert found["recent"]["opens_per_second"] == 500
    assert found["recent"]["served_bytes_per_second"] == 1000
    assert found["recent"]["hit_rate"] == 0.75


def test_a_wait_counts_before_it_ends_and_is_forgotten_after(rig):
    rig.after(30)
    rig.counters.waits["reader"] = rig.now
    found = rig.after(5)
    assert (found["verdict"], found["waited_seconds"]) == ("waiting for the store", 5)
    assert "--prefetch-shards" in found["detail"]
    assert "failing" in rig.after(1, retries=1)["detail"]
    rig.counters.waits.clear()
    rig.counters.waited_seconds = 6
    assert rig.after(11)["verdict"] == "keeping up"


def test_thrashing_outranks_waiting_and_warns_seldom(rig, caplog):
    found = rig.after(
        300,
        downloads=1,
        repeated_downloads=1,
        downloaded_bytes=SHARD,
        served_bytes=5000,
        waited_seconds=1,
    )
    assert found["verdict"] == "thrashing the cache"
    assert caplog.text.count("shuffled/") == 1
    assert rig.after(61)["verdict"] == "keeping up"


def test_a_second_epoch_through_a_small_cache_is_not_thrashing(rig):
    found = rig.after(
        100, downloads=1, repeated_downloads=1, downloaded_bytes=SHARD, served_bytes=SHARD
    )
    assert found["verdict"] == "keeping up"


def test_a_busy_loop_points_to_batches(rig):
    assert rig.after(20, busy=0.5, opens=1000)["verdict"] == "keeping up"
    found = rig.after(20, busy=0.9, opens=1000)
    assert found["verdict"] == "limited by the daemon's core"
    assert "batches/" in found["detail"]


def test_busy_is_that_of_the_loops_or_of_the_copying_whichever_is_more(rig):
    found = rig.after(20, busy=0.4, copying=0.5, opens=10)
    assert (found["verdict"], found["recent"]["busy"]) == ("keeping up", 0.5)
    found = rig.after(20, busy=0.1, copying=0.9, opens=10)
    assert (found["verdict"], found["recent"]["busy"]) == ("limited by the daemon's core", 0.9)
    assert "copying" in found["detail"]


def test_failed_requests_and_advice_are_shown(rig):
    rig.counters.advice["plan"] = "The window does not fit."
    found = rig.after(2, failed_requests=1)
    assert "2 requests failed" in found["detail"]
    assert found["advice"] == ["The window does not fit."]


def test_under_range_reads_the_remedy_for_waiting_is_another(rig):
    totals = MountTotals(rig.counters)
    status = Status(rig.counters, totals, Log(), {}, rig.now, lambda: rig.now, range_reads=True)
    rig.counters.waited_seconds = 5
    detail = json.loads(status.snapshot())["detail"]
    assert "--range-reads" in detail and "warm" not in detail
