"""Direct reads: the loader gets each shard's table and descriptor, and copies rows by itself."""
