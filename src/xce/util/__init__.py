"""Helpers that know nothing of scheduling."""
