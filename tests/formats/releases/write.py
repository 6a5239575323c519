"""Runs among the peers: `write.py OUTPUT RELEASE...`, as scripts/releases does.

Each RELEASE is a folder such as `litdata-0.2.12` that pip has installed into. Its real writer
writes `OUTPUT/<release>/<sample>[-<how>]`, from the function in samples.py that is named <sample>.
`columns.json` lists the columns that went in, since old releases cannot write them all.
"""

import contextlib
import importlib.util
import inspect
import json
import multiprocessing
import sys
import tempfile
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import samples
import torch
from PIL import Image

# Writers import these, but use them only in a job on Lightning's cloud.
CLOUD_MODULES = [
    "litdata.processing.utilities",
    "lightning.data.backends",
    "lightning.data.datasets.index",
    "lightning.data.fileio",
]


def real(value):
    if isinstance(value, samples.Tensor):
        return torch.from_numpy(np.array(value))
    if isinstance(value, samples.Pixels):
        return Image.fromarray(np.array(value))
    if isinstance(value, samples.Jpeg):
        return Image.open(samples.JPEG)
    return str(value) if isinstance(value, Path) else value


def load(release, name):
    """Imports a module without its packages' own imports, which need much that no writer does."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        spec = ModuleSpec(".".join(parts[:depth]), None, is_package=True)
        spec.submodule_search_locations.append(str(release.joinpath(*parts[:depth])))
        package = sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
        package.__version__ = release.name.rpartition("-")[2]
    sys.modules |= dict.fromkeys(CLOUD_MODULES, Mock())
    return importlib.import_module(name)


def finish(folder, columns):
    (folder / "columns.json").write_text(json.dumps(sorted(columns)))


def write_litdata(release, out):
    package = "litdata" if (release / "litdata").exists() else "lightning.data"
    part = "cache" if (release / "lightning/data/cache").exists() else "streaming"
    module = load(release, f"{package}.{part}.writer")
    accepts = inspect.signature(module.BinaryWriter).parameters

    def write_rows(folder, rows, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        writer = module.BinaryWriter(str(folder), **{"chunk_size": 3} | settings)
        for number, row in enumerate(rows):
            writer[number] = row
        writer.done()
        writer.merge()

    def can_write(column, make):
        with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(KeyError, TypeError):
            write_rows(Path(scratch), [{"a": 0, "b": real(make(0)[column])}])
            return True

    def write(name, bare=False, **settings):
        make = getattr(samples, name.partition("-")[0])
        columns = [column for column in make(0) if can_write(column, make)]
        rows = [{c: real(make(row)[c]) for c in columns} for row in range(samples.ROWS)]
        write_rows(out / name, [row[columns[0]] for row in rows] if bare else rows, **settings)
        finish(out / name, columns)

    whole = {"compression": "zstd"}
    if "compression_level" in accepts:
        whole["compression_level"] = "chunk"
        write("pytree-batch", compression="zstd")
        write("none_first")
    write("pytree")
    write("pytree-zstd", **whole)
    write("labelled")
    write("record")
    write("lone_tensor", bare=True, chunk_size=6 if part == "streaming" else 3)
    loader = {}
    if "item_loader" in accepts:
        loader["item_loader"] = load(release, "litdata.streaming.item_loader").TokensLoader()
    if part == "streaming":
        write("tokens", bare=True, chunk_size=7, **loader)
        write("tokens-zstd", bare=True, chunk_size=7, **loader, **whole)

    if "encryption" in accepts:
        encryption = load(release, "litdata.utilities.encryption")
        key = encryption.FernetEncryption(samples.PASSWORD)
        key.save(str(out / "key.json"))
        for key.level in ("sample", "chunk"):
            write(f"secret-{key.level}", encryption=key)
            write(f"secret-{key.level}-zstd", encryption=key, **whole)
            write(f"record-{key.level}", encryption=key)
            write(f"tokens-{key.level}", bare=True, chunk_size=7, encryption=key, **loader)
        write("record-rsa", encryption=encryption.RSAEncryption(samples.PASSWORD))

    if hasattr(module, "index_parquet_dataset"):
        from pyarrow import Table, parquet

        (folder := out / "table").mkdir()
        rows = [samples.table(row) for row in range(samples.ROWS)]
        parquet.write_table(Table.from_pylist(rows), folder / "0.parquet", row_group_size=2)
        module.index_parquet_dataset(str(folder))
        finish(folder, rows[0])


def write_streaming(release, out):
    def write(name, writer_class, columns, **settings):
        folder, make = out / name, getattr(samples, name.partition("-")[0])
        accepts = inspect.signature(writer_class).parameters
        place = next(key for key in ("out", "local", "dirname") if key in accepts)
        with writer_class(columns=columns, **{place: str(folder)}, **settings) as writer:
            for row in range(samples.ROWS):
                writer.write({column: real(make(row)[column]) for column in columns})
        finish(folder, columns)

    formats = "streaming.base.format"
    known = load(release, f"{formats}.mds.encodings").get_mds_encodings()
    mds = load(release, f"{formats}.mds.writer").MDSWriter
    columns = {name: name for name in samples.mds(0) if name.partition(":")[0] in known}
    write("mds", mds, columns)
    plain = {"id": "int", "text": "str", "score": "json"}
    for codec in ("br", "bz2", "gz", "snappy", "zstd"):
        write(f"record-mds-{codec}", mds, plain, compression=codec, hashes=["sha1", "xxh64"])

    plain["score"] = "float"
    xsv = load(release, f"{formats}.xsv.writer")
    packed = {"compression": "zstd", "hashes": ["sha1"], "size_limit": 150}
    write("record-json", load(release, f"{formats}.json.writer").JSONWriter, plain, **packed)
    write("record-csv", xsv.CSVWriter, plain, hashes=["md5"])
    write("record-tsv", xsv.TSVWriter, plain, newline="\r\n", **packed)
    write("record-xsv", xsv.XSVWriter, plain, separator="||")


def write_release(release, out):
    sys.path.insert(0, str(release))
    out.mkdir(parents=True)
    (write_streaming if (release / "streaming").exists() else write_litdata)(release, out)


if __name__ == "__main__":
    failed = []
    for release in map(Path, sys.argv[2:]):
        # A process for each release, forked so that torch is imported only once.
        arguments = release, Path(sys.argv[1], release.name)
        child = multiprocessing.get_context("fork").Process(target=write_release, args=arguments)
        child.start()
        child.join()
        failed += [release.name] * bool(child.exitcode)
    sys.exit(f"failed: {' '.join(failed)}" if failed else 0)
