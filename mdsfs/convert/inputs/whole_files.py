"""The files under --files: each is a record."""

from bisect import bisect_left
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate

from mdsfs.convert.inputs.extents import MIN_BYTES, Extent, read_whole
from mdsfs.convert.inputs.model import Advance, Block, Member, Reading, Record, digest
from mdsfs.convert.inputs.stored_file import InputFile
from mdsfs.errors import DatasetError
from mdsfs.formats.file_listing import MAX_FILE_BYTES

_OVERHEAD_BYTES = 256
"""Added to each file's size, so that empty files count as work too."""


class WholeFiles:
    can_split = True
    typed_by = 1

    def __init__(self, name: str, files: Sequence[InputFile]) -> None:
        for file in files:
            if file.size > MAX_FILE_BYTES:
                raise DatasetError(
                    f"{file.url} is over the limit of 1 GiB for one sample: split it"
                )
        self.files = files
        self.members: Sequence[Member] = files
        self._starts = [0, *accumulate(file.size + _OVERHEAD_BYTES for file in files)]
        self.name, self.size = name, self._starts[-1]
        self.version = digest([(file.path, file.version) for file in files])

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        first, end = bisect_left(self._starts, span.start), bisect_left(self._starts, span.stop)
        while first < end:
            full = self._starts[first] + reading.plain_block_bytes
            stop = bisect_left(self._starts, full, first + 1, end)
            files = self.files[first:stop]
            advance(self._starts[stop] - self._starts[first])
            if all(file.is_local for file in files):
                records = partial(_local_records, files)
                yield Block(len(files), records, files=files, leaving=records)
            elif reading.for_map:
                # A block goes to --map in several calls, each of which would download it again.
                yield Block(len(files), partial(iter, list(_downloaded(files))))
            else:
                yield Block(len(files), partial(_downloaded, files))
            first = stop

    def place(self, span: range, number: int) -> str:
        return self.files[bisect_left(self._starts, span.start) + number].url


def _downloaded(files: Sequence[InputFile]) -> Iterator[Record]:
    """Runs in a worker, so that reading grows with the cores."""
    import asyncio  # It takes 30 ms, which local files need not wait for.

    at_once, quick = files[0].access.at_once, {s: s.quick_get() for s in {f.store for f in files}}

    async def read(file: InputFile, turns: asyncio.Semaphore) -> bytes:
        async with turns:
            data = await get(file.name, file.info.tag) if (get := quick[file.store]) else None
            if data and len(data) == file.size:
                return data
            return await asyncio.wrap_future(threads.submit(file.read))

    async def read_all() -> list[bytes]:
        turns = asyncio.Semaphore(at_once)
        return await asyncio.gather(*(read(file, turns) for file in files))

    with ThreadPoolExecutor(at_once) as threads:
        contents = asyncio.run(read_all())
    for file, data in zip(files, contents, strict=True):
        yield {"path": file.path, "data": data}


def _local_records(files: Sequence[InputFile], left: Container[str] = ()) -> Iterator[Record]:
    for number, file in enumerate(files):
        is_left = "data" in left and file.size >= MIN_BYTES
        data = Extent(number, 0, file.size) if is_left else read_whole(file)
        yield {"path": file.path, "data": data}
