"""Making a cluster: its certificates, its NATS servers, and the bundles with which machines join."""
