"""Exports the daemon's state and counters as Prometheus metrics."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from xce.api.connection import Connection, Unreachable
from xce.client import wire
from xce.client.requests import request
from xce.cluster.transport.messages import release_of
from xce.resreq.names import GPUS

_HOST_STATES = ("open", "closed", "quarantined", "unavailable")
_RESOURCES = {"slots": ("slots", "Slots"), "mem": ("memory_bytes", "Memory"), GPUS: ("gpus", "GPUs")}
_TIMES = {
    "session": ("session", "Time that one scheduling session took"),
    "dispatch_latency": ("dispatch_latency", "Time from the start of a session to the durable order to launch a job"),
    "journal_lag": ("journal_lag", "Time from a batch of changes to its being durable"),
    "wait": ("job_wait", "Time from a job's submission to its first start"),
}
_CONTROLLER = {
    "is_leader": ("controller_leader", "Whether this controller leads"),
    "is_standby": ("controller_standby", "Whether this controller follows the journal, and could take over"),
    "lag": ("replication_lag_messages", "Messages of the journal that this controller has not applied yet"),
    "quorum": ("journal_quorum", "Whether enough NATS servers hold the journal to write it"),
    "replicas": ("journal_replicas", "Copies of the journal that the NATS servers should have"),
    "current_replicas": ("journal_current_replicas", "Copies of the journal on NATS servers that are up to date"),
}
_TIMEOUT = 4  # seconds; Prometheus gives a scrape 10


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
        site = wire.site_socket()
        census = _ask(site, "census") if site else self._private_census()
        yield GaugeMetricFamily("xce_up", "Whether the daemon answers", int(census is not None))
        if census:
            yield from _state(census)
            yield from _meters(census["meters"])
        if site and census and (roster := _ask(site, "roster")):
            yield _versions(roster["members"])
        if site and os.path.exists(controller := site + wire.CONTROLLER_SUFFIX):
            yield from _controller(_ask(controller, "status"))

    def _private_census(self) -> Any:
        with suppress(Unreachable):
            return self._connection.ask("census")
        return None


def _ask(socket: str, name: str) -> Any:
    """The reply to a request on a shared cluster's node, or None. It does not wait for a failover: a scrape cannot."""
    with suppress(OSError, wire.ClientError):
        channel = wire.Channel(socket)
        channel.socket.settimeout(_TIMEOUT)
        return request(name, channel)
    return None


def _versions(members: list[dict[str, Any]]) -> Metric:
    counts = Counter(release_of(each["version"]) for each in members if each["version"] and not each["revoked"])
    return _gauge("nodes", "Nodes that the leader has heard from", ["version"], counts.items())


def _controller(status: dict[str, Any] | None) -> Iterator[Metric]:
    yield GaugeMetricFamily("xce_controller_up", "Whether this node's controller answers", int(status is not None))
    for key, (name, text) in _CONTROLLER.items():
        if status and key in status:
            yield GaugeMetricFamily(f"xce_{name}", text, int(status[key]))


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
