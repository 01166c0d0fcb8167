"""Sweeps and the owners of borrowed hosts. Like the rest of the core, this does no I/O and reads no clock."""
