"""Each library's loader, as a training loop uses it. This runs in the peers' environment.

A contender is called before the clock starts. It returns something lazy that gives, for each batch,
a checksum of each sample. A `Work` has the two steps that every contender shares.
"""

import fcntl
import io
import itertools
import os
from pathlib import Path

import litdata
import numpy as np
import streaming
import torch
import xxhash
from litdata.raw.indexer import FileIndexer, FileMetadata
from mdsfs_loader import Loader, causal_lm
from PIL import Image

from scripts.benchmark.readers import avoid_ranged_downloads


class Work:
    def transform(self, batch):
        """Makes what a model takes from one of our batches. It runs in the workers, if any."""
        return batch

    def collate(self, samples):
        """Makes the same from a peer's samples."""

    def checksums(self, batch) -> np.ndarray:
        """Runs in the training loop, and reads every byte."""


class Documents(Work):
    def transform(self, batch):
        tokens = batch["input_ids"]
        return batch["id"], torch.cat(tokens), list(map(torch.Tensor.numel, tokens))

    def collate(self, samples):
        tokens = [sample["input_ids"] for sample in samples]
        names = [sample["id"] for sample in samples]
        return names, torch.from_numpy(np.concatenate(tokens)), list(map(len, tokens))

    def checksums(self, batch):
        names, tokens, lengths = batch
        assert len(names) == len(lengths)
        return np.add.reduceat(tokens.numpy(), np.cumsum([0, *lengths[:-1]]), dtype=np.uint32)


class PackedRows(Work):
    def collate(self, samples):
        if isinstance(samples[0], dict):
            samples = [sample["input_ids"] for sample in samples]
        return {"input_ids": torch.from_numpy(np.array(samples))}

    def checksums(self, batch):
        return np.add.reduce(batch["input_ids"].numpy(), axis=1, dtype=np.uint32)


class CausalRows(PackedRows):
    def transform(self, batch):
        return causal_lm(batch)


class Untouched(PackedRows):
    """For `on_device`, which does the rest."""

    transform = None

    def checksums(self, batch):
        return batch


def _digests(images, labels) -> np.ndarray:
    return (np.array(list(map(xxhash.xxh3_64_intdigest, images)), np.uint64) + labels).astype("u4")


class Images(Work):
    def collate(self, samples):
        labels = torch.tensor([sample["label"] for sample in samples])
        return {"image": [sample["image"] for sample in samples], "label": labels}

    def checksums(self, batch):
        return _digests(batch["image"], batch["label"].numpy().astype(np.uint64))


class Jpegs(Images):
    def transform(self, batch):
        crops = [Image.open(io.BytesIO(image)).crop((0, 0, 224, 224)) for image in batch["image"]]
        return torch.from_numpy(np.stack(crops)), Images.checksums(self, batch).tobytes()

    def collate(self, samples):
        return self.transform(super().collate(samples))

    def checksums(self, batch):
        pixels, digests = batch
        assert pixels.shape == (len(digests) // 4, 224, 224, 3)
        return np.frombuffer(digests, np.uint32)


class Files(Work):
    def collate(self, samples):
        return {"data": samples}

    def checksums(self, batch):
        return _digests(batch["data"], np.uint64(0))


class JoinedImages(Images):
    """A batch's images in one tensor, as they go to a GPU to be decoded."""

    def transform(self, batch):
        joined = torch.frombuffer(bytearray().join(batch["image"]), dtype=torch.uint8)
        return {"images": joined, "sums": Images.checksums(self, batch).tobytes()}

    def collate(self, samples):
        return self.transform(super().collate(samples))

    def checksums(self, batch):
        return batch


_KINDS = Files, Documents, PackedRows, CausalRows, Untouched, Images, Jpegs, JoinedImages
WORK = {kind.__name__: kind() for kind in _KINDS}


def _epochs(work: Work, epochs):
    return map(work.checksums, itertools.chain.from_iterable(epochs))


def mdsfs_loader(rank, world, work, size, epochs, plan, workers, direct=True, device=None):
    os.environ["MDSFS_LOADER_DIRECT"] = str(direct)
    work = WORK[work]

    def epoch(number):
        path = Path(f"{plan},epoch={number}" if epochs > 1 else plan)
        how = {"transform": work.transform, "num_workers": workers, "device": device}
        loader = Loader(path, size, rank=rank, world_size=world, **how)
        yield from loader
        assert loader.direct == direct

    return _epochs(work, map(epoch, range(epochs)))


def litdata_loader(rank, world, work, size, epochs, source, workers, options=(), length=0, **how):
    os.environ.update(WORLD_SIZE=str(world), GLOBAL_RANK=str(rank))
    avoid_ranged_downloads(source)
    if length:
        how["item_loader"] = litdata.TokensLoader(block_size=length)
    with open(__file__) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # Ranks that fetch its index at once trip each other up.
        dataset = litdata.StreamingDataset(source, shuffle=True, drop_last=False, **how)
    loader = litdata.StreamingDataLoader(
        dataset,
        batch_size=size,
        num_workers=workers,
        collate_fn=WORK[work].collate,
        persistent_workers=workers > 0,
        **dict(options),
    )
    return _epochs(WORK[work], itertools.repeat(loader, epochs))


def litdata_raw_loader(rank, world, source, copy, cache_dir, endpoint, size, workers):
    """`copy` has the same files. Its own listing would need s3fs, and would write to the bucket."""

    class Listed(FileIndexer):
        def build_or_load_index(self, *_):
            paths = Path(copy).glob("*/*")
            return [
                FileMetadata(f"{source}/{p.relative_to(copy)}", p.stat().st_size) for p in paths
            ]

    dataset = litdata.StreamingRawDataset(source, cache_dir, Listed(), {"endpoint_url": endpoint})
    work = WORK["Files"]
    settings = {"shuffle": True, "num_workers": workers, "collate_fn": work.collate}
    return _epochs(work, [torch.utils.data.DataLoader(dataset, size, **settings)])


def on_device(rank, world, contender, device, steps=None, **how):
    """Waits for the device only at the end, as a training loop does. Ranks share the GPUs.

    With `steps`, it trains a model on so many batches.
    """
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    if contender == "mdsfs":
        batches = mdsfs_loader(rank, world, device=device, **how)
    else:
        batches = litdata_loader(rank, world, options={"pin_memory": device == "cuda"}, **how)
    step = _training_step(device) if steps else None
    torch.ones(1, device=device).item()  # The device starts before the clock.

    def checksums():
        sums = []
        for batch in itertools.islice(batches, steps):
            if "images" in batch:
                batch["images"].to(device, non_blocking=True)
                yield np.frombuffer(batch["sums"], np.uint32)
                continue
            tokens = batch["input_ids"].to(device, non_blocking=True).view(torch.int32)
            sums.append(tokens.sum(dim=1))
            if step:
                step(tokens.long())
        yield torch.cat([*sums, torch.arange(0, device=device)]).cpu().numpy().astype(np.uint32)

    return checksums()


def _training_step(device):
    """A Llama of about 160 million parameters in bf16, or one with no layers on a CPU."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, words = (768, 12, 50_304) if device == "cuda" else (24, 0, 16)
    shape = {"num_hidden_layers": layers, "num_attention_heads": 12, "vocab_size": words}
    config = LlamaConfig(hidden_size=width, intermediate_size=width * 8 // 3, **shape)
    model = LlamaForCausalLM(config).to(device, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(tokens):
        model(tokens % words, labels=tokens % words, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(torch.zeros((1, 64), dtype=torch.long, device=device))
    return step


def streaming_loader(rank, world, work, size, epochs, workers, port, endpoint="", **where):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    os.environ.update({name: str(value) for name, value in ranks.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ["S3_ENDPOINT_URL"] = endpoint
    dataset = streaming.StreamingDataset(**where, shuffle=True, batch_size=size)
    loader = streaming.StreamingDataLoader(
        dataset,
        batch_size=size,
        num_workers=workers,
        collate_fn=WORK[work].collate,
        persistent_workers=workers > 0,
    )
    return _epochs(WORK[work], itertools.repeat(loader, epochs))
