"""The files under --files: each is a record."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate

from mdsfs.convert.inputs.model import Advance, Block, Member, Reading, digest
from mdsfs.convert.inputs.stored_file import InputFile
from mdsfs.errors import DatasetError
from mdsfs.formats.file_listing import MAX_FILE_BYTES

_OVERHEAD_BYTES = 256
"""Added to each file's size, so that empty files count as work too."""


class WholeFiles:
    can_split = True
    typed_by = 1

    def __init__(self, name: str, files: Sequence[InputFile], at_once: int) -> None:
        for file in files:
            if file.size > MAX_FILE_BYTES:
                raise DatasetError(
                    f"{file.url} is over the limit of 1 GiB for one sample: split it"
                )
        self.files, self.at_once = files, at_once
        self.members: Sequence[Member] = files
        self._starts = [0, *accumulate(file.size + _OVERHEAD_BYTES for file in files)]
        self.name, self.size = name, self._starts[-1]
        self.version = digest([(file.path, file.version) for file in files])

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        first, end = bisect_left(self._starts, span.start), bisect_left(self._starts, span.stop)
        with ThreadPoolExecutor(self.at_once) as downloads:
            while first < end:
                full = self._starts[first] + reading.block_bytes
                stop = bisect_left(self._starts, full, first + 1, end)
                files = self.files[first:stop]
                contents = zip(files, downloads.map(InputFile.read, files), strict=True)
                records = [{"path": file.path, "data": data} for file, data in contents]
                advance(self._starts[stop] - self._starts[first])
                yield Block(len(records), partial(iter, records))
                first = stop

    def place(self, span: range, number: int) -> str:
        return self.files[bisect_left(self._starts, span.start) + number].url
