"""The `b*` and `ls*` commands, which run inside the daemon or the simulator. They do no I/O: see `effects`."""
