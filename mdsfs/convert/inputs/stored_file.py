"""One version of an input file, in any store."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from mdsfs.errors import ChangedError, DatasetError, TryAgainError
from mdsfs.shards.blocking import Retries
from mdsfs.stores.base import BaseStore
from mdsfs.stores.model import FileInfo, Precondition


@dataclass(frozen=True, slots=True)
class InputFile:
    store: BaseStore
    name: str
    path: str
    """Relative to the folder that INPUT names."""
    info: FileInfo
    retries: Retries
    identity: str
    """See `Member`."""

    @property
    def url(self) -> str:
        return self.store.location.below(self.name).url

    @property
    def size(self) -> int:
        """It is 0 if the store does not tell."""
        return self.info.size or 0

    @property
    def version(self) -> str:
        """A local file's tag has its inode number, on which the nodes of a cluster can differ."""
        is_local = self.store.location.scheme == "file"
        return f"{self.size}-{self.info.modified if is_local else self.info.tag}"

    def read(self, span: range | None = None) -> bytes:
        return b"".join(self.chunks(span))

    def chunks(self, span: range | None = None) -> Iterator[bytes]:
        """Yields a span, or the whole file. A download that breaks goes on where it stopped."""
        done, wanted = 0, Precondition(tag=self.info.tag)
        download = ExitStack()
        body: Iterator[bytes] | None = None

        def next_chunk() -> bytes | None:
            nonlocal body
            try:
                if body is None:
                    rest = span
                    if done:
                        rest = (span or range(self.size or 1 << 62))[done:]
                    body = download.enter_context(self.store.get(self.name, wanted, rest)).chunks
                return next(body, None)
            except TryAgainError as error:
                body = None
                download.close()
                # A member of a ZIP file is checked only if it is read in one go.
                if done and self.store.location.archive:
                    raise DatasetError(str(error)) from None
                raise
            except ChangedError:
                raise ChangedError(
                    f"{self.url!r} changed during the conversion: run the command again"
                ) from None

        with download:
            while (chunk := self.retries(next_chunk)) is not None:
                done += len(chunk)
                yield chunk
