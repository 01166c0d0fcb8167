"""The agent on every node: it forwards local users' commands to the leader, and connects the host agent to it."""
