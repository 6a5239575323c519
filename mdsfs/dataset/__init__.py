"""Sources, joined into one dataset."""
