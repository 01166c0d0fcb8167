"""Measures this host's hardware and load."""
