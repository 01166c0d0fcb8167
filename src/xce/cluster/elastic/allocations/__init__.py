"""Elastic hosts that are allocations: jobs of another Slurm or LSF cluster, each of which runs a node."""
