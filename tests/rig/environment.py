"""Where the development tools are, and an environment that reaches no account and no network."""

import functools
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
REAL_DATA = Path(os.environ["RIG_DATASETS"]) if os.environ.get("RIG_DATASETS") else None
"""A folder of other people's datasets, which the repository does not carry."""

IN_CI = os.environ.get("CI", "").lower() in ("true", "1")

USERS_ENVIRONMENT = dict(os.environ)
"""As it was before `enter_safe_environment`. Only pip needs it, to find its index."""

TOOLS = Path(
    os.environ.get("RIG_TOOLS")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mdsfs-dev"
)
"""Where scripts/setup puts MinIO and the peers."""

ACCESS_KEY = "RIGACCESSKEY"
SECRET_KEY = "rig-secret-key-0123456789"

_DROPPED = (
    *("AWS_", "S3_", "MINIO_", "BOTO_", "AZURE_", "GOOGLE_", "GCS_"),
    *("MDSFS_", "XDG_", "LIGHTNING_", "MOSAICML_"),
)


@functools.cache
def _deaf_socket() -> socket.socket:
    deaf = socket.socket()
    deaf.bind(("127.0.0.1", 0))
    return deaf


def dead_endpoint() -> str:
    """A loopback URL that refuses connections. We hold its port, so nobody else can answer."""
    return f"http://127.0.0.1:{_deaf_socket().getsockname()[1]}"


def safe_environment(home: Path) -> dict[str, str]:
    """The user's environment with dummy keys, a private HOME and cache, and no telemetry.

    S3 requests that name no endpoint go to `dead_endpoint`, not to AWS.
    """
    home.mkdir(parents=True, exist_ok=True)
    kept = {
        name: value
        for name, value in USERS_ENVIRONMENT.items()
        if not name.startswith(_DROPPED)
        and not name.lower().endswith("_proxy")
        and name not in ("NOTIFY_SOCKET", "JOURNAL_STREAM", "PYTHONDONTWRITEBYTECODE")
    }
    return kept | {
        "RIG_TOOLS": str(TOOLS),
        "HOME": str(home),
        "XDG_CACHE_HOME": str(home / ".cache"),
        "XDG_STATE_HOME": str(home / ".local" / "state"),
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": dead_endpoint(),
        "BOTO_CONFIG": os.devnull,
        "NO_GCE_CHECK": "true",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "LITDATA_CHECK_UPDATES": "0",
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "ENABLE_STATUS_REPORT": "0",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }


def enter_safe_environment(home: Path) -> None:
    """Make `safe_environment` that of this process, and so of all that it starts."""
    safe = safe_environment(home)
    os.environ.clear()
    os.environ.update(safe)


def environment_with(changes: dict[str, str | None] | None) -> dict[str, str]:
    """This process's environment, with variables set or, where the value is None, removed."""
    merged = {**os.environ, **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def free_port() -> int:
    """A loopback port that was free a moment ago."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition: Callable[[], object], what: str = "a condition", timeout: float = 30):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.02)
    return value
