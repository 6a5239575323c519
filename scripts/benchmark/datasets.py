"""The corpora, in the form that each contender reads. Each form is built once and kept."""

import functools
import io
import json
import os
import shutil
import sys
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
import zstandard
from PIL import Image

from mdsfs.formats.facts import Tokens
from mdsfs.scan import file_format
from scripts.benchmark.runs import time_command
from tests.rig.command import run_mdsfs
from tests.rig.corpus import COLUMNS, Corpus
from tests.rig.mds import read_index, write_index, write_mds, write_shard
from tests.rig.peers import PEERS_PYTHON

SHARDS = 8
LARGE_ROWS = 4


@dataclass(frozen=True)
class Sizes:
    name: str
    per_shard: int
    files: int
    """How many samples are read where each is a file."""
    index_shards: int
    keys: int
    loader_seconds: float
    """How long a run of a loader lasts, at least."""


FULL = Sizes(
    "full", per_shard=12_000, files=10_000, index_shards=100_000, keys=10_000_000, loader_seconds=5
)
QUICK = Sizes(
    "quick", per_shard=1_200, files=1_000, index_shards=2_000, keys=100_000, loader_seconds=0
)


def key_of(sample: int) -> str:
    return f"document-{sample * 7919:014d}"


def jpegs(count: int) -> Iterator[bytes]:
    """Distinct JPEGs of about 500 × 375 pixels and 110 KB, like ImageNet's on average.

    Each is cut from one canvas of noise at many scales, which compresses as a photograph does.
    """
    draw, side = np.random.default_rng(0), 2048
    canvas = np.full((side, side, 3), 128.0)
    for cells, strength in (8, 60), (64, 30), (512, 20), (side, 17):
        noise = Image.fromarray(draw.integers(0, 256, (cells, cells, 3), np.uint8))
        canvas += (np.asarray(noise.resize((side, side))) / 128 - 1) * strength
    picture = Image.fromarray(canvas.clip(0, 255).astype(np.uint8))
    for _ in range(count):
        width, height = draw.integers((420, 315), (580, 435)).tolist()
        left, top = draw.integers(side - 580, size=2).tolist()
        file = io.BytesIO()
        picture.crop((left, top, left + width, top + height)).save(file, "JPEG", quality=95)
        yield file.getvalue()


def kept(build):
    """Turn `build(self, folder, *args)` into a method that gives the folder, built if need be."""

    @functools.wraps(build)
    def folder_of(self, *args) -> Path:
        folder = self.folder / "-".join(map(str, [build.__name__, *args]))
        if not folder.exists():
            print(f"  building {folder.name}", file=sys.stderr)
            partial = folder.with_name(f"{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            build(self, partial, *args)
            partial.rename(folder)
            os.sync()
        return folder

    return folder_of


class Datasets:
    MADE_UP_TOKENS = 1_200

    def __init__(self, folder: Path, sizes: Sizes):
        self.folder = folder
        self.corpus = Corpus(shards=SHARDS, per_shard=sizes.per_shard)
        self.images_per_shard = sizes.per_shard // 20

    def sums(self, shards: int = SHARDS) -> np.ndarray:
        """Each sample's sum, from the generator and not through any reader."""
        return np.resize(np.load(self.truth() / "sums.npy"), shards * self.corpus.per_shard)

    def shape(self) -> dict[str, float]:
        entries, samples = read_index(self.mds_zstd(SHARDS)), len(self.corpus)
        return {
            "samples_per_shard": self.corpus.per_shard,
            "tokens_per_sample": float(self.corpus.lengths.mean()),
            "raw_per_sample": sum(entry["raw_data"]["bytes"] for entry in entries) / samples,
            "stored_per_sample": sum(entry["zip_data"]["bytes"] for entry in entries) / samples,
        }

    def npy(self, index: int) -> bytes:
        np.save(file := io.BytesIO(), self.corpus.tokens(index))
        return file.getvalue()

    @kept
    def truth(self, folder):
        samples = [self.corpus.tokens(i) for i in range(len(self.corpus))]
        np.concatenate(samples).tofile(folder / "tokens.bin")
        np.save(folder / "offsets.npy", np.cumsum([0, *map(len, samples)]))
        np.save(folder / "sums.npy", [tokens.sum() for tokens in samples])
        (folder / "names.txt").write_text("\n".join(map(self.corpus.name, range(len(samples)))))

    @kept
    def mds_raw(self, folder):
        self.corpus.write(folder, compression=None)

    @kept
    def mds_zstd(self, folder, shards):
        """Past the corpus's own shards, it repeats them under new names."""
        if shards == SHARDS:
            self.corpus.write(folder)
            return
        original = self.mds_zstd(SHARDS)
        entries = [read_index(original)[number % SHARDS] for number in range(shards)]
        for number, entry in enumerate(entries):
            name = f"shard.{number:05d}.mds"
            os.link(original / entry["zip_data"]["basename"], folder / f"{name}.zstd")
            entry["raw_data"]["basename"], entry["zip_data"]["basename"] = name, f"{name}.zstd"
        write_index(folder, entries)

    @kept
    def keyed(self, folder, count):
        """Samples that are nothing but an id, in 100 raw shards."""
        samples = ({"id": key_of(sample)} for sample in range(count))
        write_mds(folder, {"id": "str"}, samples, per_shard=count // 100)

    @kept
    def unpacked(self, folder):
        """The zstd shards' contents. `mds_raw`'s differ, as a shard's preamble names its codec."""
        for packed in self.mds_zstd(SHARDS).glob("*.zstd"):
            (folder / packed.stem).write_bytes(zstandard.decompress(packed.read_bytes()))

    def large_corpus(self, times: float) -> Corpus:
        """A single shard of `times` the usual size."""
        return Corpus(shards=1, per_shard=int(self.corpus.per_shard * times))

    @kept
    def one_shard(self, folder, times):
        self.large_corpus(times).write(folder)

    @kept
    def raw_copies(self, folder, times, shards):
        """One large raw shard, under several names."""
        (model,) = read_index(self.large_corpus(times).write(folder, compression=None))
        files = [model["raw_data"] | {"basename": f"shard.{n:05d}.mds"} for n in range(shards)]
        for file in files[1:]:
            os.link(folder / files[0]["basename"], folder / file["basename"])
        write_index(folder, [model | {"raw_data": file} for file in files])

    @kept
    def index_only(self, folder, shards):
        """Entries as long as a real corpus's, with 12,000 samples on average and no shard."""
        model, entries = read_index(self.mds_zstd(SHARDS))[0], []
        for number in range(shards):
            name = f"{number:06d}-batch_0001-tokenized-chunked-8192-512-32-nodups/shard.00000.mds"
            samples = 12_000 + (number // 2 % 997) * (-1) ** number
            raw = {"basename": name, "bytes": samples * 4_900, "hashes": {}}
            packed = {"basename": f"{name}.zstd", "bytes": samples * 810, "hashes": {}}
            entries.append(model | {"samples": samples, "raw_data": raw, "zip_data": packed})
        write_index(folder, entries)

    @kept
    def made_up_scan(self, folder, few, many):
        """Of two `index_only` sources. Only the first has records: the other's would be 10 GB."""
        sources = [self.index_only(few), self.index_only(many)]
        fingerprint = json.loads(run_mdsfs("info", *sources, json=True).stdout)["fingerprint"]
        counts = [entry["samples"] for source in sources for entry in read_index(source)]
        header = file_format.Header(fingerprint, len(counts), {"id": None, "input_ids": "uint32"})
        totals, records = [4 * self.MADE_UP_TOKENS * count for count in counts], [0] * len(counts)
        tokens = {"input_ids": Tokens(0, 49_999, 2 * self.MADE_UP_TOKENS, None)}
        with (folder / "scan").open("wb") as file:
            file.write(file_format.encode_opening(header))
            for shard, count in enumerate(counts[:few]):
                sizes = 4 * np.random.default_rng(shard).integers(
                    2 * self.MADE_UP_TOKENS, size=count
                )
                records[shard], totals[shard] = file.tell(), int(sizes.sum())
                notes = file_format.Notes(
                    shard, "", ["input_ids"], tokens, {"input_ids": totals[shard]}
                )
                file.write(file_format.json_frame(notes))
                file.write(file_format.frame(np.array([sizes, sizes + 128], "<u4").tobytes()))
            summary = file_format.Summary(
                records, [""] * len(counts), tokens, {"input_ids": totals}
            )
            file.write(file_format.json_frame(summary) + file_format.encode_closing(file.tell()))

    @kept
    def lists(self, folder, count, samples):
        """The same random sample numbers, unsorted, as `binary` and as `text`."""
        numbers = np.random.default_rng(0).integers(samples, size=count)
        np.save(folder / "binary.npy", numbers)
        numbers.tofile(folder / "text.txt", "\n")

    @kept
    def only_ids(self, folder):
        samples = ({"id": self.corpus.name(i)} for i in range(len(self.corpus)))
        write_mds(
            folder, {"id": "str"}, samples, per_shard=self.corpus.per_shard, compression="zstd"
        )

    @kept
    def large_rows(self, folder):
        """`LARGE_ROWS` samples of 16 MB as JSON, then one of 64 MB."""
        draw, length = np.random.default_rng(0), 230 * self.corpus.per_shard
        tokens = (draw.integers(0, 50_000, length * times) for times in [1] * LARGE_ROWS + [4])
        write_mds(folder, COLUMNS, ({"id": "", "input_ids": ids} for ids in tokens), per_shard=1)

    @kept
    def with_large_rows(self, folder):
        """The corpus, followed by `large_rows`."""
        entries = []
        for source in self.mds_raw(), self.large_rows():
            for entry in read_index(source):
                name = f"shard.{len(entries):05d}.mds"
                os.link(source / entry["raw_data"]["basename"], folder / name)
                entries.append(entry | {"raw_data": entry["raw_data"] | {"basename": name}})
        write_index(folder, entries)

    @kept
    def wide(self, folder, count):
        """One shard under `SHARDS` names. Its columns are numbers and short texts in turn."""
        columns = {f"c{number:04d}": "str" if number % 2 else "int" for number in range(count)}
        rows = range(self.corpus.per_shard // 6)
        samples = [{name: row + number for number, name in enumerate(columns)} for row in rows]
        entry = write_shard(folder, "0.mds", columns, samples)
        names = [f"{number}.mds" for number in range(SHARDS)]
        for name in names[1:]:
            os.link(folder / "0.mds", folder / name)
        raw = entry["raw_data"]
        write_index(folder, [entry | {"raw_data": raw | {"basename": name}} for name in names])

    @kept
    def plain_files(self, folder):
        for index in range(len(self.corpus)):
            bucket = folder / f"{index // 10_000:06d}"
            bucket.mkdir(exist_ok=True)
            (bucket / f"{index:010d}.npy").write_bytes(self.npy(index))

    @kept
    def objects(self, folder, count):
        """The first samples, to be uploaded as an object each."""
        (folder / "000000").mkdir()
        for index in range(count):
            (folder / f"000000/{index:010d}.npy").write_bytes(self.npy(index))

    @kept
    def tars(self, folder):
        for shard, indexes in enumerate(np.arange(len(self.corpus)).reshape(SHARDS, -1).tolist()):
            with tarfile.open(folder / f"{shard:06d}.tar", "w") as archive:
                for i in indexes:
                    values = {"id.txt": self.corpus.name(i).encode(), "input_ids.npy": self.npy(i)}
                    for name, value in values.items():
                        member = tarfile.TarInfo(f"{i:010d}.{name}")
                        member.size = len(value)
                        archive.addfile(member, io.BytesIO(value))

    def image_sums(self) -> np.ndarray:
        """The sum of each image's bytes, from the generator and not through any reader."""
        return np.load(self.image_truth() / "sums.npy")

    @kept
    def image_truth(self, folder):
        """Each image as a file, named by its number."""
        sums = []
        for index, image in enumerate(jpegs(SHARDS * self.images_per_shard)):
            (folder / f"{index:06d}.jpg").write_bytes(image)
            sums.append(np.frombuffer(image, np.uint8).sum())
        np.save(folder / "sums.npy", sums)

    @kept
    def images_mds(self, folder):
        """Raw shards. `image` has a JPEG as bytes, and `label` the sample's number."""
        paths = enumerate(sorted(self.image_truth().glob("*.jpg")))
        samples = ({"image": path.read_bytes(), "label": index} for index, path in paths)
        columns = {"image": "bytes", "label": "int"}
        write_mds(folder, columns, samples, per_shard=self.images_per_shard)

    @kept
    def image_files(self, folder, count):
        """`images` has 100 class folders. Past the distinct images, they are repeated."""
        originals, checksums = sorted(self.image_truth().glob("*.jpg")), []
        for index in range(count):
            path = folder / f"images/{index % 100:03d}/{index:06d}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            os.link(originals[index % len(originals)], path)
            checksums.append(xxhash.xxh3_64_intdigest(path.read_bytes()) % 2**32)
        np.save(folder / "checksums.npy", np.array(checksums, np.uint64))

    @kept
    def empty_files(self, folder, count):
        """A thousand to a folder, with names like ImageNet's. They are links, to spare inodes."""
        for index in range(count):
            below = f"{folder}/n{index // 1000:08d}"
            if not index % 1000:
                os.mkdir(below)
                Path(first := f"{below}/first.JPEG").touch()
            else:
                os.link(first, f"{below}/n{index // 1000:08d}_{index * 7919 % 99991}.JPEG")

    @kept
    def scores(self, folder):
        """A number for each of the corpus's samples, in shards that do not line up with its own."""
        samples = ({"id": self.corpus.name(i), "score": i} for i in range(len(self.corpus)))
        columns, per_shard = {"id": "str", "score": "float32"}, 7 * self.corpus.per_shard // 2
        write_mds(folder, columns, samples, per_shard=per_shard, compression="zstd")

    @kept
    def images_litdata(self, folder):
        """The samples of `images_mds`, from litdata's own writer."""
        writer = [PEERS_PYTHON, "-m", "scripts.benchmark.peer_writers"]
        time_command([*writer, self.image_truth(), folder, self.images_per_shard, "images"])

    @kept
    def by_peers(self, folder):
        """Holds litdata-raw, litdata-zstd, litdata-zstd-whole and pfio, from their own writers."""
        writer = [PEERS_PYTHON, "-m", "scripts.benchmark.peer_writers"]
        time_command([*writer, self.truth(), folder, self.corpus.per_shard])

    @kept
    def repeated(self, folder, form, count):
        """One of `by_peers`' LitData forms, with its chunks repeated under new names."""
        original = self.by_peers() / form
        index = json.loads((original / "index.json").read_bytes())
        chunks = [dict(index["chunks"][number % SHARDS]) for number in range(count)]
        for number, chunk in enumerate(chunks):
            name = chunk["filename"].replace(f"-{number % SHARDS}.", f"-{number}.")
            os.link(original / chunk["filename"], folder / name)
            chunk["filename"] = name
        (folder / "index.json").write_text(json.dumps(index | {"chunks": chunks}))

    @kept
    def mds_rows(self, folder, length):
        """The tokens cut into rows beforehand, for mosaicml-streaming, and the rows' sums."""
        tokens = np.fromfile(self.truth() / "tokens.bin", np.uint32)
        rows = tokens[: len(tokens) - len(tokens) % (length * 256)].reshape(-1, length)
        columns = {"input_ids": f"ndarray:uint32:{length}"}
        samples = ({"input_ids": row} for row in rows)
        write_mds(folder, columns, samples, per_shard=len(rows) // SHARDS)
        np.save(folder / "sums.npy", rows.sum(axis=1))

    @kept
    def litdata_tokens(self, folder):
        """The tokens alone, for litdata's TokensLoader, in chunks of about a shard's size."""
        writer = [PEERS_PYTHON, "-m", "scripts.benchmark.peer_writers"]
        time_command([*writer, self.truth(), folder, self.corpus.per_shard, "tokens"])
