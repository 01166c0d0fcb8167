"""Finds, configures and runs nats-server."""
