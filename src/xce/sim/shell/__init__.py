"""The simulator's interactive shell."""
