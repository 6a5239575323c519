"""Opens the flat views without mounting, and builds plain copies to hold them against."""

import io
import random
import struct
import tarfile
from functools import partial

import numpy as np
import trio

from mdsfs.cli.running import visit_shards
from mdsfs.options import Options
from mdsfs.scan.live import load_scan
from mdsfs.scan.scanner import Part, make_scan
from mdsfs.shards.opening import open_dataset, open_shards
from mdsfs.views.context import Context
from mdsfs.views.nodes import Revised
from mdsfs.views.tree import build_tree
from mdsfs.watch.counters import Counters


class Tree:
    def __init__(self, context):
        self.context, self.root = context, build_tree(context, bytes)

    def __getitem__(self, path):
        """The node at a path, in which a number stands for that file of a series."""
        node = self.root
        for name in path.split("/"):
            if node.on_demand and name not in node.children:
                node = node.on_demand(name)
            else:
                node = node.series.file(int(name)) if name.isdigit() else node.children[name]
        return node

    async def read(self, path):
        file = self[path]
        if isinstance(file, Revised):
            file = file.file(await file.latest())
        return await file.read(0, await file.size())

    async def check(self, path, truth, *, edges=(), reads=60):
        """The size, the whole file, random stretches, and short ones about each edge."""
        file, draw = self[path], random.Random(path)
        assert await file.size() == len(truth)
        assert await self.read(path) == truth
        spans = [(draw.randrange(len(truth) + 1), 2 ** draw.uniform(0, 18)) for _ in range(reads)]
        spans += [
            (e - before, size) for e in edges for before, size in ((0, 1), (1, 1), (1, 2), (3, 9))
        ]
        for offset, size in spans:
            if 0 <= offset < len(truth):
                size = min(int(size), len(truth) - offset)
                assert await file.read(offset, size) == truth[offset:][:size], (offset, size)


def with_opened(work, sources, cache, **options):
    if not isinstance(sources, list):
        sources = [sources]
    if hasattr(sources[0], "endpoint"):
        options["endpoint_url"] = sources[0].endpoint
    names = [str(getattr(source, "url", source)) for source in sources]

    async def main():
        async with open_dataset(names, Options(cache_dir=cache, **options), Counters()) as opened:
            return await work(opened)

    return trio.run(main)


def scan(sources, cache, part=(1, 1), keys=(), **options):
    async def run(opened):
        async with open_shards(opened) as shards:
            return await make_scan(opened, shards, Part(*part), partial(visit_shards, opened), keys)

    return with_opened(run, sources, cache, **options)


def with_context(work, sources, cache, **options):
    async def run(opened):
        found = await load_scan(opened)
        async with open_shards(opened, found) as shards, trio.open_nursery() as tasks:
            context = Context(opened, shards, found, tasks)
            return await work(context)

    return with_opened(run, sources, cache, **options)


def with_tree(work, sources, cache, **options):
    return with_context(lambda context: work(Tree(context)), sources, cache, **options)


def npy(array):
    """As numpy writes it, which for small ranks has a header of 128 bytes, too."""
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def plain_tar(members, mtime):
    """An archive of (name, content) pairs, without the zeros that fill tar's last record."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), mtime
            archive.addfile(info, io.BytesIO(content))
        end = archive.offset
    return file.getvalue()[: end + 1024]


def megatron_index(lengths, code, itemsize):
    count = len(lengths)
    starts = [itemsize * sum(lengths[:i]) for i in range(count)]
    return b"MMIDIDX\0\0" + struct.pack(
        f"<QBQQ{count}i{count}q{count + 1}q",
        *(1, code, count, count + 1),
        *lengths,
        *starts,
        *range(count + 1),
    )
