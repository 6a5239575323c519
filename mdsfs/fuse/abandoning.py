"""Cancels the work on a request whose reader has been killed, so that its downloads stop."""

import errno
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import trio
from pyfuse3 import FUSEError

from mdsfs.relay.protocol import Message


class Waits:
    """pyfuse3 hides a request's id, so a wait is named by its thread, or by the read it is for.

    Such a name can also fit a request that is still wanted. The relay sends that one again.
    """

    def __init__(self) -> None:
        self._scopes: dict[trio.CancelScope, Hashable] = {}

    @contextmanager
    def of(self, *name: int) -> Iterator[None]:
        """Raises EINTR if the request is abandoned."""
        with trio.CancelScope() as scope:
            self._scopes[scope] = name
            try:
                yield
            finally:
                del self._scopes[scope]
        if scope.cancelled_caught:
            raise FUSEError(errno.EINTR)

    def abandon(self, message: Message) -> None:
        for scope, name in self._scopes.items():
            if name == tuple(message.fields["request"]):
                scope.cancel()
