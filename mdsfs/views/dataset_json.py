"""The mount's own `dataset.json`, which gains the token counts when a scan is taken up."""

import xxhash

from mdsfs.scan.reader import Scan
from mdsfs.views.context import Context
from mdsfs.views.nodes import Constant, File, Revised
from mdsfs.views.summary import describe, json_bytes
from mdsfs.views.tokens.folder import describe_tokens


class DatasetJson(Revised):
    """A revision's number is a hash of its content, so that it means the same to a new daemon."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._revisions: dict[int, File] = {}
        self._scan = context.scans.now
        self._latest = self._add(self._scan)

    async def latest(self) -> int:
        await self._context.look_for_scan()
        if (scan := self._context.scans.now) is not self._scan:
            self._scan, self._latest = scan, self._add(scan)
        return self._latest

    def file(self, revision: int) -> File | None:
        if revision not in self._revisions:
            self._add(None)
        return self._revisions.get(revision)

    def _add(self, scan: Scan | None) -> int:
        dataset = self._context.dataset
        summary = describe(dataset)
        tokens = {} if "tokens" in summary["absent"] else describe_tokens(dataset, scan)
        content = json_bytes(summary | {"tokens": tokens})
        revision = xxhash.xxh32_intdigest(content)
        self._revisions[revision] = Constant(content)
        return revision
