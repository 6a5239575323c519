"""The HTTP client, and the stores that fetch files with a plain GET."""
