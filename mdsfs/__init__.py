"""mdsfs mounts a remote dataset as files. Every Python name in this package is private."""

__version__ = "0.4.0"
