"""Parses a resource requirement into a tree."""
