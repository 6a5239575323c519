"""What any of our processes may need, whatever its job: memory, state, folders and workers."""
