"""`xce config preview`."""

from pathlib import Path

from xce.cli.sim import LAST_WEEK, copy_live, show_comparison
from xce.sim.replay import Setup


def preview(new: Path, /, *, since: str = LAST_WEEK, tolerance: float | None = None, json: bool = False) -> int:
    """Replay the last week and the present queue under a new configuration. Nothing is changed.

    The exit code is 3 if a job would no longer get through.

    Parameters
    ----------
    new
        The configuration to try.
    since
        How far back to reach.
    tolerance
        Also exit with 3 if the mean wait grows by more than this many percent.
    json
        Print one JSON object.
    """
    copy = copy_live(since)
    before, after = Setup(copy.circumstances.config), Setup(copy.read_config(new))
    return show_comparison(copy.workload(), ("the live configuration", before), (str(new), after), tolerance, json)
