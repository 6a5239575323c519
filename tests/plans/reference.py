"""Plans, selections and packings as the manual specifies them, in plain Python and whole lists."""

import hashlib
from collections import Counter
from fractions import Fraction
from itertools import accumulate, chain, groupby, pairwise
from math import floor, isqrt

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


def apportion(size, share):
    exact = [size * Fraction(weight) / sum(map(Fraction, share)) for weight in share]
    counts = [floor(part) for part in exact]
    while sum(counts) < size:
        remainders = [part - count for part, count in zip(exact, counts, strict=True)]
        counts[remainders.index(max(remainders))] += 1
    return counts


def order(
    sources,
    seed,
    epoch=0,
    lanes=1,
    window=8,
    span=None,
    repeat=None,
    share=None,
    size=None,
    version=None,
):
    """`sources` has, for each source, its shards' sample counts."""
    version = version or (2 if share else 1)
    shard_of = [k for k, count in enumerate(chain(*sources)) for _ in range(count)]
    bounds = [0, *accumulate(map(sum, sources))] if repeat or share else [0, len(shard_of)]
    start, stop = span or (0, len(shard_of))

    def dealt(samples):
        return sorted(samples, key=lambda i: splitmix(key("deal", seed), shard_of[i]) >> 24)

    streams, offset = [], 0
    for source, factor in enumerate(repeat or share or [1]):
        samples = list(range(max(start, bounds[source]), min(stop, bounds[source + 1])))
        count = int(Fraction(factor) * len(samples))
        if share:
            count = apportion(len(shard_of) if size is None else size, share)[source]
        if not count:
            continue
        copies, extra = divmod(count, len(samples))
        line = cut([(i, copy) for i in dealt(samples) for copy in range(copies)], offset, lanes)
        passes = [[[i for i, c in lane if c == copy] for lane in line] for copy in range(copies)]
        if version == 2:
            samples.sort(key=lambda i: splitmix(key("fraction", seed), shard_of[i]) >> 24)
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


def sliced(shards, start, stop, seed=0, by="sample"):
    """One source's samples in a slice, as (shard, row).

    Each shard is its place in its index, its samples, its raw size and its file name.
    """
    start, stop = Fraction(start), Fraction(stop)
    if by == "shard":
        line = [(k, row) for k, (_, count, _, _) in enumerate(shards) for row in range(count)]
        line.sort(key=lambda sample: splitmix(key("slice", seed), sample[0]) >> 24)
        return sorted(line[floor(start * len(line)) : floor(stop * len(line))])
    kept = []
    for k, (place, count, raw_size, name) in enumerate(shards):
        entry = key(place, count, raw_size, name)
        state = splitmix(key("rank", seed), entry)
        offset = Fraction(splitmix(key("offset", seed), entry) >> 32, 2**32)
        ranks = [rank for rank in range(count) if start <= (rank + offset) / count < stop]
        kept += [(k, permute(state, count, rank)) for rank in ranks]
    return sorted(kept)


def selection(sources, bounds=(0, 1), seed=0, by="sample", only=None, listed=None, excepted=()):
    """The numbers of the samples that are kept. `sources` has each source's shards, as above."""
    kept, first = [], 0
    for number, shards in enumerate(sources):
        firsts = [*accumulate((count for _, count, _, _ in shards), initial=first)]
        first = firsts[-1]
        if only is None or number in only:
            kept += [firsts[k] + row for k, row in sliced(shards, *bounds, seed, by)]
    return [i for i in kept if (listed is None or i in listed) and i not in excepted]


def best_fit(documents, length, long, seed, k):
    """One shard's rows, each a list of (number, tokens). `documents` are already shuffled."""
    whole_rows, rests = [], []
    for number, tokens in documents:
        if len(tokens) > length and long != "cut":
            tokens = tokens[:length] if long == "truncate" else []
        while len(tokens) >= length:
            whole_rows.append([(number, tokens[:length])])
            tokens = tokens[length:]
        if tokens:
            rests.append((number, tokens))
    rests.sort(key=lambda rest: -len(rest[1]))
    sizes = [len(tokens) for _, tokens in rests]

    rooms, last_taken, row_of = [], {}, []
    for i, size in enumerate(sizes):
        if not any(room >= size for room in rooms):
            rooms.append(length)
        fitting = [row for row, room in enumerate(rooms) if room >= size]
        row = min(fitting, key=lambda row: (rooms[row], -last_taken.get(row, 0)))
        rooms[row] -= size
        last_taken[row] = i
        row_of.append(row)

    for i in range(len(sizes) - 1):
        gap = sizes[i] - sizes[i + 1]
        if gap and splitmix(key("swap", seed, k), i) % 2 and rooms[row_of[i + 1]] >= gap:
            rooms[row_of[i + 1]] -= gap
            rooms[row_of[i]] += gap
            row_of[i], row_of[i + 1] = row_of[i + 1], row_of[i]

    rows = [[rest for i, rest in enumerate(rests) if row_of[i] == r] for r in range(len(rooms))]
    rows += whole_rows
    places = {permute(key("rows", seed, k), len(rows), r): row for r, row in enumerate(rows)}
    return [places[place] for place in range(len(rows))]


def packing(shards, length, eos=None, pad=None, seed=None, bos=None, fit="cut", long="cut"):
    """Each row of one column as (tokens, lengths, documents).

    `shards` has, for each shard of the mount, its selected samples as (number, tokens).
    """
    start, end = ([] if token is None else [token] for token in (bos, eos))
    filler = (eos or 0) if pad is None else pad
    if seed is None and fit == "best":
        seed = "none"
    rows = []
    for k, documents in enumerate(shards):
        documents = [(number, [*start, *tokens, *end]) for number, tokens in documents]
        if seed is not None:
            state, count = key("pack", seed, k), len(documents)
            documents = [documents[permute(state, count, i)] for i in range(count)]
        if fit == "best":
            fitted = best_fit(documents, length, long, seed, k)
            lines = [[(n, token) for n, tokens in row for token in tokens] for row in fitted]
        else:
            line = [(number, token) for number, tokens in documents for token in tokens]
            lines = [line[at : at + length] for at in range(0, len(line), length)]
        for line in lines:
            numbers, tokens = zip(*line, strict=True)
            spans = Counter(numbers)
            padding = [filler] * (length - len(tokens))
            rows.append(([*tokens, *padding], list(spans.values()), list(spans)))
    return rows
