"""Backfill: reservations for blocked jobs, which later jobs must not delay."""
