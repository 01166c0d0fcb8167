"""Pending jobs, and the order in which they are considered."""
