"""Reads files from a URL, and knows nothing of datasets. Start at `model` and `sources`."""
