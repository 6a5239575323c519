"""What any of our processes may need, whatever it serves: memory, state and worker processes."""
