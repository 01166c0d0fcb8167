"""How often old data is pruned, from the journal and from a host's spool."""

FIRST_PASS = 60  # seconds after a start, at most, in which clients repeat the submissions whose replies they lost
_LONGEST_INTERVAL = 6 * 3600


def pass_interval(period: float) -> float:
    """Return the seconds between two passes over data that is kept for `period` seconds."""
    return min(period / 10, _LONGEST_INTERVAL)
