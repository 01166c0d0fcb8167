"""Compiles a job's resource request against the cluster's hosts and resources."""
