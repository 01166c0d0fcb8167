"""Backup, restore and health checks for private and shared clusters, and the creation of a shared one."""
