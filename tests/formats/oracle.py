"""What must hold for any index and any shard, sound or not. The fuzzer shares this with tests."""

import contextlib
import dataclasses
import io
import json
import tarfile

import numpy as np

from mdsfs.errors import DamagedError, DatasetError, MalformedError
from mdsfs.formats.conversion import to_raw_shard
from mdsfs.formats.index import parse_index
from mdsfs.formats.model import MALFORMED, Incoming
from mdsfs.formats.probes import ProbeNeededError, add_probe

SECRETS = b'{"salt": "c2FsdA=="}', "password"


def strict_reader(raw: bytes):
    def read(offset, size):
        assert type(offset) is type(size) is int
        assert 0 <= offset <= offset + size <= len(raw), "a read left the shard"
        return raw[offset : offset + size]

    return read


def in_chunks(data: bytes, size: int):
    return (data[start : start + size] for start in range(0, len(data), size))


def inflate(entry, stored: bytes, chunk_size: int = 1 << 16):
    """The entry with its true raw size, and the raw shard."""
    size, pieces = to_raw_shard(entry, Incoming(entry.forms[0], in_chunks(stored, chunk_size)))
    entry = dataclasses.replace(entry, raw_size=size)
    raw = b"".join(pieces)
    assert len(raw) == entry.raw_size
    return entry, raw


@dataclasses.dataclass
class Served:
    """A value's bytes in the three views, each None where it is malformed."""

    value: bytes | None = None
    file: bytes | None = None
    json: bytes | None = None


def serve(entry, raw: bytes) -> list[dict[str, Served]]:
    """Every value, one at a time, having checked that the shard's table says the same."""
    read, schema = strict_reader(raw), entry.schema
    table = schema.table(read, entry)
    rows = []
    for row in range(entry.samples):
        try:
            spans = schema.locate(read, row)
        except MalformedError:
            spans = [None] * len(schema.columns)
        rows.append({})
        for column, span in zip(schema.columns, spans, strict=True):
            served = _serve_value(column.encoding, read, *span) if span else Served()
            _check_table(table.columns[column.name], row, read, served)
            rows[-1][column.name] = served
    return rows


def _serve_value(encoding, read, start, size) -> Served:
    stored, served = read(start, size), Served()
    with contextlib.suppress(MalformedError):
        served.json = encoding.to_json(stored)
        json.loads(served.json, parse_int=len)
    with contextlib.suppress(MalformedError):
        served.file = encoding.render(stored)
    try:
        outline = encoding.outline(read, start, size)
    except MalformedError:
        assert served.file is None and served.json in (None, b"null")
        return served
    served.value = stored[outline.skip :]
    assert encoding.value_size in (None, len(served.value))
    assert outline.header is None or served.file == outline.header + served.value
    if served.file is not None:
        assert encoding.file_size in (None, len(served.file))
        assert encoding.max_growth is None or len(served.file) - size <= encoding.max_growth
        if encoding.extension == "npy" and outline.header != b"":
            np.load(io.BytesIO(served.file))
        elif encoding.extension == "tar" and outline.header is None:
            with tarfile.open(fileobj=io.BytesIO(served.file)) as archive:
                archive.getmembers()
    return served


def _check_table(column, row, read, served: Served) -> None:
    no_file = 0 if served.json == b"null" and column.absent(row) else MALFORMED
    assert column.file_sizes[row] == (no_file if served.file is None else len(served.file))
    if served.value is None:
        assert column.value_sizes[row] == MALFORMED
        return
    assert read(int(column.starts[row]), int(column.value_sizes[row])) == served.value
    if column.dtypes is not None:
        assert np.dtype(chr(column.dtypes[row])) == np.load(io.BytesIO(served.file)).dtype


def try_index(data: bytes, column_dtypes=None):
    """The index, or None if it is refused as it should be: in one line."""
    try:
        index = parse_index(data, column_dtypes or {}, lambda: SECRETS)
    except ProbeNeededError as needed:
        assert needed.probes
        return None
    except DatasetError as error:
        assert str(error).isprintable() and len(str(error)) < 4000, error
        return None
    names = [form.name for k in range(len(index.samples)) for form in index.entry(k).forms]
    assert len(set(names)) == len(names)
    assert not any({"", ".", ".."} & set(name.split("/")) for name in names)
    assert (index.samples >= 0).all() and (index.raw_sizes < 1 << 32).all()
    return index


def try_shard(entry, stored: bytes):
    """The shard's values, or None if it is refused as damaged."""
    try:
        return serve(*inflate(entry, stored))
    except DamagedError:
        return None


def open_index(folder, column_dtypes=None):
    """The folder's index as it is saved, and parsed."""

    @contextlib.contextmanager
    def open_file(name, span):
        yield iter(
            [(folder / name).read_bytes()[slice(span.start, span.stop) if span else slice(None)]]
        )

    data = (folder / "index.json").read_bytes()
    try:
        return data, parse_index(data, column_dtypes or {}, lambda: SECRETS)
    except ProbeNeededError as needed:
        data = add_probe(data, needed.probes[0][1](open_file))
    return data, parse_index(data, column_dtypes or {}, lambda: SECRETS)


def read_folder(folder, column_dtypes=None) -> list[dict[str, Served]]:
    _, index = open_index(folder, column_dtypes)
    entries = map(index.entry, range(len(index.samples)))
    shards = (inflate(entry, (folder / entry.forms[0].name).read_bytes()) for entry in entries)
    return [row for shard in shards for row in serve(*shard)]
