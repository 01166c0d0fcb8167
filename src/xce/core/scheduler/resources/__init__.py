"""Hosts, free resources, limits and the running jobs that hold them."""
