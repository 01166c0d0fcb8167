"""Linux interfaces: accounts, cgroups, processes and sockets."""
