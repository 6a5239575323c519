"""The cache folder on disk: its budget, its locks, publishing and eviction."""
