"""The soak test, which `scripts/soak` runs."""
