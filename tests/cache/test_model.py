"""Random reads, evictions, faults, damage, new versions and restarts, against a dictionary."""

import contextlib
import os
import random
import shutil

import pytest

from mdsfs.cache.contents import clear_cache
from mdsfs.errors import ChangedError
from tests.rig.corpus import Corpus
from tests.rig.usage import disk_use
from tests.shards.client import Data, cached, litter, replace

SHARDS = 8
FAULTS = ["500", "503", "429", "reset", "cut"]


class World:
    """Three clients share a cache of three shards. `truths` is what each must see."""

    def __init__(self, seed, faulty, client, cache_dir, folder):
        self.dice, self.client, self.cache_dir = random.Random(seed), client, cache_dir
        self.versions = [
            Data(Corpus(SHARDS, 100, 100, n), folder / str(n), compression=None) for n in range(3)
        ]
        self.served = Data(self.versions[0].corpus, folder / "served", compression=None)
        self.current = dict(enumerate(self.served.raw))
        self.store, self.limit = faulty(self.served.folder), self.served.room_for(3)
        self.clients, self.truths, self.outdated = {}, {}, set()
        self.right = 0
        for name in range(3):
            self.restart(name)

    def restart(self, name):
        if name in self.clients:
            self.clients[name].close()
        options = {"cache_size": self.limit, "max_downloads": self.dice.randint(1, 3)}
        self.clients[name] = self.client(self.store.http_url, **options)
        self.truths[name] = dict(self.current)
        self.outdated.discard(name)

    def read(self, name):
        """Several at once, and by several clients."""
        names = [name, *self.dice.choices(range(3), k=self.dice.randrange(4))]
        wanted = [(name, self.dice.randrange(SHARDS)) for name in names]
        readings = [self.clients[name].start(number) for name, number in wanted]
        for (name, number), reading in zip(wanted, readings, strict=True):
            try:
                assert reading.result(60) == self.truths[name][number]
                self.right += 1
            except ChangedError:
                assert name in self.outdated

    def prefetch(self, name):
        self.clients[name].prefetch(*self.dice.sample(range(SHARDS), 2))

    def finish(self, name):
        client, number = self.clients[name], self.dice.randrange(SHARDS)
        client.call(lambda: client.shards.release(number, finished=True))

    def fault(self, _):
        self.store.inject(self.dice.choice(FAULTS))

    def damage(self, _):
        for path in list(cached(self.cache_dir).values())[:1]:
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                file.seek(self.dice.randrange(len(min(self.served.raw, key=len))))
                file.write(self.dice.randbytes(4))

    def clear(self, _):
        clear_cache(self.cache_dir)

    def delete(self, _):
        shutil.rmtree(self.cache_dir, ignore_errors=True)

    def upload(self, _):
        """Replace a shard and leave the index alone."""
        number = self.dice.randrange(SHARDS)
        self.current[number] = self.dice.choice(self.versions).raw[number]
        self.store.clock_ahead += 2
        replace(self.served.files[number], self.current[number], later=self.store.clock_ahead)
        self.store.clock_ahead += 2
        self.outdated |= self.clients.keys()


WEIGHTS = {
    World.read: 50,
    World.prefetch: 8,
    World.finish: 8,
    World.restart: 12,
    World.fault: 6,
    World.damage: 8,
    World.clear: 2,
    World.delete: 2,
    World.upload: 4,
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("RIG_SEEDS", "4"))))
def test_every_read_agrees_with_the_model(seed, faulty, client, cache_dir, tmp_path):
    world = World(seed, faulty, client, cache_dir, tmp_path)
    for step in world.dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=150):
        step(world, world.dice.randrange(3))
        assert disk_use(cache_dir) <= world.limit
    assert world.right > 100
    for name in range(3):
        world.restart(name)
    assert [world.clients[0].read(number) for number in range(SHARDS)] == [*world.current.values()]
    assert litter(cache_dir) == []
