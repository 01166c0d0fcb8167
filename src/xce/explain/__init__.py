"""Reasons, advice and estimates, by asking a copy of the state."""
