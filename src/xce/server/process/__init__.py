"""The daemon as a process: its folder, lock, log and signals."""
