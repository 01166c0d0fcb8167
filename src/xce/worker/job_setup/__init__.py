"""A job's environment, shell, files, limits and report."""
