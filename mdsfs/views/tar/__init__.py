"""`tar/`: each shard as a WebDataset archive."""
