"""The relay's side of the FUSE protocol: reading requests, and passing them to the daemon."""
