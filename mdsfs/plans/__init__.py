"""Shuffled orders, computed from a plan and the shards' sample counts, with no I/O."""
