"""How `mdsfs restart` and `mdsfs status` reach a mount's relay: an ioctl on its root folder.

That needs no socket, works wherever the mount can be seen, and the kernel tells who is asking.
"""

import ctypes
import errno
import os
from pathlib import Path

from mdsfs.mounting import kernel_calls

_ANSWER_BYTES = 4096
RESTART, PROBLEM = (2 << 30 | _ANSWER_BYTES << 16 | ord("m") << 8 | code for code in (0xD1, 0xD2))
"""The relay answers each command with a sentence on what is wrong, or with an empty string."""
_RESULT = bytes(16)


def ask(path: Path, command: int) -> str | None:
    """Gives the relay's answer, or None if the mount is another program's."""
    answer = ctypes.create_string_buffer(_ANSWER_BYTES)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        # With over 1,024 bytes, `fcntl.ioctl` holds the GIL, so no thread could keep a deadline.
        kernel_calls.call("ioctl", fd, command, ctypes.addressof(answer))
    except OSError as error:
        if error.errno in (errno.ENOTTY, errno.ENOSYS):
            return None
        raise
    finally:
        os.close(fd)
    return answer.value.decode(errors="replace")


def reply_body(text: str) -> bytes:
    """The relay's reply to one of these commands."""
    return _RESULT + text.encode(errors="replace")[:_ANSWER_BYTES]
