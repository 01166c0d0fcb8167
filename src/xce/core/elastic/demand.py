"""Finds out how many new hosts would help, by letting the scheduler start the waiting jobs on imagined ones."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from xce.config.schema import Host, Weights
from xce.core.controller import Controller
from xce.core.elastic.hosts import MAX_REQUEST, imagined_host
from xce.model.job import Job

_PACKING = Weights(perf=0, load=0, mem=0, spread=-1)


class Demand(NamedTuple):
    """The result of a trial."""

    wanted: Counter[str]  # new hosts that got a job, by template
    expected: dict[str, str]  # the imagined hosts that stand for machines on their way, with their templates
    new: dict[str, str]  # likewise, those of `wanted`


def try_new_hosts(controller: Controller, *, despite_backoff: bool = False) -> Demand:
    """Run the trial. It starts jobs and changes the configuration, so `controller` must be a copy.

    The real hosts take what they can, then the machines on their way. New hosts then open a few at a time, so that each
    is filled before the next is tried.
    """
    policy, config, now = controller.elastic, controller.config, controller.now
    coming = policy.on_the_way()
    expected: list[Host] = []
    candidates: dict[str, list[Host]] = {}
    for name, template in config.templates.items():
        room = min(policy.room(template), MAX_REQUEST) if despite_backoff or not policy.backoff(name) else 0
        hosts = [imagined_host(template, number, now) for number in range(coming[name] + room)]
        expected += hosts[: coming[name]]
        candidates[name] = hosts[coming[name] :]
    _add_closed(controller, [*expected, *(host for hosts in candidates.values() for host in hosts)])
    _open(controller, [])
    _open(controller, expected)
    new: dict[str, str] = {}
    for name, template in config.templates.items():
        hosts = candidates[name][: policy.room(template, Counter(new.values()))]
        _open_gradually(controller, hosts)
        used = _hosts_of(controller.started()) if hosts else set()
        new |= {host.name: name for host in hosts if host.name in used}
        for host in hosts:
            if host.name not in used:
                controller.set_unavailable(host.name, "It is not needed")
    return Demand(Counter(new.values()), {host.name: host.template for host in expected}, new)


def _add_closed(controller: Controller, hosts: list[Host]) -> None:
    config = controller.config
    for host in hosts:
        controller.set_unavailable(host.name, "It has not been requested")
    queues = {name: replace(queue, accept_interval=0) for name, queue in config.queues.items()}
    controller.reconfigure(
        replace(config, hosts=config.hosts | {host.name: host for host in hosts}, queues=queues, weights=_PACKING)
    )
    for host in hosts:  # until its elim reports, the template's value stands
        values = host.resources.items()
        if amounts := {name: each for name, each in values if config.resources[name].elim and type(each) is float}:
            controller.report_elim(host.name, amounts, {})


def _open_gradually(controller: Controller, hosts: list[Host]) -> None:
    """Open one host at a time at first. The step doubles while no job starts, since a parallel job may need many."""
    opened, step = 0, 1
    while opened < len(hosts):
        has_started = _open(controller, hosts[opened : opened + step])
        opened += step
        step = max(1, opened // 16) if has_started else step * 2


def _open(controller: Controller, hosts: list[Host]) -> bool:
    """Open hosts and schedule. Return whether any job started."""
    before = len(controller.started())
    for host in hosts:
        controller.set_unavailable(host.name, None)
    controller.schedule()
    while controller.needs_session:
        controller.schedule()
    return len(controller.started()) > before


def _hosts_of(jobs: Iterable[Job]) -> set[str]:
    return {bucket.host for job in jobs if job.run for bucket in job.run.allocation.buckets}
