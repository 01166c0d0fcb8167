"""Job groups: their tree, the commands that change it, and the limits on their running jobs."""
