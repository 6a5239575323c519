"""`tokens/`: each column of integer arrays as flat files."""
