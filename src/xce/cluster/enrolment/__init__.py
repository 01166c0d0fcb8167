"""Enrolment by token: a machine with no certificate asks a server, which asks the leader to sign the machine's key."""
