"""What the tests of a mount's start and end share."""

from pathlib import Path

SAMPLE = "values/input_ids/000000/0000000030.bin"


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True
