"""Exponential backoff for retry loops. It imports nothing, so that the b* commands can use it."""


class Backoff:
    """The delays between retries, in seconds: `first`, then `factor` times longer each time, up to `longest`."""

    def __init__(self, first: float, longest: float, factor: float = 2) -> None:
        self._first, self._longest, self._factor = first, longest, factor
        self._delay = first

    def next_delay(self) -> float:
        """Return how long to wait before the next attempt."""
        delay = min(self._delay, self._longest)
        self._delay = delay * self._factor
        return delay

    def reset(self) -> None:
        """Start again from the first delay, after a success."""
        self._delay = self._first
