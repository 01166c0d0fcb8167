"""Predicts a job's run time and peak memory from the same user's similar finished jobs."""
