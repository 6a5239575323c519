"""Version 1 of the shuffle as docs/plans.md tells it, in plain Python and with whole lists."""

import hashlib
from collections import Counter
from fractions import Fraction
from itertools import accumulate, chain, groupby, pairwise
from math import isqrt

MASK = 2**64 - 1


def key(*parts):
    text = ",".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def splitmix(state, number):
    state = (state + number * 0x9E3779B97F4A7C15) & MASK
    state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & MASK
    state = ((state ^ state >> 27) * 0x94D049BB133111EB) & MASK
    return state ^ state >> 31


def permute(state, size, number):
    rows = isqrt(size - 1) + 1
    columns = -(-size // rows)
    while True:
        row, column = divmod(number, columns)
        for turn in (0, 2, 4, 6):
            row = (row + (splitmix(state, 8 * column + turn) >> 32)) % rows
            column = (column + (splitmix(state, 8 * row + turn + 1) >> 32)) % columns
        number = row * columns + column
        if number < size:
            return number


def one_pass(shares, shard_of, window, order, mix):
    """`shares` has each lane's samples in dealt order. Gives them in the order of reading."""
    segments = []
    for share in shares:
        runs = groupby(enumerate(share), lambda item: (shard_of[item[1]], item[1] - item[0]))
        segments.append([[sample for _, sample in run] for _, run in runs])
    cuts = Counter(shard_of[segment[0]] for lane in segments for segment in lane)
    result, windows_before = [], 0
    for lane in segments:
        times = [splitmix(order, shard_of[segment[0]]) >> 40 for segment in lane]
        whole = [n for n, segment in enumerate(lane) if cuts[shard_of[segment[0]]] == 1]
        for rank, n in enumerate(sorted(whole, key=times.__getitem__)):
            times[n] = (2 * rank + 1) * 2**23 // len(whole)
        windows = [[] for _ in range(-(-len(lane) // window))]
        for rank, n in enumerate(sorted(range(len(lane)), key=times.__getitem__)):
            windows[rank * len(windows) // len(lane)] += lane[n]
        result.append([])
        for number, held in enumerate(windows, windows_before):
            state = splitmix(mix, number)
            result[-1] += [held[permute(state, len(held), i)] for i in range(len(held))]
        windows_before += len(windows)
    return result


def cut(line, offset, lanes):
    counts = Counter((offset + i) % lanes for i in range(len(line)))
    return [line[a:b] for a, b in pairwise([0, *accumulate(counts[n] for n in range(lanes))])]


def blend(streams, low, high, lane, state):
    if high - low == 1:
        return streams[low][lane]
    middle = (low + high) // 2
    left, right = (blend(streams, *half, lane, state) for half in ((low, middle), (middle, high)))
    part, total = len(left), len(left) + len(right)
    phase = splitmix(state, middle * 2**32 + lane) % max(total, 1)
    left, right = iter(left), iter(right)
    taken = [(step * part + phase) // max(total, 1) for step in range(total + 1)]
    return [next(left if after > before else right) for before, after in pairwise(taken)]


def order(sources, seed, epoch=0, lanes=1, window=8, span=None, repeat=None):
    """`sources` has, for each source, its shards' sample counts."""
    shard_of = [k for k, count in enumerate(chain(*sources)) for _ in range(count)]
    bounds = [0, *accumulate(map(sum, sources))] if repeat else [0, len(shard_of)]
    start, stop = span or (0, len(shard_of))

    def dealt(samples):
        return sorted(samples, key=lambda i: splitmix(key("deal", seed), shard_of[i]) >> 24)

    streams, offset = [], 0
    for source, factor in enumerate(repeat or [1]):
        samples = list(range(max(start, bounds[source]), min(stop, bounds[source + 1])))
        count = int(Fraction(factor) * len(samples))
        if not count:
            continue
        copies, extra = divmod(count, len(samples))
        line = cut([(i, copy) for i in dealt(samples) for copy in range(copies)], offset, lanes)
        passes = [[[i for i, c in lane if c == copy] for lane in line] for copy in range(copies)]
        run = [samples[(epoch * extra + i) % len(samples)] for i in range(extra)]
        passes.append(cut(dealt(run), offset + count - extra, lanes))
        streams.append([[] for _ in range(lanes)])
        for number, shares in enumerate(passes):
            keys = [key(purpose, seed, epoch, source, number) for purpose in ("order", "mix")]
            for lane, part in enumerate(one_pass(shares, shard_of, window, *keys)):
                streams[-1][lane] += part
        offset += count
    if not streams:
        return []
    state = key("blend", seed, epoch)
    blended = [blend(streams, 0, len(streams), lane, state) for lane in range(lanes)]
    return [blended[position % lanes][position // lanes] for position in range(offset)]
