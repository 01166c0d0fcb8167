"""Chooses hosts for one job."""
