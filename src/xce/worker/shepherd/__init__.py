"""The shepherd: the process that starts one job, enforces its limits and reports its result."""
