"""A replay's metrics, summaries and reports."""
