"""Plans of version 3 as the manual specifies them, in plain Python and one position at a time."""

from collections import Counter
from fractions import Fraction
from itertools import accumulate, chain, count, groupby
from math import floor, gcd, isqrt

from tests.plans.reference import key, permute, splitmix

ONE = 2**58
PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23)


def epoch_key(purpose, seed, epoch):
    return key(purpose, seed, epoch) if epoch else key(purpose, seed)


def stream(samples, shard_of, lane, seed, epoch, lanes, window):
    """Yields one lane's draws on the source that has these samples, without end."""
    line = sorted(samples, key=lambda i: splitmix(key("deal", seed), shard_of[i]) >> 24)
    sizes = Counter(shard_of[i] for i in line)
    for number in count():
        quotas = Counter(x % lanes for x in range(number * len(line), (number + 1) * len(line)))
        part = line[sum(quotas[other] for other in range(lane)) :][: quotas[lane]]
        segments = {shard: list(run) for shard, run in groupby(part, shard_of.__getitem__)}
        order = splitmix(epoch_key("order", seed, epoch), number)
        times = {shard: splitmix(order, shard) >> 40 for shard in segments}
        whole = [shard for shard, run in segments.items() if len(run) == sizes[shard]]
        for rank, shard in enumerate(sorted(whole, key=times.get)):
            times[shard] = (2 * rank + 1) * 2**23 // len(whole)
        windows = [[] for _ in range(-(-len(segments) // window))]
        for rank, shard in enumerate(sorted(segments, key=times.get)):
            windows[rank * len(windows) // len(segments)] += segments[shard]
        for held in windows:
            mix = splitmix(epoch_key("mix", seed, epoch), number)
            state = splitmix(splitmix(mix, lane), shard_of[held[0]])
            yield from (held[permute(state, len(held), i)] for i in range(len(held)))


def source_of(turn, share, lane, seed, epoch, lanes):
    left = [(source, Fraction(figure)) for source, figure in enumerate(share) if Fraction(figure)]
    node = 1
    while len(left) > 1:
        lower, upper = left[: len(left) // 2], left[len(left) // 2 :]
        rate = floor(ONE * sum(w for _, w in lower) / sum(w for _, w in left))
        stride = isqrt(PRIMES[node.bit_length() - 1] * lanes**2)
        while gcd(stride, lanes) > 1:
            stride += 1
        spacing = lane * stride % lanes * (ONE // lanes)
        shift = ((splitmix(epoch_key("blend", seed, epoch), node) >> 6) + spacing) % ONE
        before, after = ((t * rate + shift) // ONE for t in (turn, turn + 1))
        if after > before:
            left, node, turn = lower, 2 * node, before
        else:
            left, node, turn = upper, 2 * node + 1, turn - before
    return left[0][0]


def order(sources, seed, phases, lanes=1, window=None, group=1, epoch=0):
    """`sources` has each source's shards' sample counts, and `phases` each (share, until)."""
    window = window or -(-8 // sum(Fraction(figure) > 0 for figure in phases[0][0]))
    shard_of = [k for k, size in enumerate(chain(*sources)) for _ in range(size)]
    bounds = [0, *accumulate(map(sum, sources))]
    streams, samples = {}, []
    for position in range(phases[-1][1]):
        step, lane = divmod(position, lanes)
        turn = step // group
        share = next(share for share, until in phases if turn * group * lanes + lane < until)
        source = source_of(turn, share, lane, seed, epoch, lanes)
        if (source, lane) not in streams:
            own = range(bounds[source], bounds[source + 1])
            streams[source, lane] = stream(own, shard_of, lane, seed, epoch, lanes, window)
        samples.append(next(streams[source, lane]))
    return samples
