"""The subcommands of badmin that monitoring tools poll: showstatus, perfmon and rc."""

import json
from collections import Counter
from collections.abc import Mapping

from xce.lsf import text
from xce.lsf.command import CommandContext
from xce.lsf.effects import Out, ReadStatistics, Statistics, Steps
from xce.lsf.selectors import RECENT
from xce.model.errors import XceError
from xce.model.job import FINISHED, WAITING, State
from xce.model.selection import Selection

_JOBS_IN_CHUNK = 5000
_RULE = "-" * 78 + "\n"


def showstatus(asked: CommandContext, _: list[str]) -> Steps:
    """IBM's exporter finds each figure by counting words, so every line has as many as LSF's. Peaks are not kept."""
    cluster, config = asked.cluster, asked.cluster.config
    since = cluster.now - (config.clean_period or RECENT)
    daemon: Statistics | None = yield ReadStatistics(finished_since=since)
    jobs: Counter[State] = Counter()
    active_users = set()
    # The daemon counts finished jobs in its database, without reading them.
    selection = Selection(states=frozenset(State) - FINISHED) if daemon else Selection(ended_after=since)
    for number, job in enumerate(cluster.select(selection), 1):
        jobs[job.state] += job.count
        if job.state not in FINISHED:
            active_users.add(job.spec.request.user)
        if number % _JOBS_IN_CHUNK == 0:
            yield Out("")
    states = {
        "Running": jobs[State.RUN],
        "Suspended": jobs[State.SSUSP] + jobs[State.USUSP],
        "Pending": sum(jobs[state] for state in WAITING),
        "Finished": daemon.finished if daemon else sum(jobs[state] for state in FINISHED),
    }
    hosts = cluster.hosts()
    up = [status.host for status in hosts if status.status != "unavail"]
    ok = sum(status.status == "ok" for status in hosts)
    available = {
        "Clients": daemon.client_hosts if daemon else 0,
        "Servers": len(up),
        "CPUs": sum(int(cluster.attribute(host.name, "nprocs")) for host in up),
        "Cores": sum(int(cluster.attribute(host.name, "ncpus")) for host in up),
        "Slots": sum(host.slots for host in up),
    }
    servers = {"Ok": ok, "Closed": len(up) - ok, "Unreachable": 0, "Unavailable": len(hosts) - len(up)}
    members = {name for group in config.groups.values() for name in group.members} - config.groups.keys()
    sections = [
        "XCE runtime daemon information\n    Available local hosts (current/peak):\n"
        + _lines({name: f"{count}/-" for name, count in available.items()}, 8),
        _lines({"Number of servers": len(hosts)}) + _lines(servers, 8),
        _lines({"Number of jobs": sum(states.values())}) + _lines(states, 8),
        _lines(
            {
                "Number of users": len(active_users | members),
                "Number of user groups": len(config.groups),
                "Number of active users": len(active_users),
            }
        ),
    ]
    if daemon:
        sections.append(
            _lines({"Latest daemon start": text.long_time(daemon.started), "Active daemon PID": daemon.pid})
        )
    yield Out("\n".join(sections))
    return 0


def _lines(figures: Mapping[str, object], indent: int = 4) -> str:
    return "".join(f"{' ' * indent + name + ':':<32}{value}\n" for name, value in figures.items())


def perfmon(asked: CommandContext, words: list[str]) -> Steps:
    if words != ["view"]:
        raise XceError("Expected: badmin perfmon view [-json]. Sampling is always on")
    daemon: Statistics | None = yield ReadStatistics()
    if daemon is None:
        raise XceError("No performance metric data available: the simulator has no daemon")
    used, total = daemon.open_files, daemon.max_open_files
    if asked.has("-json"):
        records = [{"name": name, **rate._asdict()} for name, rate in daemon.rates.items()]
        files = {"name": "mbatchd file descriptor usage", "free": total - used, "used": used, "total": total}
        yield Out(json.dumps({"period": daemon.period, "record": records, "fd": files}, indent=2) + "\n")
        return 0
    layout = "{:<35} {:>7} {:>7} {:>7} {:>7} {:>9}\n"
    yield Out(
        f"Performance monitor start time: {text.long_time(daemon.started)}\n"
        f"Sample period:                  {daemon.period} Second(s)\n"
        f"{_RULE}{layout.format('Metrics', 'Last', 'Max', 'Min', 'Avg', 'Total')}{_RULE}"
        + "".join(layout.format(name, *rate) for name, rate in daemon.rates.items())
        + f"{_RULE}{layout.format('File Descriptor Metrics', 'Free', '', 'Used', '', 'Total')}{_RULE}"
        + layout.format("MBD file descriptor usage", total - used, "", used, "", total)
    )
    return 0


def resource_connector(asked: CommandContext, words: list[str]) -> Steps:
    """XCE borrows no hosts from a cloud, so the list of providers is empty."""
    if words != ["view"]:
        raise XceError("Expected: badmin rc view [-json]")
    yield Out('{"numProviders": 0, "providers": []}\n' if asked.has("-json") else "No host provider is configured.\n")
    return 0
