"""An Arrow file, in the stream format that `datasets` writes or in the file format, Feather."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]

from mdsfs.convert.inputs.model import Advance, Block, Reading, RecordError
from mdsfs.convert.inputs.parquet import Seekable, block_of, wanted_columns
from mdsfs.convert.inputs.stored_file import OneFile
from mdsfs.convert.inputs.streams import Chunks, as_file, content, peek
from mdsfs.convert.inputs.unread import refuse_unread

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Arrow(OneFile):
    can_split = False

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        try:
            for batch in self._batches(advance):
                batch = batch.select(wanted_columns(self.name, batch.schema.names, reading))
                batch.validate(full=True)
                step = max(reading.block_bytes * len(batch) // max(batch.nbytes, 1), 1)
                for start in range(0, len(batch), step):
                    # A slice would be pickled with all of the batch's bytes.
                    copies = [pa.concat_arrays([c[start : start + step]]) for c in batch.columns]
                    yield block_of(pa.record_batch(copies, schema=batch.schema), reading)
        except (pa.ArrowException, OSError) as error:
            raise RecordError(f"{error}. Get an undamaged copy of the file") from None

    def place(self, span: range, number: int) -> str:
        return f"{self.name}, row {number + 1}"

    def _batches(self, advance: Advance) -> Iterator[Any]:
        head, chunks = peek(content(self._file, advance))
        refuse_unread(self.name, head)
        if head.startswith(b"ARROW1"):
            del chunks
            file = pa.ipc.open_file(Seekable(self._file))
            for number in range(file.num_record_batches):
                advance(self.size // file.num_record_batches)
                yield file.get_batch(number)
            return
        stream = as_file(_with_its_end(chunks))
        yield from pa.ipc.open_stream(stream)
        if stream.read(1):
            raise RecordError("more follows the end of the Arrow stream. Give each on its own")


def _with_its_end(chunks: Chunks) -> Chunks:
    """pyarrow takes a stream that is cut between two batches for a whole one."""
    last = b""
    for chunk in chunks:
        last = (last + chunk[-8:])[-8:]
        yield chunk
    if last != _END_OF_STREAM:
        raise RecordError("the Arrow stream is cut short. Get an undamaged copy of the file")
