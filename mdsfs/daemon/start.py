"""The relay's orders to a new daemon."""

import json
import mmap
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import msgspec

from mdsfs.direct.lending import ReadOnlyMount
from mdsfs.errors import MdsfsError
from mdsfs.options import Options
from mdsfs.relay import protocol
from mdsfs.watch.log import Problem


@dataclass(frozen=True)
class Start:
    sources: list[str]
    options: Options
    mount_point: str
    folder: str
    """Where relative paths begin."""
    in_background: bool
    log_file: Path | None
    began: float
    """When the relay started, by `time.monotonic`."""
    pinned: dict[str, Any]
    """The version that a relay which has died was serving here."""
    problems: list[Problem]
    """The last ones in the relay's log."""
    relay_pid: int
    restarts: int
    trial: bool
    """Only see whether it could serve, while another daemon still does."""
    counts: memoryview
    kept: Mapping[str, FileIO]
    read_only: ReadOnlyMount | None
    for_job: bool
    """`mdsfs run` made the mount, so a signal that comes to us is meant for its command."""


def receive_start(messages: socket.socket) -> Start:
    message = protocol.receive(messages)
    if not isinstance(message, protocol.Message):
        raise MdsfsError("the relay has gone")
    if message.fields["protocol"] != protocol.VERSION:
        raise MdsfsError(
            f"this release speaks protocol {protocol.VERSION} with the relay, and the mount's "
            f"relay speaks {message.fields['protocol']}; unmount between jobs, and mount again"
        )
    fields = json.loads(message.payload())
    counts, *kept = message.files
    fields |= {
        "options": msgspec.convert(fields["options"], Options, dec_hook=lambda kind, it: kind(it)),
        "log_file": fields["log_file"] and Path(fields["log_file"]),
        "problems": msgspec.convert(fields["problems"], list[Problem]),
        "read_only": ReadOnlyMount.inherit(*mount) if (mount := fields["read_only"]) else None,
        "counts": memoryview(mmap.mmap(counts.fileno(), 0, prot=mmap.PROT_READ)).cast("Q"),
        "kept": dict(zip(fields["kept"], kept, strict=True)),
    }
    return Start(**fields)
