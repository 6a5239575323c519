"""What the prefetcher tells a cache, in which each shard takes one unit of room."""

import pytest

from mdsfs.prefetch.readers import IDLE_SECONDS, LATE_SECONDS, MAX_FOLLOWED
from tests.plans.epochs import epoch_of
from tests.prefetch.node import SOURCE, Node


@pytest.mark.parametrize(("lanes", "window"), [(1, 8), (1, 12), (2, 4), (4, 3), (12, 1)])
def test_a_quarter_size_cache_fetches_each_shard_once_and_ahead_of_need(lanes, window):
    node = Node(budget=24)
    node.read(f"seed=1,lanes={lanes},window={window}")
    assert sorted(node.cache.downloads) == list(range(96))
    assert node.cache.misses == []
    assert node.cache.counters.advice == {}


@pytest.mark.parametrize(("lanes", "window"), [(7, 1), (5, 2), (1, 24), (1, 16)])
def test_so_do_lanes_that_share_shards_and_windows_that_barely_fit(lanes, window):
    node = Node(budget=24)
    node.read(f"seed=1,lanes={lanes},window={window}")
    assert len(node.cache.downloads) <= 96 * 1.05


def test_the_next_window_is_asked_for_before_it_is_read():
    node = Node(budget=24)
    first = node.read("seed=1", turns=range(80))
    assert len(first) == 8
    second = Node(budget=24).read("seed=1", turns=range(160, 240))
    assert node.cache.awaited == {*first, *second}


def test_workers_that_lag_do_not_lose_their_shards():
    node = Node(budget=16)
    node.read("seed=1", turns=[turn ^ 7 for turn in range(1920)])
    assert sorted(node.cache.downloads) == list(range(96))


def test_only_the_lanes_being_read_are_fetched():
    node = Node(budget=96)
    read = node.read("seed=1,lanes=8,window=2", lanes=[2, 3])
    assert sorted(node.cache.downloads) == sorted(read)
    assert len(read) == 24


def test_each_source_is_followed_and_one_that_comes_again_is_kept():
    node = Node(budget=20)
    node.read("seed=1,window=2,repeat=1+3+0.5", SOURCE, [100] * 6, [200] * 10)
    assert sorted(node.cache.downloads) == list(range(96 + 6 + 5))
    assert node.cache.misses == []


def test_an_epoch_cut_short_by_drop_last_leaves_its_room_to_the_next():
    node = Node(budget=16)
    node.read("seed=1", turns=range(1919))
    node.read("seed=1,epoch=1", turns=range(30))
    assert len(node.cache.awaited) == 16
    assert node.cache.awaited == set(Node(16).read("seed=1,epoch=1", turns=range(320)))


def test_an_abandoned_plan_gives_up_its_room():
    node = Node(budget=16)
    node.read("seed=1", turns=range(50))
    node.cache.now += IDLE_SECONDS + 1
    node.read("seed=2", turns=range(50))
    assert node.cache.awaited == set(Node(16).read("seed=2", turns=range(320)))


def test_a_reader_that_jumps_about_starts_no_prefetch_until_it_settles():
    node = Node(budget=24)
    node.read("seed=1", turns=[0])
    first = set(node.cache.awaited)
    node.read("seed=1", turns=[900, 300, 1500, 700, 700])
    assert node.cache.awaited == first
    node.read("seed=1", turns=[701])
    assert node.cache.awaited == set(Node(24).read("seed=1", turns=range(700, 960)))


def test_a_job_that_resumes_at_an_earlier_step_gets_the_room_of_its_old_place():
    node = Node(budget=17)
    node.read("seed=1", turns=range(1000, 1010))
    node.cache.now += LATE_SECONDS + 1
    node.read("seed=1", turns=range(2))
    assert node.cache.awaited == set(Node(24).read("seed=1", turns=range(320)))


@pytest.mark.parametrize("distance", [200, 490, 900])
def test_two_jobs_on_one_lane_both_get_their_next_windows(distance):
    node = Node(budget=48)
    turns = [turn + ahead for turn in range(1000) for ahead in (0, distance)]
    node.read("seed=1", turns=turns[:4])
    node.cache.misses.clear()
    node.read("seed=1", turns=turns[4:])
    assert node.cache.misses == []
    assert len(node.cache.downloads) <= 2 * (1000 // 160 + 3) * 8


@pytest.mark.parametrize("delay", [0, 10])
def test_a_late_report_of_finished_windows_leaves_the_next_window_claimed(delay):
    node = Node(budget=24)
    node.read("seed=1", turns=range(600))
    claimed, downloads = set(node.cache.awaited), len(node.cache.downloads)
    node.cache.now += delay
    epoch = epoch_of("seed=1", SOURCE)
    for turn in range(100, 600):
        node.prefetcher.reading(epoch, range(20 * turn, 20 * turn + 20))
    assert node.cache.awaited == claimed
    assert delay or len(node.cache.downloads) == downloads


def test_with_prefetch_off_finished_shards_still_go_first():
    node = Node(budget=24, fetch=False)
    read = node.read("seed=1", turns=range(300))
    assert node.cache.downloads == node.cache.misses == read
    assert set(node.cache.done) == set(read[:8])


def test_the_window_that_is_advised_fits_and_the_advice_then_goes(caplog):
    node = Node(budget=12)
    node.read("seed=1,lanes=2", turns=range(100))
    assert "window=3 would fit" in node.cache.counters.advice["plan"]
    assert caplog.text.count("window=3 would fit") == 1

    node.cache.now += IDLE_SECONDS + 1
    node.cache.downloads.clear()
    node.read("seed=1,lanes=2,window=3")
    assert len(node.cache.downloads) == len(set(node.cache.downloads))
    assert node.cache.counters.advice == {}


def test_the_advice_says_when_no_window_fits():
    node = Node(budget=3)
    node.read("seed=1,lanes=4,window=1", turns=range(2))
    assert "not even window=1 would fit" in node.cache.counters.advice["plan"]


def test_the_lanes_that_are_followed_are_bounded():
    node = Node(budget=10**6)
    node.read("seed=1,lanes=1500,window=1", [100] * 1500, turns=[0])
    assert len(node.cache.awaited) == MAX_FOLLOWED


@pytest.mark.parametrize("turn", [0, 777])
def test_the_first_window_is_asked_for_in_the_order_of_need_and_before_any_other(turn):
    node = Node(budget=48)
    node.cache.on_the_way = set(range(96))
    node.read("seed=1,window=16", turns=[turn], size=1)
    needed = Node(48).read("seed=1,window=16", turns=range(turn, turn + 256), size=1)
    assert node.cache.downloads == needed and len(needed) == 16
    node.read("seed=1,window=16", turns=[turn + 1], size=1)
    assert len(node.cache.downloads) == 16

    node.cache.on_the_way.clear()
    node.read("seed=1,window=16", turns=[turn + 2], size=1)
    assert len(node.cache.downloads) == 32


@pytest.mark.parametrize("plan", ["window=8", "lanes=4,window=2", "window=4,repeat=1+0.5"])
@pytest.mark.parametrize("validates", [False, True])
def test_no_read_waits_at_the_turn_of_an_epoch(plan, validates):
    node, sources = Node(budget=24), [SOURCE, [400] * 32] if "repeat" in plan else [SOURCE]
    for epoch in range(2):
        name = f"seed=1,epoch={epoch},{plan}"
        cached = set(node.cache.held)
        first = node.read(name, *sources, turns=range(2), size=80)
        assert epoch == 0 or set(first) <= cached
        length = epoch_of(name, *sources).lane_length(0)
        node.read(name, *sources, turns=range(2, length // 80 - 1), size=80)
        assert node.cache.misses == []
        if validates:
            node.read("seed=0,range=0:1600,window=2", *sources)
            node.cache.misses.clear()
    assert len(node.cache.downloads) <= 2 * (96 + 16 * (len(sources) - 1) + 4 * validates) + 8


def test_a_plan_that_names_no_epoch_fetches_nothing_for_the_next():
    counted, single = Node(budget=24), Node(budget=24)
    counted.read("seed=1,epoch=0")
    single.read("seed=1")
    following = Node(budget=24).read("seed=1,epoch=1", turns=range(8))
    assert len(single.cache.downloads) == 96
    assert counted.cache.downloads[:96] == single.cache.downloads
    assert set() < set(counted.cache.downloads[96:]) <= set(following)


def test_a_lane_that_never_starts_its_next_epoch_gives_up_its_room():
    node = Node(budget=24)
    node.read("seed=1,epoch=0,lanes=2,window=4")
    node.read("seed=1,epoch=1,lanes=2,window=4", lanes=[0], turns=range(2))
    other = set(Node(24).read("seed=1,epoch=1,lanes=2,window=4", lanes=[1], turns=range(8)))
    assert other <= node.cache.awaited
    node.cache.now += IDLE_SECONDS + 1
    node.read("seed=1,epoch=1,lanes=2,window=4", lanes=[0], turns=range(2, 30))
    assert not other & node.cache.awaited
