"""What the loader and the daemon say to each other, over an abstract SOCK_SEQPACKET socket.

The loader opens `.direct` in a folder of batches, and sends its secret. The daemon answers with its
own. After that, each message of the loader's is a `Request`, as int64s in the machine's order:

    reached | waits | spare bytes | spare shards | N | N held shards | the spans
    a span: lane | first step | count | 1 if it ends its batch, else 0

A request that has spans gets one reply, as JSON:

    batches   how many of them are described, from the first
    wanted    the shards that the requested batches need, in the order of first need
    rows      two arrays. For each row: its shard's place in `wanted`, and its place in the table.
    lent      for each shard that the loader did not hold: its number, the size and the mtime that
              it must still have after a read, whether its table is whole, and the table's arrays

An array is given as its dtype, its shape and its offset in a memory file. The reply carries that
file, and then a descriptor for each lent shard. tables.py describes a table. The loader may hold on
to a shard with a whole table, and any other serves only this reply.

If `batches` is 0 and shards were lent, the first batch needs more of them than one reply may carry,
so the loader asks again. If none were lent, the reply has no other key, and the loader reads the
batch's file.
"""

from dataclasses import dataclass

import numpy as np

from mdsfs.formats.model import Ints
from mdsfs.views.batches.access import BatchSource

MAX_REQUEST_BYTES = 128 << 10
LANE, STEP, COUNT, ENDS = range(4)
_HEAD = 5


@dataclass(frozen=True, slots=True)
class Request:
    reached: int
    """How many more of the batches that were described the loader has come to."""
    waits: bool
    """Whether the loop needs the first batch now, so that its shards are to be fetched."""
    spare_bytes: int
    spare_shards: int
    """The loader's room for more whole tables."""
    held: frozenset[int]
    spans: Ints
    """Those of the batches that follow all that were described. There may be none."""


def parse_request(message: bytes, source: BatchSource) -> Request:
    """Raises ValueError unless each batch lies within the folder, and has at most its size."""
    if len(message) > MAX_REQUEST_BYTES:
        raise ValueError("the request is too long")
    words = np.frombuffer(message, np.int64)
    reached, waits, spare_bytes, spare_shards, held = words[:_HEAD].tolist()
    if words.min() < 0 or _HEAD + held > len(words):
        raise ValueError("the request has a number out of range")
    spans = words[_HEAD + held :].reshape(-1, 4)
    if len(spans):
        _check_spans(spans, source)
    shards = frozenset(words[_HEAD : _HEAD + held].tolist())
    return Request(reached, bool(waits), spare_bytes, spare_shards, shards, spans)


def _check_spans(spans: Ints, source: BatchSource) -> None:
    lanes, positions = source.order.lanes, source.order.count
    lane, step, count, ends = spans.T
    if lane.max() >= lanes or not 0 < count.min() <= count.max() <= source.batch_size:
        raise ValueError("a span lies outside the folder")
    lane_lengths = (positions - 1 - lane) // lanes + 1
    if (step > lane_lengths - count).any():
        raise ValueError("a span lies outside the folder")
    if not ends[-1] or np.diff(batch_stops(spans), prepend=0).max() > source.batch_size:
        raise ValueError("a batch has no end, or more samples than the folder's batch size")


def batch_stops(spans: Ints) -> Ints:
    """Returns the row at which each batch ends."""
    stops: Ints = spans[:, COUNT].cumsum()[spans[:, ENDS] > 0]
    return stops


def spans_in(spans: Ints, batches: int) -> int:
    """Returns how many of the spans the first so many batches have."""
    return int(spans[:, ENDS].nonzero()[0][batches - 1]) + 1 if batches else 0


def positions_of(lane: int, step: int, count: int, lanes: int) -> range:
    return range(step * lanes + lane, (step + count) * lanes, lanes)
