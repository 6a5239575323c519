"""Writes the corpora with litdata's and PFIO's own writers. This runs in the peers' environment."""

import sys
from pathlib import Path

import numpy as np
import pfio.cache
from litdata import TokensLoader
from litdata.streaming.writer import BinaryWriter

LITDATA_FORMS = {
    "litdata-raw": {},
    "litdata-zstd": {"compression": "zstd"},
    "litdata-zstd-whole": {"compression": "zstd", "compression_level": "chunk"},
}


def _samples(truth: Path) -> list[np.ndarray]:
    tokens = np.fromfile(truth / "tokens.bin", np.uint32)
    return np.split(tokens, np.load(truth / "offsets.npy")[1:-1])


def write_tokens(truth: Path, folder: Path, per_shard: int) -> None:
    samples = _samples(truth)
    per_chunk = sum(map(len, samples)) * per_shard // len(samples)
    writer = BinaryWriter(str(folder), chunk_size=per_chunk, item_loader=TokensLoader())
    for index, sample in enumerate(samples):
        writer.add_item(index, sample)
    writer.done()
    writer.merge()


def write_images(truth: Path, folder: Path, per_shard: int) -> None:
    writer = BinaryWriter(str(folder), chunk_size=per_shard)
    for index, path in enumerate(sorted(truth.glob("*.jpg"))):
        writer.add_item(index, {"image": path.read_bytes(), "label": index})
    writer.done()
    writer.merge()


def write_samples(truth: Path, folder: Path, per_shard: int) -> None:
    samples = _samples(truth)
    names = (truth / "names.txt").read_text().split()

    for form, settings in LITDATA_FORMS.items():
        (folder / form).mkdir()
        writer = BinaryWriter(str(folder / form), chunk_size=per_shard, **settings)
        for index, (name, sample) in enumerate(zip(names, samples, strict=True)):
            writer.add_item(index, {"id": name, "input_ids": sample})
        writer.done()
        writer.merge()

    with pfio.cache.FileCache(len(samples), dir=str(folder / "pfio")) as cache:
        for index, sample in enumerate(samples):
            cache.put(index, sample.tobytes())
        assert cache.preserve("samples")


if __name__ == "__main__":
    write = {"": write_samples, "tokens": write_tokens, "images": write_images}[
        "".join(sys.argv[4:])
    ]
    write(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
