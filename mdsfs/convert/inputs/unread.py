"""Names the kinds of file that people give to convert, but that it does not read."""

import re

from mdsfs.errors import DatasetError

_EXPORT = "export it to Parquet or JSON Lines"
_UNPACK = "unpack it, or compress it with zstd"
_FILES = "add --files to make a sample of each file"
_KINDS = [
    (rb"\xff\xfe|\xfe\xff|[ -~]\0[\n-~]\0[\n-~]\0[\n-~]\0", "UTF-16 text", "save it as UTF-8"),
    (
        rb"PK\x03\x04.{26}(\[Content_Types|xl/|_rels/|docProps/|mimetype)",
        "a workbook",
        "save it as CSV",
    ),
    (rb"\xd0\xcf\x11\xe0", "a workbook", "save it as CSV"),
    (rb"PK\x03\x04", "a ZIP file", f"unpack it, or {_FILES} in it"),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _UNPACK),
    (rb"\xff\x06\0\0sNaPpY", "compressed with Snappy", _UNPACK),
    (rb"7z\xbc\xaf", "a 7-Zip archive", _UNPACK),
    (rb"Rar!\x1a", "a RAR archive", _UNPACK),
    (rb"PAR1", "Parquet, under another ending or compressed", "unpack it, and name it .parquet"),
    (rb"FEA1", "a Feather file of version 1", _EXPORT),
    (rb"ORC[\0-\x08\x0e-\x1f]", "an ORC file", _EXPORT),
    (rb"Obj\x01", "an Avro file", _EXPORT),
    (rb"\x89HDF", "an HDF5 file", _EXPORT),
    (rb"SQLite format", "an SQLite database", _EXPORT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _EXPORT),
    (rb".{3}\0{5}.{4}\n", "a TFRecord file", _EXPORT),
    (rb"WARC/", "a web archive (WARC)", _EXPORT),
    (rb"\s*<(\?xml|!doctype|!DOCTYPE|html)", "XML or HTML", _FILES),
    (rb"\x89PNG|\xff\xd8\xff|RIFF.{4}[WA]|%PDF-|fLaC|OggS|\0.{3}ftyp", "a media file", _FILES),
    (rb"\x93NUMPY", "a numpy array", "if it holds tokens, give --tokens DTYPE and --eos ID"),
    (rb"version https://git-lfs", "a pointer of Git LFS", "run `git lfs pull`"),
]


def refuse_unread(url: str, head: bytes) -> None:
    """Raises `DatasetError` if these first bytes are those of a known kind."""
    for magic, kind, remedy in _KINDS:
        if re.match(magic, head, re.DOTALL):
            raise DatasetError(f"{url} is {kind}, which convert does not read: {remedy}")
