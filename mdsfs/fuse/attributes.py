"""What `stat` shows."""

import stat

from pyfuse3 import EntryAttributes

from mdsfs.relay.kernel.wire import FOR_EVER, Appearance

PLACEHOLDER = 1 << 40
"""The size that a lookup gives if the true one needs a download. It expires before it is seen."""


class Attributes:
    """Each method reuses one object. That is safe, since pyfuse3 copies it before the next call."""

    def __init__(self, appearance: Appearance) -> None:
        self._file = _template(appearance, stat.S_IFREG | appearance.file_mode)
        self._revised = _template(appearance, stat.S_IFREG | appearance.file_mode)
        self._revised.entry_timeout = 0
        self._link = _template(appearance, stat.S_IFLNK | 0o777)
        self._folder = _template(appearance, stat.S_IFDIR | appearance.dir_mode)

    def folder(self, inode: int) -> EntryAttributes:
        self._folder.st_ino = inode
        return self._folder

    def link(self, inode: int, target: bytes) -> EntryAttributes:
        self._link.st_ino, self._link.st_size = inode, len(target)
        return self._link

    def file(
        self, inode: int, size: int | None, *, lasting: bool = True, revised: bool = False
    ) -> EntryAttributes:
        """The kernel caches the size if it is `lasting`, and the name unless it is `revised`."""
        attributes = self._revised if revised else self._file
        attributes.st_ino = inode
        attributes.attr_timeout = FOR_EVER if lasting and size is not None else 0
        attributes.st_size = PLACEHOLDER if size is None else size
        # With fewer blocks than bytes, cp and tar would take the file for a sparse one.
        attributes.st_blocks = ((size or 0) + 511) >> 9
        return attributes


def _template(appearance: Appearance, mode: int) -> EntryAttributes:
    attributes = EntryAttributes()
    attributes.st_mode = mode
    attributes.st_uid, attributes.st_gid = appearance.uid, appearance.gid
    attributes.st_blksize = 4096
    modified = appearance.modified_ns
    attributes.st_atime_ns = attributes.st_mtime_ns = attributes.st_ctime_ns = modified
    attributes.entry_timeout = attributes.attr_timeout = FOR_EVER
    return attributes
