"""Sets up the cluster for a replay, runs the replay and gathers its results."""

from collections.abc import Collection
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from xce.config.schema import Backfill, Config
from xce.model.errors import XceError
from xce.sim.configs import on_one_pool
from xce.sim.replay import Replay, Result, Setup
from xce.sim.results.metrics import Metrics
from xce.sim.spool import Spool
from xce.sim.workload import Progress, Workload

_MAX_NAMES_LISTED = 5


@dataclass
class ReplayResults:
    """The input, statistics and per-job results of one replay."""

    workload: Workload
    setup: Setup
    metrics: Metrics
    results: Spool[Result]  # in the order of arrival; empty unless they were asked for
    dropped: dict[str, int]
    notes: list[str]
    elastic: dict[str, dict[str, float]] = field(default_factory=dict)  # by template: hosts and host-hours
    elastic_slot_seconds: float = 0
    peak_slots: int = 0

    @property
    def policy(self) -> str:
        """`easy` is first come, first served with EASY backfill, and `fcfs` the same with none."""
        picker, backfill = self.setup.config.picker.removeprefix("builtin_"), self.setup.config.backfill
        return f"{picker}+{backfill}" if picker != "fcfs" else "fcfs" if backfill == "none" else backfill

    @property
    def slots(self) -> int:
        """The most slots that the cluster had."""
        return max(self.setup.slots, self.peak_slots)

    def facts(self) -> dict[str, Any]:
        return {
            "trace": self.workload.name,
            "policy": self.policy,
            "procs": self.slots,
            "dropped": self.dropped,
            "bad_lines": self.workload.bad_lines,
            "notes": self.notes,
            **self.metrics.facts(self.setup.slots, self.elastic_slot_seconds),
            **({"elastic": self.elastic} if self.setup.config.templates else {}),
        }


def set_up(
    workload: Workload,
    config: Config,
    procs: int | None = None,
    picker: str | None = None,
    backfill: Backfill | None = None,
) -> Setup:
    """Choose the hosts: the configuration's, or else one pool of `procs` slots or of the log's machine size."""
    if picker:
        queues = {name: replace(queue, picker=None) for name, queue in config.queues.items()}
        config = replace(config, picker=picker, queues=queues)
    config = replace(config, backfill=backfill or config.backfill)
    if (config.hosts or config.templates) and procs is None:
        return Setup(config)
    notes = []
    if procs is None and (procs := workload.procs) is None:
        procs = workload.peak_use()
        notes.append(f"The machine is assumed to have {procs:,} processors, the log's peak use")
        if not procs:
            raise XceError(f"{workload.name} does not state its machine's size; give --procs or --config")
    return Setup(on_one_pool(config, procs), is_pool=True, notes=notes)


def unlimited_licences(config: Config) -> list[str]:
    """A note for each licence whose total a simulation does not know."""
    names = [name for name in config.licences() if not config.resources[name].shared]
    return [f"Licence {name} has no limit in this simulation; give its total with the key shared" for name in names]


def _may_use_predictions(config: Config) -> bool:
    """Whether predictions could change the schedule. If not, a replay saves the time to learn."""
    return config.lowers_reservations or bool(config.predicted_queues)


def run_replay(
    workload: Workload, setup: Setup, *, keep_results: bool = False, progress: Progress | None = None
) -> ReplayResults:
    metrics = Metrics()
    results = Spool(Result, attrgetter("turn", "index"))

    def count_and_keep(result: Result) -> None:
        metrics.add(result)
        results.add(result)

    on_result = count_and_keep if keep_results else metrics.add
    replay = Replay(workload, setup, on_result, learns=_may_use_predictions(setup.config))
    replay.run(progress)
    dropped = dict(sorted(workload.dropped.items()))
    if replay.too_wide:
        dropped["asked for more processors than the machine has"] = replay.too_wide
    notes = [*workload.notes, *setup.notes, *unlimited_licences(setup.config)]
    if workload.predictions and _may_use_predictions(setup.config):
        notes.append("Predictions start from what the cluster has learned, which includes the finished jobs replayed")
    if replay.unknown_queues and len(setup.config.queues) > 1:
        listed = first_names(replay.unknown_queues)
        notes.append(f"Jobs of queues that the configuration lacks ({listed}) went to {setup.config.default_queue}")
    if replay.unknown_applications and setup.config.applications:
        notes.append(f"Profiles that the configuration lacks ({first_names(replay.unknown_applications)}) are ignored")
    if providers := replay.providers:
        elastic = providers.usage(), providers.slot_seconds, providers.peak_slots
        return ReplayResults(workload, setup, metrics, results, dropped, notes, *elastic)
    return ReplayResults(workload, setup, metrics, results, dropped, notes)


def first_names(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:_MAX_NAMES_LISTED]) + (", ..." if len(names) > _MAX_NAMES_LISTED else "")
