"""`samples/`, `values/` and `rows/`: a file for each value, and a file for each sample."""
