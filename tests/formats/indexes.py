"""Writes indexes by hand, sound or not."""

import json


def shard(basename="shard.00000.mds", columns=(("id", "int", 8),), size=1000, **changes):
    names, encodings, sizes = map(list, zip(*columns, strict=True))
    return {
        "column_names": names,
        "column_encodings": encodings,
        "column_sizes": sizes,
        "compression": None,
        "format": "mds",
        "version": 2,
        "samples": 3,
        "raw_data": {"basename": basename, "bytes": size, "hashes": {}},
        "zip_data": None,
    } | changes


def text_of(*shards, **top) -> bytes:
    return json.dumps({"version": 2, "shards": shards} | top).encode()


def repeated(entry: dict, count: int, key="shards") -> bytes:
    text = json.dumps(entry, separators=(",", ":")).encode()
    entries = (text.replace(b"#", b"%d" % number) for number in range(count))
    return b'{"version":2,"%b":[%b]}' % (key.encode(), b",".join(entries))
