"""`xce sim advise`: replays a log under each policy, and recommends one."""
