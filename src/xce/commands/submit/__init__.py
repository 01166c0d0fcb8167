"""Job submission: from options, script and environment to a JobSpec."""
