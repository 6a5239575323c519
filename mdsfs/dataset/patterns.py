"""Checks that the folders that a `*` matched make one whole dataset."""

import logging
import re
from collections.abc import Callable, Sequence
from os.path import commonprefix

from mdsfs.dataset.walking import Walker
from mdsfs.errors import DatasetError
from mdsfs.options import Options
from mdsfs.stores.base import BaseStore
from mdsfs.stores.file_names import is_parquet, refuse_mixed_splits
from mdsfs.stores.model import Store

log = logging.getLogger(__name__)

_is_shard = re.compile(r"(shard\.\d+.*|.*\.mds(\.\w+)?|chunk-\d+-\d+.*\.bin)", re.DOTALL).fullmatch


def check_matches(
    urls: Sequence[str],
    without: Sequence[Store],
    options: Options,
    reached: Callable[[int], None],
) -> None:
    """`urls` are the folders with an index. Raises `DatasetError`."""
    start = commonprefix(urls)  # noqa: RUF071 - a pattern may end within a name
    top = start.rpartition("/")[0]
    refuse_mixed_splits(top, (url[len(top) + 1 :] for url in urls), "SOURCE")
    walker = Walker(options.max_downloads, reached)
    for store in without:
        for below, listing in walker.glance(store) if isinstance(store, BaseStore) else ():
            if any(_is_shard(name) or is_parquet(name) for name in listing.files):
                others = "each of the other folders as its own SOURCE"
                if not any(each.url.startswith(start) for each in without):
                    rest = "*" + "/*" * urls[0].count("/", len(start))
                    others = repr(start + rest * (len(urls) > 1))
                raise DatasetError(
                    f"{store.url!r} has no {options.index_name}, so the shards in {below.url!r} "
                    f"would be left out. If they are still being written, wait for the index. "
                    f"To go without them, give {others}."
                )
        log.warning("Passing over %r, which holds no %s.", store.url, options.index_name)
