"""What commands learn from a path in a live mount, by reading its files."""
