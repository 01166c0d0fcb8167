"""Many machines: replicated controllers and host agents, over NATS JetStream."""
