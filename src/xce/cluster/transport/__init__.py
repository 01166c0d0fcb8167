"""Messages between nodes and the leader, over NATS."""
