"""Decides whether a signal should end a reader's wait.

The kernel sends one INTERRUPT for a request, at the first signal of any kind, and does not say
which. A data loader gets SIGCHLD and SIGALRM in its ordinary work, and few programs repeat a
`stat` or survive a page fault that fails with EINTR. So the wait ends only once the reader's
pending signals show that it is being killed.
"""

import re
import signal
from pathlib import Path

_MASKS = re.compile(rb"^(SigPnd|ShdPnd|SigBlk|SigIgn|SigCgt):\s*(\w+)", re.MULTILINE)
_NOT_FATAL = sum(
    1 << getattr(signal, f"SIG{name}") - 1
    for name in ("CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "WINCH")
)
_CTRL_C = 1 << signal.SIGINT - 1


def is_being_ended(pid: int, *, ctrl_c_counts: bool) -> bool:
    """With `ctrl_c_counts`, SIGINT ends even a reader that has a handler for it, as Python has."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:  # The reader is in a PID namespace that we cannot see into.
        return False
    masks = {name: int(digits, 16) for name, digits in _MASKS.findall(status)}
    pending = (masks[b"SigPnd"] | masks[b"ShdPnd"]) & ~(masks[b"SigBlk"] | masks[b"SigIgn"])
    return bool(pending & ~masks[b"SigCgt"] & ~_NOT_FATAL or (ctrl_c_counts and pending & _CTRL_C))


def has_ended(pid: int) -> bool:
    """A reader in a PID namespace that we cannot see into has the id 0."""
    try:
        return (
            bool(pid) and Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in b"ZX"
        )
    except OSError:
        return True
