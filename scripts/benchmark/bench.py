"""What a section works with: the datasets, the store, mounts, readers, and alternating rounds."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import botocore.exceptions

from scripts.benchmark import servers
from scripts.benchmark.datasets import SHARDS, Datasets, Sizes
from scripts.benchmark.runs import Forker, Run, time_command
from tests.rig.command import MDSFS, arguments
from tests.rig.environment import enter_safe_environment, wait_until
from tests.rig.mounts import Mount

BUCKET = "bench"
CACHE_SIZE = "20G"


def plan(lanes: int = 1, window: int = 8) -> str:
    return f"shuffled/seed=7,lanes={lanes},window={window}"


def _files(folder: Path) -> list[Path]:
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def page_in(*folders: Path) -> None:
    """Bring the folders' files into the page cache."""
    with open(os.devnull, "wb") as null:
        for path in (path for folder in folders for path in _files(folder)):
            with path.open("rb") as file:
                while os.sendfile(null.fileno(), file.fileno(), None, 1 << 30):
                    pass


def page_out(folder: Path) -> None:
    """Drop the folder's files from the page cache, and leave the rest of the machine alone."""
    for path in _files(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Bench(contextlib.ExitStack):
    def __init__(self, home: Path, sizes: Sizes, rounds: int, readers: list[int]):
        super().__init__()
        self.home, self.sizes, self.rounds, self.readers = home, sizes, rounds, readers
        self.data = Datasets(home / "datasets", sizes)
        self._warm_caches: dict[tuple, Path] = {}

    def start(self) -> None:
        # Beside the datasets, because /tmp may be another kind of filesystem.
        self._scratch = self.home / "scratch"
        shutil.rmtree(self._scratch, ignore_errors=True)
        self.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        enter_safe_environment(self._scratch / "home")
        certificate = servers.make_certificate(self._scratch / "certificate")
        os.environ.update(AWS_CA_BUNDLE=str(certificate), SSL_CERT_FILE=str(certificate))
        store = servers.minio(self.home / "objects", certificate, self._scratch / "minio.log")
        self.endpoint = os.environ["AWS_ENDPOINT_URL"] = self.enter_context(store)
        self._s3 = boto3.client("s3", endpoint_url=self.endpoint)
        wait_until(self._has_bucket, "MinIO")

    def _has_bucket(self) -> bool:
        with contextlib.suppress(botocore.exceptions.ClientError):
            return bool(self._s3.list_buckets()["Buckets"] or self._s3.create_bucket(Bucket=BUCKET))
        return False

    @functools.cached_property
    def _forker(self) -> Forker:
        return self.enter_context(contextlib.closing(Forker(self._scratch / "peers.log")))

    def renew_forker(self) -> None:
        """A reader inherits what earlier runs left in memory, which can hide its own growth."""
        vars(self).pop("_forker", None)

    def read(self, reader: str, expected, **settings) -> Run:
        return self._forker.read(reader, expected, **settings)

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as name:
            yield Path(name)

    def uploaded(self, folder: Path) -> str:
        """The folder's URL in MinIO, which keeps it from run to run."""

        def put(path: Path) -> None:
            key = f"{folder.name}/{path.relative_to(folder)}"
            self._s3.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes())

        mark = f"{folder.name}.{folder.stat().st_mtime_ns}.uploaded"
        if not self._s3.list_objects_v2(Bucket=BUCKET, Prefix=mark)["KeyCount"]:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(put, _files(folder)))
            self._s3.put_object(Bucket=BUCKET, Key=mark)
            os.sync()
        return f"s3://{BUCKET}/{folder.name}"

    def in_store(self, folder: Path) -> str:
        """`uploaded`, with the objects in the page cache, so that MinIO waits for no disk."""
        url = self.uploaded(folder)
        page_in(self.home / "objects" / BUCKET / folder.name)
        return url

    def corpus_url(self, shards: int = SHARDS) -> str:
        return self.in_store(self.data.mds_zstd(shards))

    def mdsfs(self, *args, amount: float = 1, **options) -> Run:
        """Time a whole command."""
        command = [MDSFS, *arguments(*args, cache_size=CACHE_SIZE, **options)]
        return time_command(command, amount)[0]

    def warm_cache(self, source: str, **options) -> Path:
        """A cache folder that holds the whole source, and is in the page cache."""
        key = (source, *options.items())
        if key not in self._warm_caches:
            cache = self.enter_context(self.folder()) / "cache"
            self.mdsfs("warm", source, cache_dir=cache, **options)
            self._warm_caches[key] = cache
        page_in(self._warm_caches[key])
        return self._warm_caches[key]

    @contextlib.contextmanager
    def mount(self, source, cache_dir: Path | None = None, **options) -> Iterator[Mount]:
        """A new daemon, on a warm cache or, by default, an empty one."""
        options = {"cache_size": CACHE_SIZE, "timeout": 600} | options
        if cache_dir:
            options["cache_dir"] = cache_dir
        sources = source if isinstance(source, list) else [source]
        with self.folder() as folder, Mount(folder, *sources, **options) as mount:
            yield mount
            assert not (cache_dir and mount.status()["downloads"]), "a warm mount downloaded"

    def batches(self, mount: Mount, readers=1, shards=SHARDS, window=8, **settings) -> Run:
        """One shuffled epoch, in batches of 256, with a lane for each reader."""
        folder = mount / plan(readers, window) / "batches/256"
        settings |= {"folder": folder, "readers": readers, "daemon": mount.pid}
        return self.read("batches", self.data.sums(shards), **settings)

    def alternate(self, contenders: dict[str | tuple[str, ...], Callable]) -> dict[str, list[Run]]:
        """Run each once a round, every other round backwards. A tuple names several runs."""
        runs = defaultdict(list)
        for round_ in range(self.rounds):
            for names, contender in list(contenders.items())[:: -1 if round_ % 2 else 1]:
                result = contender()
                pairs = (
                    [(names, result)] if isinstance(names, str) else zip(names, result, strict=True)
                )
                for name, run in pairs:
                    runs[name].append(run)
        return dict(runs)
