"""Sets up a shared cluster's nodes: certificates, join bundles, the NATS servers and the systemd service."""
