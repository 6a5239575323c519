"""Learns from one shard what an index leaves out, such as Parquet's columns.

A parser that lacks such a fact raises `ProbeNeededError`. Its caller reads a shard, and `add_probe`
writes the result into the index's bytes. Those bytes then open the dataset again with no store.
"""

from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

OpenFile = Callable[[str, range | None], AbstractContextManager[Iterator[bytes]]]
"""`open_file(name, span)` gives the chunks of a stored file, or of a range of its bytes."""

Probe = Callable[[OpenFile], bytes]

PROBED_SHARDS = 3
"""How many shards to try, so that one that is missing or damaged does not stop the mount."""


class ProbeNeededError(Exception):
    def __init__(
        self, purpose: str, probes: Sequence[tuple[str, Probe]], fallback: bytes | None = None
    ) -> None:
        super().__init__(purpose)
        self.probes = probes
        """Each file's name and its probe, in the order in which to try them."""
        self.fallback = fallback
        """The result to assume if no file can be read, or if an earlier release saved the index."""


def add_probe(index: bytes, result: bytes) -> bytes:
    """Adds a last key to the index's JSON object. It overrides any earlier key of that name."""
    return b'%b,"mdsfs_probe":"%b"}' % (index.rstrip()[:-1], b64encode(result))
