"""The read-only dashboard and the Prometheus metrics. Both show what the daemon lets their user see."""
