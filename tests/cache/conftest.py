"""The cache is tested through the shard provider, with the same fixtures."""

from tests.shards.conftest import cache_dir, client, data, store

__all__ = ["cache_dir", "client", "data", "store"]
