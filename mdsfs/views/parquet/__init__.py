"""`parquet/`: each shard as a Parquet file, which a worker process makes on first use."""
