"""Records who needs which shards kept in the cache.

Each owner has one claim, which is a set of shards, and only that owner changes it. A shard is
claimed while any claim has it. Reading a shard claims nothing: it only changes the order of
eviction. So a read that is reported late cannot bring back a shard that its owner has given up.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence


class Claims:
    def __init__(self, room: Callable[[int], int]) -> None:
        """`room` gives the bytes that a shard takes in the cache."""
        self.bytes = 0
        """The room of all claimed shards, each counted once however many owners claim it."""
        self._room = room
        self._by_owner: dict[Hashable, dict[int, None]] = {}
        self._owners = Counter[int]()
        # A shard's size may be an estimate until it arrives, so what was added is remembered.
        self._counted: dict[int, int] = {}

    def __contains__(self, shard: int) -> bool:
        return shard in self._owners

    def __iter__(self) -> Iterator[int]:
        return iter(self._owners)

    def of(self, owner: Hashable) -> list[int]:
        return list(self._by_owner.get(owner, ()))

    def replace(self, owner: Hashable, shards: Iterable[int]) -> list[int]:
        """Makes these shards the owner's claim. Returns those that nobody claims any more."""
        before, after = self._by_owner.pop(owner, {}), dict.fromkeys(shards)
        if after:
            self._by_owner[owner] = after
        for shard in after:
            if shard not in self._owners:
                self._counted[shard] = self._room(shard)
                self.bytes += self._counted[shard]
            self._owners[shard] += 1
        self._owners.subtract(before.keys())
        unclaimed = [shard for shard in before if not self._owners[shard]]
        for shard in unclaimed:
            del self._owners[shard]
            self.bytes -= self._counted.pop(shard)
        return unclaimed

    def fitting(
        self,
        owner: Hashable,
        needed: Sequence[int],
        spare: Iterable[int],
        budget: int,
        share: float = math.inf,
    ) -> list[int]:
        """Proposes a new claim: all `needed` shards, and the first `spare` ones that have room.

        Spare shards are taken while all claims together stay within `budget`, and until they have
        used up `share` bytes. A shard that another owner claims takes no more room.
        """
        alone = {shard for shard in self.of(owner) if self._owners[shard] == 1}
        free = budget - self.bytes + sum(map(self._counted.__getitem__, alone))
        chosen: dict[int, None] = {}

        def added_room(shard: int) -> int:
            is_counted = shard in chosen or (shard in self and shard not in alone)
            return 0 if is_counted else self._room(shard)

        for shard in needed:
            free -= added_room(shard)
            chosen[shard] = None
        for shard in spare:
            if (room := added_room(shard)) and (share <= 0 or room > free):
                break
            free, share = free - room, share - room
            chosen[shard] = None
        return list(chosen)
