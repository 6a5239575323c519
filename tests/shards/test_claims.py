"""Claims and eviction against a simple model, in seeded orders of reads, reports and releases."""

import math
import random

import pytest

from mdsfs.shards.claims import Claims
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.shards.client import Data, cached, fetched

SHARDS, FITS, OWNERS = 8, 4, "ab"


@pytest.mark.parametrize("seed", range(20))
def test_a_shard_is_claimed_while_any_owner_has_it(seed):
    dice, model = random.Random(seed), {}
    rooms = [dice.randrange(5) for _ in range(12)]
    claims = Claims(rooms.__getitem__)
    for _ in range(100):
        owner, before = dice.randrange(4), set().union(*model.values())
        needed, spare = (dice.choices(range(12), k=dice.randrange(size)) for size in (3, 6))
        budget = dice.randrange(25)
        model[owner] = set(needed)
        for shard in spare:
            taken = set().union(*model.values())
            if shard not in taken and rooms[shard] > max(0, budget - sum(rooms[k] for k in taken)):
                break
            model[owner].add(shard)
        unclaimed = claims.replace(owner, claims.fitting(owner, needed, spare, budget))
        after = set().union(*model.values())
        assert (set(claims), set(claims.of(owner))) == (after, model[owner])
        assert sorted(unclaimed) == sorted(before - after)
        assert claims.bytes == sum(rooms[shard] for shard in after)


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    return Data(Corpus(SHARDS, 1_000, 100), tmp_path_factory.mktemp("even"))


@pytest.mark.parametrize("spacing", [0, math.inf], ids=["counted often", "counted seldom"])
@pytest.mark.parametrize("seed", range(3))
def test_a_prefetch_evicts_the_oldest_shard_that_nobody_claims(
    seed, spacing, even, faulty, client, cache_dir, monkeypatch
):
    """The model is a list of the cached shards, the next to be evicted first."""
    monkeypatch.setattr("mdsfs.cache.folder._COUNT_SPACING", spacing)
    dice, model, claims = random.Random(seed), [], dict.fromkeys(OWNERS, ())
    reader = client(faulty(even.folder), cache_size=even.room_for(FITS))
    shards = reader.shards

    def use(number, keep=()):
        if number in model:
            model.remove(number)
        elif len(model) == FITS:
            model.remove(next(k for k in model if k not in keep))
        model.append(number)

    for action in dice.choices(["read", "report", "claim", "give up"], [1, 2, 3, 1], k=50):
        number, owner = dice.randrange(SHARDS), dice.choice(OWNERS)
        if action == "read":
            assert reader.read(number) == even.raw[number]
            use(number)
        elif action == "report":
            late = dice.sample(model, len(model))
            reader.call(shards.mark_read, late)
            model[:] = late
        elif action == "claim":
            claims[owner] = (*claims[owner][-1:], number)
            reader.call(shards.claim, owner, claims[owner])
            reader.call(shards.prefetch, [number])
            use(number, keep={k for claim in claims.values() for k in claim})
            wait_until(lambda k=number: reader.call(shards.is_open, k), "the prefetch")
        else:
            claims[owner] = ()
            reader.call(shards.claim, owner, ())
        assert cached(cache_dir).keys() == set(model)


@pytest.mark.parametrize(("read_again", "evicted"), [(False, 0), (True, 1)])
def test_a_report_does_not_keep_a_finished_shard_but_a_read_does(
    read_again, evicted, even, faulty, client, cache_dir
):
    reader = client(faulty(even.folder), cache_size=even.room_for(2))
    assert [reader.read(0), reader.read(1)] == even.raw[:2]
    reader.call(lambda: reader.shards.release(0, finished=True))
    if read_again:
        reader.read(0)
        reader.read(1)
    reader.call(reader.shards.mark_read, [0])
    assert reader.read(2) == even.raw[2]
    assert cached(cache_dir).keys() == {0, 1, 2} - {evicted}


def test_a_prefetch_that_waits_for_room_gets_it_when_a_claim_ends(even, faulty, client, cache_dir):
    store = faulty(even.folder)
    reader = client(store, cache_size=even.room_for(2))
    reader.call(reader.shards.claim, "plan", [0, 1])
    assert [reader.read(0), reader.read(1)] == even.raw[:2]
    reader.prefetch(2)
    reader.call(reader.shards.claim, "plan", [0])
    reader.call(reader.shards.mark_read, [1])
    wait_until(lambda: cached(cache_dir).keys() == {0, 2}, "the prefetch")
    assert fetched(store) == [0, 1, 2]
