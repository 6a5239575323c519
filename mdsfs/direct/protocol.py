"""What the loader and the daemon say to each other, over an abstract SOCK_SEQPACKET socket.

The loader opens `.direct` in a folder of batches, and sends its secret. The daemon answers with its
own. After that, each message of the loader's is a `Request`, as JSON. One that asks for batches
gets one reply, also JSON:

    batches     how many of them are described, from the first. The rest have no cached shard yet.
    pieces      the number of pieces
    shards      the size and the mtime, in nanoseconds, that each shard must still have after a read
    columns     for each column its tensor's name, and whether it has offsets

Unless `batches` is 0, the reply carries a memory file and then a descriptor for each shard. The
memory file is the piece map of one large batch file with the rows of all those batches, so a later
kind of column needs no new protocol:

    int64 [pieces, 3]: source, start, length | the literal bytes

A source is a shard's place in `shards`, or LITERAL. No piece spans two values, and the file's
header and each of the tensors that are not in `columns` is a single literal piece.
"""

from typing import Annotated

import msgspec

from mdsfs.views.batches.access import BatchSource

MAX_REQUEST_BYTES = 64 << 10

Span = tuple[int, int, int]
"""Consecutive samples of one lane: the lane, the first step, and their count."""


class Request(msgspec.Struct):
    reached: Annotated[int, msgspec.Meta(ge=0)]
    """How many more of the batches that were described the loader has come to."""
    batches: list[Annotated[list[Span], msgspec.Meta(min_length=1)]]
    """The batches that follow all those that were described. It may be empty."""


def parse_request(message: bytes, source: BatchSource) -> Request:
    """Raises ValueError unless each batch lies within the folder, and has at most its size."""
    try:
        request = msgspec.json.decode(message, type=Request)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    lanes, positions = source.order.lanes, source.order.count
    for batch in request.batches:
        rows = 0
        for lane, step, count in batch:
            rows += count
            last = (step + count - 1) * lanes + lane
            if not (0 <= lane < lanes and step >= 0 and count > 0 and last < positions):
                raise ValueError("a span lies outside the folder")
        if rows > source.batch_size:
            raise ValueError("a batch has more samples than the folder's batch size")
    return request


def positions_of(span: Span, lanes: int) -> range:
    lane, step, count = span
    return range(step * lanes + lane, (step + count) * lanes, lanes)
