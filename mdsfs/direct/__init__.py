"""Direct reads: the loader gets piece maps and descriptors, and reads cached shards by itself."""
