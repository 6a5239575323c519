"""Datasets that are derived from the mount: `select/`, `packed/` and `shuffled/`."""
