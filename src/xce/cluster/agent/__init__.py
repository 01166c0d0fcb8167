"""The agent on every node, which serves local users and runs jobs."""
