"""Backup, restore and health checks, for private and shared clusters."""
