"""Compiles a resource request against the hosts."""
