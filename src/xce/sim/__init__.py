"""The simulator: the real controller with virtual hosts and time, for an interactive shell and for workload replay."""
