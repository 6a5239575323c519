"""How each contender gets at its samples. This runs in the peers' environment.

A reader is called before the clock starts, with its rank and the number of readers. It returns
something lazy that gives one array a sample, and the clock covers going through that.
"""

import fcntl
import io
import itertools
import os
from pathlib import Path

import litdata
import numpy as np
import pfio.cache
import safetensors.numpy
import streaming
import torch.utils.data
import webdataset
import xxhash
from litdata.utilities.env import _WorkerEnv
from PIL import Image

NPY_HEADER = 128
BLOCK = 1 << 20


def in_memory(rank, world, truth, indexes):
    tokens = np.asarray(np.memmap(f"{truth}/tokens.bin", np.uint32, "r"))
    tokens[::1024].sum()  # Maps every page.
    offsets = np.load(f"{truth}/offsets.npy").tolist()
    return [tokens[offsets[i] : offsets[i + 1]] for i in indexes[rank::world]]


def files(rank, world, folder, indexes, listing=None):
    """`listing` is "before" the clock starts, "inside" it, or None."""
    mine = indexes[rank::world]
    buckets = [f"{folder}/{bucket:06d}" for bucket in sorted({i // 10_000 for i in mine})]
    paths = [f"{folder}/{i // 10_000:06d}/{i:010d}.npy" for i in mine]

    def list_buckets():
        for bucket in buckets:
            os.listdir(bucket)

    def read():
        if listing == "inside":
            list_buckets()
        yield from map(_document, paths)  # np.load would hide most of our cost.

    if listing == "before":
        list_buckets()
    return read()


def _document(path):
    with open(path, "rb", buffering=0) as file:
        return np.frombuffer(file.read(), np.uint32, offset=NPY_HEADER)


def _image(path):
    """A hash stands for it, since summing its bytes would take far longer than reading them."""
    with open(path, "rb", buffering=0) as file:
        return np.uint64(xxhash.xxh3_64_intdigest(file.read()))


def _decoded_image(path):
    with open(path, "rb", buffering=0) as file:
        content = file.read()
    Image.open(io.BytesIO(content)).load()
    return np.uint64(xxhash.xxh3_64_intdigest(content))


def in_turns(rank, world, paths, batch, by):
    """Each reader takes the next batch of files, as a DataLoader's workers do."""
    read = {"read": _document, "np.load": np.load, "image": _image, "decode": _decoded_image}[by]
    starts = range(rank * batch, len(paths), world * batch)
    return map(read, [path for start in starts for path in paths[start : start + batch]])


def batches(rank, world, folder, column="input_ids"):
    paths = sorted(Path(folder).glob("*/*.safetensors"))[rank::world]

    def read():
        for path in paths:
            batch = safetensors.numpy.load_file(path)
            tokens = batch[column]
            for start, stop in itertools.pairwise(batch[f"{column}.offsets"].tolist()):
                yield tokens[start:stop]

    return read()


def packed_batches(rank, world, folder):
    paths = sorted(Path(folder).glob("*/*.safetensors"))[rank::world]
    return (row for path in paths for row in safetensors.numpy.load_file(path)["input_ids"])


def litdata_blocks(rank, world, source, length):
    loader = litdata.TokensLoader(block_size=length)
    dataset = litdata.StreamingDataset(source, item_loader=loader, shuffle=True, drop_last=False)
    dataset._forced_worker_env = _WorkerEnv(world, rank)
    return (row for row in dataset)


def avoid_ranged_downloads(source):
    if "-whole" in source:
        # litdata splits such a download into ranges by the chunk's uncompressed size. Its S3
        # client panics on those past the end, which costs a second download or hangs the epoch.
        litdata.streaming.downloader._PARALLEL_GET_MIN_BYTES = float("inf")


def litdata_epoch(rank, world, source, **settings):
    avoid_ranged_downloads(source)
    with open(__file__) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # Readers that fetch its index at once trip each other up.
        dataset = litdata.StreamingDataset(source, shuffle=True, drop_last=False, **settings)
    # As its threaded loader deals out the chunks. A DataLoader would add its queues to the cost.
    dataset._forced_worker_env = _WorkerEnv(world, rank)

    def read():
        for sample in dataset:
            yield sample["input_ids"]

    return read()


def _sums(samples):
    return [sample["input_ids"].sum() for sample in samples]


def streaming_epoch(rank, world, folder, samples):
    """It can be split only by a DataLoader, whose workers then do the summing."""
    if rank:
        return []
    dataset = streaming.StreamingDataset(
        local=folder, shuffle=True, batch_size=25, epoch_size=samples
    )
    if world == 1:
        return (sample["input_ids"] for sample in dataset)
    loader = torch.utils.data.DataLoader(dataset, 25, num_workers=world, collate_fn=_sums)
    return itertools.chain.from_iterable(iter(loader))


def streaming_first(rank, world, remote, local, endpoint):
    os.environ["S3_ENDPOINT_URL"] = endpoint
    dataset = streaming.StreamingDataset(remote=remote, local=local, batch_size=1)
    return (dataset[index]["input_ids"] for index in [0])


def local_dataset(rank, world, folder, indexes):
    dataset = streaming.LocalDataset(folder)
    return (dataset[i]["input_ids"] for i in indexes[rank::world])


def file_cache(rank, world, folder, length, indexes):
    cache = pfio.cache.FileCache(length, dir=folder)
    assert cache.preload("samples")
    return (np.frombuffer(cache.get(i), np.uint32) for i in indexes[rank::world])


def tars(rank, world, paths, samples):
    dataset = webdataset.WebDataset(paths[rank::world], shardshuffle=False)

    def read():
        for sample in itertools.islice(dataset, samples // world):
            yield np.frombuffer(sample["input_ids.npy"], np.uint32, offset=NPY_HEADER)

    return read()


def sequential(rank, world, parts):
    """The first so many bytes of each file. It gives one digest, in place of samples."""
    digest, block = xxhash.xxh3_64(), memoryview(bytearray(BLOCK))
    for path, left in parts:
        with open(path, "rb", buffering=0) as file:
            while left and (got := file.readinto(block[: min(left, BLOCK)])):
                digest.update(block[:got])
                left -= got
    yield np.uint64(digest.intdigest())
