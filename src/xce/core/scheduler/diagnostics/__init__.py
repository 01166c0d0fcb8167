"""Pending reasons and the decision trace."""
