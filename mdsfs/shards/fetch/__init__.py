"""Brings one shard into use: from a local folder, the cache or its store."""
