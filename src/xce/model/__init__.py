"""The vocabulary that every other package shares. Values only: no I/O and no clock."""
