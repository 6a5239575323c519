"""Decides who may read a folder of batches directly: whoever the kernel lets open `.direct` in it.

Each open gives the socket's name and two secrets, for one connection by the same user. The loader
proves itself with the first, and the daemon with the second.
"""

import json
import secrets
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass

from cachetools import TTLCache

from mdsfs.views.batches.tensors import BatchColumn
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.nodes import Live
from mdsfs.views.order import Order

FILE_NAME = ".direct"
PROTOCOL = 2
"""The version of all that direct/protocol.py describes. A loader that knows another reads files."""

_MAX_UNUSED = 16_384
_VALID_SECONDS = 30


@dataclass(frozen=True, slots=True)
class BatchSource:
    """What a folder's batches are made from."""

    view: DatasetView
    order: Order
    columns: Sequence[BatchColumn]
    batch_size: int


class DirectAccess:
    def __init__(self) -> None:
        self.socket_name = f"mdsfs-{secrets.token_hex(16)}"
        self._unused: MutableMapping[tuple[int, bytes], tuple[BatchSource, bytes]]
        self._unused = TTLCache(_MAX_UNUSED, _VALID_SECONDS)

    def file(self, source: BatchSource) -> Live:
        def grant(uid: int) -> bytes:
            loader, daemon = secrets.token_hex(16), secrets.token_hex(16)
            self._unused[uid, loader.encode()] = source, daemon.encode()
            fields = {"socket": self.socket_name, "loader": loader, "daemon": daemon}
            return json.dumps({"protocol": PROTOCOL, **fields}).encode()

        return Live(bytes, for_user=grant)

    def redeem(self, uid: int, secret: bytes) -> tuple[BatchSource, bytes] | None:
        """Returns the folder that a loader's secret is for, and the daemon's secret."""
        return self._unused.pop((uid, secret), None)
