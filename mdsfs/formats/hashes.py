"""Checks bytes against the digests that an index gives."""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import xxhash

from mdsfs.errors import DamagedError

ALGORITHMS: Mapping[str, Callable[[], Any]] = {
    **{
        # A host in FIPS mode refuses md5 unless the caller says that it is not for security.
        name: partial(hashlib.new, name, usedforsecurity=False)
        for name in hashlib.algorithms_guaranteed
        if not name.startswith("shake_")
    },
    **{name: getattr(xxhash, name) for name in xxhash.algorithms_available},
}


class Digests:
    """Computes every hash that the index gives for one file, as the bytes of the file arrive."""

    def __init__(self, expected: Mapping[str, str]) -> None:
        self._running = [(name, ALGORITHMS[name](), digest) for name, digest in expected.items()]

    def update(self, data: bytes) -> None:
        for _, state, _ in self._running:
            state.update(data)

    def check(self) -> None:
        for name, state, expected in self._running:
            if (found := state.hexdigest()) != expected.lower():
                raise DamagedError(f"its {name} is {found}, but the index says {expected!r:.140}")
