"""What scripts/cluster-check runs: Slurm, Kubernetes, an older kernel and HDFS, all real."""
