"""`keys/<column>/<value>`: a symbolic link to the first sample with that value."""

import os
from functools import partial

from mdsfs.errors import BadNameError
from mdsfs.formats.columns import folder_name
from mdsfs.relay.protocol import BUCKET
from mdsfs.scan.keys import can_be_key, key_of
from mdsfs.scan.live_keys import LiveKeys
from mdsfs.views.context import Context
from mdsfs.views.nodes import Folder, Links, Node


def keys_folder(context: Context) -> Folder:
    keys = LiveKeys(context.opened, context.scans)
    children: dict[str, Node] = {}

    def add_indexed_columns() -> None:
        for column in keys.columns:
            children.setdefault(folder_name(column), Folder(links=_KeyLinks(context, keys, column)))

    async def refresh() -> None:
        await keys.refresh()
        add_indexed_columns()

    def explain(name: str) -> Folder:
        for column in context.dataset.columns.values():
            if folder_name(column.name) == name and can_be_key(column.encoding):
                raise BadNameError(f"the column is not indexed: run `{keys.command(column.name)}`")
        raise BadNameError("the dataset has no text or integer column of that name")

    add_indexed_columns()
    return Folder(children, on_demand=explain, refresh=refresh)


class _KeyLinks(Links):
    """A link's number is that of its sample."""

    def __init__(self, context: Context, keys: LiveKeys, column: str) -> None:
        self._dataset = context.dataset
        self._shards = context.shards
        self._keys = keys
        self._column = column

    async def find(self, name: str) -> int | None:
        wanted, first = os.fsencode(name), 0
        # The index holds only hashes, so each sample that it names is checked.
        while (sample := await self._keys.find(self._column, wanted, first)) is not None:
            shard, row = self._dataset.locate(sample)
            if await self._shards.use(shard, partial(key_of, row, self._column)) == wanted:
                return sample
            first = sample + 1
        return None

    def target(self, number: int) -> str:
        return f"../../rows/{number // BUCKET:06d}/{number:010d}.json"
