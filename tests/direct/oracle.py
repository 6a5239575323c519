"""The rules that hold for any request, for the tests and for the fuzzer."""

from types import SimpleNamespace

import numpy as np

from mdsfs.direct.protocol import parse_request
from mdsfs.direct.rows import Located, joined_spans
from tests.direct.client import request

_FIRSTS = np.array([0, 10, 10, 55, 100])
_SOURCE = SimpleNamespace(
    order=SimpleNamespace(lanes=3, count=100, samples=lambda positions: 99 - np.array(positions)),
    view=SimpleNamespace(firsts=_FIRSTS, count=100, stored_bytes=lambda: 1000, values_in=abs),
    batch_size=8,
)
SEED = request([[2, 25, 8]], [[0, 30, 4], [1, 29, 4]], [[0, 0, 2], [0, 2, 2]], reached=7, held=[3])


def try_request(message: bytes) -> bool:
    """Gives whether it is accepted. If so, it must lie within the folder, and be located right."""
    try:
        spans = parse_request(message, _SOURCE).spans
    except ValueError:
        return False
    positions, size = [], 0
    for lane, step, count, ends in spans.tolist():
        size += count
        assert 0 <= lane < 3 and count > 0 and size <= 8
        positions += [3 * each + lane for each in range(step, step + count)]
        size *= not ends
    assert not size and set(positions) <= set(range(100))
    if positions:
        located = Located(_SOURCE, spans)
        samples = _FIRSTS[located.shards][located.places] + located.rows
        assert samples.tolist() == [99 - position for position in positions]
        runs = joined_spans(spans, 5)
        joined = [3 * each + lane for lane, step, n in runs for each in range(step, step + n)]
        assert sorted(joined) == sorted(positions)
    return True
