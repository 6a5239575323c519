"""Epochs, looks and skips, on a real mount."""

import random

import numpy as np
import pytest

from tests.loader.numbered import SAMPLES, numbered

PLAN = "shuffled/seed=1,lanes=4"


def live_through_three_epochs(path, seed):
    """Ranks in lockstep look, skip, and resume on other clusters. Returns each epoch's samples."""
    import json
    import random
    import warnings

    from mdsfs_loader import Loader

    warnings.filterwarnings("ignore", ".* do not divide")
    draw, state, epochs = random.Random(seed), None, [[], [], []]

    def look(loaders):
        if draw.random() < 0.5 and (loader := draw.choice(loaders)).steps_left:
            next(iter(loader))

    def state_of(loaders):
        (text,) = {json.dumps(loader.state_dict()) for loader in loaders}
        return json.loads(text)

    def skip(loaders, seen):
        """What a skip passes over is found by reading on from the state before it."""
        count, left = draw.randint(0, 2), loaders[0].steps_left
        for loader in loaders:
            place = {"rank": loader.rank, "world_size": loader.world_size, "stand_ins": stand_ins}
            twin = Loader(path, loader.batch_size, **place)
            twin.load_state_dict(loader.state_dict())
            seen += [n for batch in list(twin)[:count] for n in batch["__index__"].tolist()]
            loader.skip(count)
            assert loader.steps_left == max(left - count, 0)

    while True:
        world, size, calls_set_epoch = draw.randint(1, 4), draw.randint(1, 9), draw.random() < 0.5
        left = 101 - sum(lanes * n for lanes, n in state["given"]) if state else 101
        stand_ins = size == 1 or left < world or draw.random() < 0.2
        options = {"world_size": world, "stand_ins": stand_ins}
        loaders = [Loader(path, size, rank=rank, **options) for rank in range(world)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        if draw.random() < 0.3:
            skip(loaders, epochs[loaders[0].epoch])
        look(loaders)
        stop = draw.randint(1, 2 * len(loaders[0]))
        for epoch in range(loaders[0].epoch, 3):
            for loader in loaders if calls_set_epoch else ():
                loader.set_epoch(epoch)
            look(loaders)
            left = loaders[0].steps_left
            is_whole = left == len(loaders[0]) and max(epochs[epoch], default=-1) < 0
            iterators = list(map(iter, loaders))
            for batches in zip(*iterators, strict=True):
                left, stop = left - 1, stop - 1
                for rank, batch in enumerate(batches):
                    epochs[epoch] += (given := batch["__index__"].tolist())
                    assert stand_ins or given == batch["n"].tolist()
                    if is_whole:
                        step = len(loaders[0]) - left - 1
                        assert loaders[0].indices(step, rank).tolist() == given
                if draw.random() < 0.1:
                    skip(loaders, epochs[epoch])
                    left = loaders[0].steps_left
                state = state_of(loaders)
                look(loaders)
                assert state_of(loaders) == state
                assert {(each.epoch, each.steps_left) for each in loaders} == {(epoch, left)}
                if not stop:
                    break
            if not stop:
                break
            assert left == 0 and {loader.epoch for loader in loaders} == {epoch + 1}
        else:
            return [[n for n in seen if n >= 0] for seen in epochs]


@pytest.mark.parametrize("seed", range(10))
def test_each_sample_comes_once_an_epoch_whatever_the_loop_does(data, with_torch, seed):
    lanes = random.Random(seed).choice([1, 3, 4, 12])
    path = data / f"shuffled/seed={seed},lanes={lanes}{[',until=101', ''][seed % 2]}"
    epochs = with_torch(live_through_three_epochs, str(path), seed)
    assert [sorted(seen) for seen in epochs] == [list(range(SAMPLES))] * 3


def orders_of(path):
    from itertools import islice

    from mdsfs_loader import Loader

    def read(stop=None):
        return [n for batch in islice(loader, stop) for n in batch["n"].tolist()]

    loader = Loader(path, 1)
    found = [read(), read(3), read()]
    loader.set_epoch(7)
    return [*found, read()], loader.epoch


@pytest.mark.parametrize("keys", ["", ",until=40/then/until=120"])
def test_each_iteration_is_the_next_epoch_unless_the_name_has_one(data, with_torch, keys):
    def order(epoch):
        return np.load(data / f"shuffled/seed=1,epoch={epoch}{keys}/order.npy").tolist()

    assert order(0) != order(1)
    found = with_torch(orders_of, str(data / f"shuffled/seed=1{keys}"))
    assert found == ([order(0), order(1)[:3], order(2), order(7)], 8)
    found = with_torch(orders_of, str(data / f"shuffled/seed=1,epoch=1{keys}"))
    assert found == ([order(1), order(1)[:3], order(1), order(1)], 8)


def test_training_on_looks_is_refused_where_each_loop_has_a_new_order(data, with_torch):
    def looks(path, how):
        from types import SimpleNamespace

        from mdsfs_loader import Loader, progress

        loader, clock = Loader(path, 4), progress.time
        state = loader.state_dict()
        try:
            for count in range(30):
                if how == "slowly":
                    progress.time = SimpleNamespace(monotonic=lambda count=count: 100 * count)
                elif how == "each epoch":
                    loader.set_epoch(count)
                elif how == "after a load":
                    loader.load_state_dict(state)
                next(iter(loader))
        except RuntimeError as error:
            assert "keep one iterator" in str(error)
            assert sum(len(batch["n"]) for batch in loader) == loader.num_samples
            return count
        finally:
            progress.time = clock

    assert with_torch(looks, str(data / PLAN), "quickly") == 20
    for how in "slowly", "each epoch", "after a load":
        assert with_torch(looks, str(data / PLAN), how) is None
    for path in data, data / f"{PLAN},epoch=0":
        assert with_torch(looks, str(path), "quickly") is None


def test_a_state_resumes_its_epoch_even_if_nothing_is_left(data, with_torch):
    def iterate(path):
        from mdsfs_loader import Loader

        loader = Loader(path, 40)
        states = [loader.state_dict(), *(loader.state_dict() for _ in loader)]
        assert (loader.state_dict(), loader.epoch) == (states[-1], 1)
        results = []
        for state in states:
            loader.load_state_dict(state)
            assert (loader.state_dict(), loader.epoch, len(loader)) == (state, 0, 3)
            next(iter(loader), None)
            loader.set_epoch(0)
            results.append([len(batch["n"]) for batch in loader])
            assert loader.state_dict() == states[-1]
            assert [len(batch["n"]) for batch in loader] == [40, 40, 21]
        return results

    assert with_torch(iterate, str(data)) == [[40, 40, 21], [40, 21], [21], []]


def test_an_iterator_that_was_kept_or_a_loop_within_the_loop_freezes_no_state(data, with_torch):
    def iterate(path):
        import warnings
        from itertools import islice

        from mdsfs_loader import Loader

        def place():
            return (state := loader.state_dict())["epoch"], state["position"]

        loader = Loader(path, 30)
        next(kept := iter(loader))
        loader.skip(1)
        found = [[place() for _ in loader]]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found.append([(list(islice(loader, 3)), place())[1] for _ in islice(loader, 1, 3)])
        for _ in range(3):
            next(kept := iter(loader) if _ == 0 else kept)
        loader.set_epoch(loader.epoch)
        found.append([place() for _ in loader])
        return found, [str(each.message)[:25] for each in caught]

    found, warned = with_torch(iterate, str(data))
    assert found == [
        [(0, 60), (0, 90), (0, 101)],
        [(1, 60), (1, 90)],
        [(2, 30), (2, 60), (2, 90), (2, 101)],
    ]
    assert warned == ["two loops read one Loader"] * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_indices_and_skips_read_no_shard(tmp_path, mount, with_torch, workers):
    def go_round(path, workers):
        from mdsfs_loader import Loader

        loader, seen = Loader(path, 10, num_workers=workers), []
        loader.skip(1)
        for batch in loader:
            seen.append(int(batch["n"][0]))
            if seen[-1] == 20:
                loader.skip(2)
        return seen, loader.indices(3).tolist(), loader.state_dict()["position"]

    source = numbered(tmp_path / "data")
    for number in 0, 3, 4:
        (source / f"shard.0000{number}.mds").unlink()
    found = with_torch(go_round, str(mount(source)), workers)
    assert found == ([10, 20, 50, 60, 70, 80, 90, 100], list(range(30, 40)), SAMPLES)


@pytest.mark.parametrize("lanes", [1, 64])
def test_32_ranks_share_100_samples_with_no_stand_in(data, with_torch, lanes):
    def read(path):
        from mdsfs_loader import Loader

        ranks = [Loader(path, 8, rank=rank, world_size=32) for rank in range(32)]
        return [[batch["__index__"].tolist() for batch in loader] for loader in ranks]

    ranks = with_torch(read, str(data / f"shuffled/seed=1,lanes={lanes},range=:100"))
    assert sorted(n for (batch,) in ranks for n in batch) == list(range(100))
    assert {len(batch) for (batch,) in ranks} == {3, 4}


def test_too_few_samples_for_every_rank_are_refused_at_the_start(data, load):
    place = {"rank": 1, "world_size": 2}
    with pytest.raises(AssertionError, match=r"cannot be dealt .*drop_last=True .* stand_ins=True"):
        load(data / PLAN, 1, stop=1, **place)
    assert len(load(data / PLAN, 1, drop_last=True, **place)[0]) == 50
    batches, _ = load(data / PLAN, 1, stand_ins=True, **place)
    assert [batch["__index__"][0] < 0 for batch in batches] == [False] * 50 + [True]
