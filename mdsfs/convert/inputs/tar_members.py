"""Lists the members of a tar file, which may be a download, and makes sure that it is whole."""

import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO

from mdsfs.convert.inputs.model import RecordError
from mdsfs.stores.chunks import CHUNK_BYTES

Member = tuple[str, bool, int, int]
"""A name, whether it is a plain file, and the offset and size of its content."""

_BLOCK = tarfile.BLOCKSIZE
# | name: 100 | mode, owner, group: 24 | size: 12 | time: 12 | checksum: 8 | kind: 1 |
# | link, format, owner's names, device: 188 | the start of a long name: 155 |
_HEADER = re.compile(rb"(.{100}).{24}([0-7]{11})[\0 ].{12}([0-7]{6})\0 ([0x]).{188}\0", re.DOTALL)
_ONLY_TIMES = re.compile(rb"(?:\d+ [acm]time=[\d.]+\n)+")


class Tape:
    """What tarfile reads. Of a download, it keeps the bytes from `start` on."""

    def __init__(self, file: IO[bytes], in_place: bool) -> None:
        self._file, self._in_place, self._kept = file, in_place, bytearray()
        self.start = self._position = 0

    def at(self, offset: int, size: int) -> bytes:
        if self._in_place:
            self._file.seek(offset)
            return self._file.read(size)
        if (missing := offset + size - self.start - len(self._kept)) > 0:
            self._kept += self._file.read(missing)
        return bytes(self._kept[offset - self.start : offset + size - self.start])

    def cut(self, part: range) -> bytes:
        with memoryview(self._kept) as kept:
            taken = bytes(kept[: len(part)])
        del self._kept[: len(part)]
        return taken

    def read(self, size: int) -> bytes:
        data = self.at(self._position, size)
        self._position += len(data)
        return data

    def seek(self, position: int) -> None:
        self._position = position

    def tell(self) -> int:
        return self._position


def members_of(tape: Tape) -> Iterator[Member]:
    """Leaves out folders."""
    try:
        tar = tarfile.TarFile(fileobj=tape, encoding="utf-8")  # type: ignore[arg-type]
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            if not member.isdir():
                is_plain = member.isreg() and not member.issparse()
                yield member.name, is_plain, member.offset_data, member.size
            while not tar.pax_headers and (usual := _usual_member(tape, tar.offset)):
                tar.offset = usual[2] + usual[3] + -usual[3] % _BLOCK
                yield usual
    except tarfile.TarError as error:
        raise RecordError(f"it is not a whole tar file ({error}). Get an undamaged copy") from None
    # tarfile takes a cut or a damaged header for the end.
    if tape.at(tar.offset, _BLOCK) != bytes(_BLOCK):
        raise RecordError("the tar file is cut short or damaged here. Get an undamaged copy")
    while rest := tape.read(CHUNK_BYTES):
        if rest.strip(b"\0"):
            raise RecordError("more follows the tar file's end. Give each tar file on its own")


def _usual_member(tape: Tape, offset: int) -> Member | None:
    """Reads a plain file with a short name, ten times as fast as tarfile, which reads the rest."""
    while found := _HEADER.match(header := tape.at(offset, _BLOCK)):
        name, size, checksum, kind = found.groups()
        # Adler-32 has 1 plus the sum of the bytes. The checksum counts its own field as spaces.
        total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(checksum) + 7 * ord(" ")
        if len(header) < _BLOCK or (total - int(checksum, 8)) % 65521:
            break
        offset, size = offset + _BLOCK, int(size, 8)
        if kind == b"0":
            return name.partition(b"\0")[0].decode(errors="surrogateescape"), True, offset, size
        if size > _BLOCK or not _ONLY_TIMES.fullmatch(tape.at(offset, size)):
            break
        offset += _BLOCK
    return None
