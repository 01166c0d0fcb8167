"""The state machine: jobs' life cycle, arrays and dependencies. It does no I/O and reads no clock."""

from xce.core.controller import Controller

__all__ = ["Controller"]
