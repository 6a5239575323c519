"""The relay as a process: its start and end, and the daemons that it supervises."""
