"""Parses indexes and shards into samples and values. Nothing here does any I/O."""
