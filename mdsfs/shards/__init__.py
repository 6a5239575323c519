"""Provides shards: finds each in the cache or fetches it once, and checks it."""
