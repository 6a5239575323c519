"""The process that holds the mount and outlives the daemon. It knows nothing of datasets.

    kernel <-- /dev/fuse --> relay <-- socket pairs --> daemon

If the relay dies, every open file on the mount breaks. So it stays small, never uses the network,
and imports all that it needs at the start: an upgrade may replace the code on disk under it.
"""
