"""LitData. What it calls a chunk is a shard here, and each leaf of a sample is a column."""
