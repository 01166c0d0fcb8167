"""Job submission: from options, script and environment to an admitted job. Start with `pipeline`."""
