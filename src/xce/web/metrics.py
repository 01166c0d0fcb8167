"""Exports the daemon's state and counters as Prometheus metrics."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from xce.api.connection import Connection, Unreachable
from xce.resreq.names import GPUS

_HOST_STATES = ("open", "closed", "quarantined", "unavailable")
_RESOURCES = {"slots": ("slots", "Slots"), "mem": ("memory_bytes", "Memory"), GPUS: ("gpus", "GPUs")}
_TIMES = {
    "session": ("session", "Time that one scheduling session took"),
    "dispatch_latency": ("dispatch_latency", "Time from the start of a session to the durable order to launch a job"),
    "journal_lag": ("journal_lag", "Time from a batch of changes to its being durable"),
    "wait": ("job_wait", "Time from a job's submission to its first start"),
}


class Metrics(Collector):
    """A Prometheus collector, which queries the daemon at each scrape."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def text(self) -> str:
        return generate_latest(self).decode()

    def samples(self) -> list[dict[str, Any]]:
        every = (sample for family in self.collect() for sample in family.samples)
        return [{"name": sample.name, "labels": sample.labels, "value": sample.value} for sample in every]

    def collect(self) -> Iterator[Metric]:
        try:
            census = self._connection.ask("census")
        except Unreachable:
            census = None
        yield GaugeMetricFamily("xce_up", "Whether the daemon answers", int(census is not None))
        if census:
            yield from _state(census)
            yield from _meters(census["meters"])


def _gauge(name: str, text: str, labels: list[str], rows: Iterable[tuple[Any, ...]]) -> Metric:
    """Each row has the labels' values, then the number."""
    family = GaugeMetricFamily(f"xce_{name}", text, labels=labels)
    for *values, number in rows:
        family.add_metric(values, float(number))
    return family


def _state(census: dict[str, Any]) -> Iterator[Metric]:
    queues, shared = census["queues"], census["shared"].items()
    yield _gauge("journal_writable", "Whether the journal can be written", [], [(census["journal_ok"],)])
    jobs = ((queue["name"], *each) for queue in queues for each in queue["jobs"].items())
    yield _gauge("jobs", "Unfinished jobs and array elements", ["queue", "state"], jobs)
    yield _gauge("queue_slots", "Slots that a queue's jobs hold", ["queue"], ((q["name"], q["slots"]) for q in queues))
    causes = ((*each["cause"].partition(":")[::2], each["jobs"]) for each in census["causes"])
    yield _gauge("waiting_jobs", "Waiting jobs by their chief reason", ["reason", "subject"], causes)
    yield _gauge("hosts", "Hosts", ["state"], ((state, census["hosts"].get(state, 0)) for state in _HOST_STATES))
    for resource, (name, label) in _RESOURCES.items():
        used, total = census["resources"][resource]
        yield _gauge(f"held_{name}", f"{label} that jobs hold", [], [(used,)])
        yield _gauge(f"capacity_{name}", f"{label} on all hosts", [], [(total,)])
    yield _gauge("held_shared", "Shared resources that jobs hold", ["resource"], ((n, a[0]) for n, a in shared))
    yield _gauge("capacity_shared", "Shared resources in all", ["resource"], ((n, a[1]) for n, a in shared))


def _meters(meters: dict[str, Any]) -> Iterator[Metric]:
    finished = CounterMetricFamily("xce_finished_jobs", "Jobs that finished since the daemon began", labels=["state"])
    for state, count in meters["finished"].items():
        finished.add_metric([state], count)
    yield finished
    for key, (name, text) in _TIMES.items():
        bounds = [*(str(float(bound)) for bound in meters[key]["bounds"]), "+Inf"]
        buckets = list(zip(bounds, accumulate(meters[key]["counts"]), strict=True))
        yield HistogramMetricFamily(f"xce_{name}_seconds", text, buckets, meters[key]["sum"])
