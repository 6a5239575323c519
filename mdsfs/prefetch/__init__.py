"""Watches reads, and tells the shard provider which shards come next and which are done with."""
