"""`xce.simulate`: replay a log of jobs from Python."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xce.api.options import PathLike
from xce.config.schema import Backfill
from xce.model.errors import XceError
from xce.sim.configs import load_config
from xce.sim.readers import read_workload
from xce.sim.results.files import job_row
from xce.sim.study import run_replay, set_up


@dataclass(frozen=True)
class Simulation:
    """The result of `simulate`."""

    summary: dict[str, Any]  # what `xce sim run --json` prints
    jobs: list[dict[str, Any]] = field(repr=False)  # a row for each, as `pandas.DataFrame` takes them


def simulate(
    log: PathLike,
    *,
    config: PathLike | None = None,
    procs: int | None = None,
    picker: str | None = None,
    backfill: Backfill | None = None,
    skip_bad_lines: bool = False,
) -> Simulation:
    """Replay a log of jobs through the real scheduler, as `xce sim run` does. It needs no daemon."""
    if backfill not in (None, "none", "greedy", "easy"):
        raise XceError(f"backfill takes 'none', 'greedy' or 'easy', not {backfill!r}")
    chosen = load_config(None if config is None else Path(config))
    workload = read_workload(Path(log), skip_bad_lines=skip_bad_lines)
    done = run_replay(workload, set_up(workload, chosen, procs, picker, backfill), keep_results=True)
    return Simulation(done.facts(), list(map(job_row, done.results)))
