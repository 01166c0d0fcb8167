"""The leader: election and failover, and the hosts and members that it manages."""
