"""A private cluster: one user's daemon on one machine."""
