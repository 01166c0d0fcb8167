"""The pending queue, and the order in which its jobs are considered."""
