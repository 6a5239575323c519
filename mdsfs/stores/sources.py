"""Opens the store for a URL, and expands each `*` in a source."""

import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from itertools import takewhile
from pathlib import Path

from mdsfs.errors import DeniedError, MissingError, UsageError
from mdsfs.options import Options
from mdsfs.stores.base import BaseStore
from mdsfs.stores.lazy import LazyStore
from mdsfs.stores.model import Store
from mdsfs.stores.urls import Location, locate, locate_source

# Each scheme's module and class. A module is imported when it is first needed.
_STORES = {
    "file": "local.LocalStore",
    "s3": "s3.store.S3Store",
    "http": "web.http.HttpStore",
    "https": "web.http.HttpStore",
    "zip": "zip.ZipStore",
    "gs": "gcs.store.GcsStore",
    "az": "azure.AzureStore",
    "hf": "hub.HubStore",
    "hdfs": "hdfs.HdfsStore",
    "r2": "s3.store.S3Store",
    "oci": "s3.store.S3Store",
}
_EXTRAS = {"gs": "gcs", "az": "azure", "hf": "hf", "hdfs": "hdfs"}
_WORKAROUNDS = {"sftp": "mount the folder with sshfs, and give its path with --copy-local"}


def open_source(source: str, options: Options) -> list[Store]:
    """One store for a plain source; for one with `*`, a store for each folder that matches."""
    location = locate_source(source)
    if "*" in location.host or (location.archive and "*" in location.archive.url):
        raise UsageError(f"{location.url!r}: * matches folders, not buckets, hosts or ZIP files")
    if source.strip().lower().startswith("dbfs:") and not Path("/", *location.parts[:1]).is_dir():
        raise UsageError(
            f"a dbfs:/ source is read as {location.url!r}, which exists only on Databricks: "
            "elsewhere, give the s3://, gs:// or abfss:// URL of the storage behind it"
        )
    if not (stores := matching_folders(location, options)):
        raise MissingError(f"no folder matches {location.url!r}: a * stands for one folder's name")
    return list(stores)


def matching_folders(location: Location, options: Options) -> list[BaseStore]:
    parts = location.parts
    first_star = next((n for n, part in enumerate(parts) if "*" in part), len(parts))
    stores = [open_folder(replace(location, parts=parts[:first_star]), options)]
    for part in parts[first_star:]:
        if "*" in part:
            stores = _matching_below(stores, part, options)
        else:
            stores = [store.below(part) for store in stores]
    return stores


def endpoints_of(sources: Sequence[str], options: Options) -> list[str]:
    """The endpoints, other than a store's default one, that these sources are reached through."""
    found = set()
    for location in map(locate_source, sources):
        place = location.archive.parent if location.archive else location
        plain = tuple(takewhile(lambda part: "*" not in part, place.parts))
        found.add(open_folder(replace(place, parts=plain), options).endpoint)
    return sorted(found - {""})


def reopen_source(source: str, pins: Sequence[Mapping[str, str]], options: Options) -> list[Store]:
    """The stores that `open_source` gave earlier, from what each has `pinned`. Makes no request."""
    location = replace(locate_source(source), parts=()).below(pins[0]["path"])
    open_first = cache(partial(open_folder, location, options))

    def reopen(pinned: Mapping[str, str]) -> Store:
        store = open_first().at(pinned["path"])
        store.restore(pinned)
        return store

    if location.scheme == "file":
        return [reopen(pinned) for pinned in pins]
    return [LazyStore(pinned, partial(reopen, pinned)) for pinned in pins]


def open_file(url: str | Location, options: Options) -> tuple[BaseStore, str]:
    """The store of the folder that holds a file, and the file's name in it."""
    file = locate(url) if isinstance(url, str) else url
    if not file.parts:
        raise UsageError(f"{file.url!r} names no file")
    return open_folder(file.parent, options), file.parts[-1]


def upload(path: Path, url: str, options: Options) -> None:
    """Copies a file to a path or to S3, where it appears whole or not at all."""
    target = locate(url)
    if _STORES.get(target.scheme) == _STORES["s3"]:
        from mdsfs.stores.s3 import store as s3

        s3.upload(path, target, options)
    elif target.scheme == "file":
        _copy(path, Path(target.url))
    else:
        raise UsageError(f"cannot write to {target.url!r}: give a path or an s3:// URL")


def _copy(path: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".mdsfs-", dir=target.parent) as folder:
            shutil.copyfile(path, Path(folder, "copy")).replace(target)
    except OSError as error:
        raise DeniedError(f"cannot write {str(target)!r}: {error.strerror}") from None


def open_folder(location: Location, options: Options) -> BaseStore:
    if location.scheme not in _STORES:
        known = ", ".join(f"{scheme}://" for scheme in _STORES)
        remedy = _WORKAROUNDS.get(location.scheme, f"use a folder, or {known}")
        raise UsageError(f"no store is called {location.scheme}://: {remedy}")
    if location.scheme == "hf" and location.host == "buckets":
        raise UsageError(_how_to_reach_hub_bucket(location))
    module_name, _, class_name = _STORES[location.scheme].rpartition(".")
    if location.scheme == "gs":
        from mdsfs.stores.gcs.settings import GcsSettings

        if GcsSettings.of(location, options).uses_hmac_keys:
            module_name, class_name = "gcs.hmac", "GcsHmacStore"
    try:
        module = import_module(f"mdsfs.stores.{module_name}")
    except ImportError:
        if location.scheme not in _EXTRAS:
            raise
        raise UsageError(_how_to_install(location.scheme)) from None
    store: BaseStore = getattr(module, class_name)(location, options)
    return store


def _how_to_reach_hub_bucket(location: Location) -> str:
    owner, *rest = location.parts if len(location.parts) > 1 else ("OWNER", "BUCKET")
    command = [f"s3://{'/'.join(rest)}", "--endpoint-url", f"https://s3.hf.co/{owner}"]
    return (
        f"a Hugging Face bucket is read through S3: give {shlex.join(command)} --region us-east-1, "
        "with the S3 credentials that the Hub generates for your token"
    )


def _how_to_install(scheme: str) -> str:
    """Names the extra's packages, since pip would look for the name mdsfs on PyPI."""
    from importlib.metadata import requires

    extra = _EXTRAS[scheme]
    lines = (line.partition(";") for line in requires("mdsfs") or ())
    packages = [name.strip() for name, _, marker in lines if re.search(rf"\b{extra}\b", marker)]
    command = shlex.join([sys.executable, "-m", "pip", "install", *packages])
    return f"{scheme}:// needs the extra mdsfs[{extra}]: run {command}"


def name_pattern(part: str) -> re.Pattern[str]:
    """Only "*" is special, as "[" and "?" occur in names. As in a shell, it skips hidden names."""
    hidden = "" if part.startswith(".") else r"(?!\.)"
    return re.compile(hidden + ".*".join(map(re.escape, re.split(r"\*+", part))), re.DOTALL)


def _matching_below(stores: list[BaseStore], part: str, options: Options) -> list[BaseStore]:
    pattern = name_pattern(part)

    def below(store: BaseStore) -> list[BaseStore]:
        try:
            return [store.below(name) for name in store.folders() if pattern.fullmatch(name)]
        except MissingError:
            if len(stores) == 1:
                raise
            return []

    with ThreadPoolExecutor(options.max_downloads) as pool:
        return [store for found in pool.map(below, stores) for store in found]
