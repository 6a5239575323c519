"""Joins the receipts of a complete conversion into what the index gains, and into one scan."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import xxhash

from mdsfs.convert.booleans import Held, absent_in, plainly_absent
from mdsfs.convert.inputs.model import Input
from mdsfs.convert.irregular import common_type
from mdsfs.convert.output_folder import OutputFolder
from mdsfs.convert.published import Addition, Entry, raw_shard
from mdsfs.convert.receipts import Chain, Receipt, Receipts
from mdsfs.convert.samples import LARGE
from mdsfs.convert.sections import Section
from mdsfs.convert.shards import encodings_of, scan_record, schema_of
from mdsfs.formats.facts import Origin
from mdsfs.scan import beside_index

_RECEIPTS_AT_ONCE = 64


def gather(
    chains: Sequence[Chain],
    sections: Sequence[Section],
    receipts: Receipts,
    folder: OutputFolder,
    scan: IO[bytes],
) -> tuple[Addition, str]:
    """Writes `scan`, and also returns a hash of it."""
    samples = {source: 0 for section in sections for source, _ in section.spans}
    records, is_counted = Counter[str](), True
    shards: list[tuple[Entry, dict[str, str], Held, int]] = []
    found: dict[str, set[str]] = defaultdict(set)
    with tempfile.TemporaryFile() as scratch:
        for section, receipt, record in _read_all(chains, receipts, folder.at_once):
            if receipt.entry:
                own = receipt.types or encodings_of(receipt.entry)
                shards.append((receipt.entry, own, receipt.held, scratch.write(record)))
                for name, encoding in own.items():
                    found[name].add(encoding)
            if not receipt.counts:
                is_counted = False
                continue
            records.update(receipt.counts.records)
            for span, count in receipt.counts.samples.items():
                samples[sections[section].spans[span][0]] += count
        types = {
            name: common_type(each, bool(records.pop(LARGE + name, 0)) or not is_counted)
            for name, each in found.items()
        }
        scan.write(beside_index.opening(schema_of(types)))
        scratch.seek(0)
        hashed = xxhash.xxh3_64()
        absent = absent_in([(own, held) for _, own, held, _ in shards])
        for (entry, own, held, size), names in zip(shards, absent, strict=True):
            record = scratch.read(size)
            if names != plainly_absent(held) or not _measures_alike(entry, own, types):
                record = scan_record(raw_shard(entry, folder), entry, types, names)
            scan.write(record)
            hashed.update(record)
    entries = [entry for entry, *_ in shards]
    origins = (
        _origins(samples) if is_counted else [Origin(None, sum(e["samples"] for e in entries))]
    )
    counted = dict(records) if is_counted else {}
    return Addition(entries, types, absent, origins, counted, None, None), hashed.hexdigest()


def _origins(samples: Mapping[Input, int]) -> list[Origin]:
    return [Origin(source.name, count) for source, count in samples.items()]


def _read_all(
    chains: Sequence[Chain], receipts: Receipts, at_once: int
) -> Iterator[tuple[int, Receipt, bytes]]:
    """Yields each receipt, after its section's number and before its scan record."""
    links = [(section, link) for section, chain in enumerate(chains) for link in chain]
    with ThreadPoolExecutor(at_once) as reads:
        for start in range(0, len(links), _RECEIPTS_AT_ONCE):
            some = links[start : start + _RECEIPTS_AT_ONCE]
            yield from reads.map(lambda one: (one[0], *receipts.read(one[1])), some)


def _measures_alike(entry: Entry, own: Mapping[str, str], types: Mapping[str, str]) -> bool:
    """A scan records no sizes of numbers that are all there, so those may widen unseen."""
    stored = encodings_of(entry)
    return all(
        own[name] == types[name] or (stored[name], types[name]) == ("int", "float64")
        for name in own
    )
