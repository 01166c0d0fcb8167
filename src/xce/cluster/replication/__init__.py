"""The replicated journal and the leader's lease, in NATS JetStream."""
