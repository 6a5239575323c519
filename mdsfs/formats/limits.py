"""How large a dataset may be. Each limit is stated in docs/datasets.md."""

MAX_INDEX_BYTES = 1 << 30

MAX_SHARDS = 1_000_000
"""A shard's number has six digits in the tree."""

MAX_SAMPLES = 100_000_000_000
"""An inode number has 37 bits for a sample's number."""

MAX_COLUMNS = 32_768
"""LitData makes a column of each element of a Python list, so thousands do occur."""

MAX_COLUMN_NAME_BYTES = 255
MAX_BASENAME_LENGTH = 4096

MAX_SHARD_BYTES = (1 << 32) - 2
"""Offsets in a shard have 32 bits, and the largest such number is reserved for `MALFORMED`."""

MAX_LIST_ITEMS = 100_000
"""The most images in one value. Each costs a tar header, however small the image is."""
