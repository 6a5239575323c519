"""The mount point: mounting, its lock, the version guard, and commands to a live mount."""
