"""badmin, lsadmin and bparams: administration, and the figures that monitoring tools poll."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from xce.commands import values
from xce.commands.command import PAUSE, RECORDS_IN_STEP, Command, CommandContext
from xce.commands.conf_files import lsb_params, lsf_conf
from xce.commands.effects import Out, ReadStatistics, Reconfigure, Statistics, Steps
from xce.commands.lsf.badmin_hist import hhist, hist, mbdhist, qhist
from xce.commands.lsf.badmin_rc import resource_connector
from xce.commands.lsf.output import text
from xce.commands.parsing import Option, clip
from xce.commands.selectors import RECENT, named_hosts
from xce.commands.unsupported import lsf_subcommands
from xce.model.errors import NotPermitted, XceError
from xce.model.job import FINISHED, WAITING, State
from xce.model.selection import Selection
from xce.util.text import one_line, suggestion

_RULE = "-" * 78 + "\n"


def showstatus(context: CommandContext, _: list[str]) -> Steps:
    """Print host, job and user counts.

    IBM's exporter finds figures by word position, so each line has as many words as LSF's. Peaks are not recorded.
    """
    cluster, config = context.cluster, context.cluster.config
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
        if number % RECORDS_IN_STEP == 0:
            yield PAUSE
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


def perfmon(context: CommandContext, argv: list[str]) -> Steps:
    if argv != ["view"]:
        raise XceError("Expected: badmin perfmon view [-json]. Sampling is always on")
    daemon: Statistics | None = yield ReadStatistics()
    if daemon is None:
        raise XceError("No performance metric data available: the simulator has no daemon")
    used, total = daemon.open_files, daemon.max_open_files
    if context.has("-json"):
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


Subcommand = Callable[[CommandContext, list[str]], Steps]


def _settings(settings: dict[str, str]) -> str:
    return "".join(f"\t{key} = {value}\n" for key, value in settings.items())


def _showconf(daemon: str, context: CommandContext, _: list[str]) -> Steps:
    settings = _settings(lsf_conf(context.cluster.config, context.call.conf_dir))
    yield Out(f"{daemon} configuration at {text.long_time(context.cluster.now)}\n{settings}")
    return 0


def _reconfig(context: CommandContext, _: list[str]) -> Steps:
    if context.call.user not in context.cluster.config.admins:
        raise NotPermitted()
    if problem := (yield Reconfigure(by=context.call.user, comment=_comment(context))):
        raise XceError(f"{problem}\nThe configuration is unchanged.")
    yield Out("No errors found.\nReconfiguration is done.\n")
    return 0


def _ckconfig(context: CommandContext, _: list[str]) -> Steps:
    if context.call.user not in context.cluster.config.admins:
        raise NotPermitted()
    if problem := (yield Reconfigure(check_only=True)):
        raise XceError(problem)
    yield Out("Checking configuration files ...\n\nNo errors found.\n")
    return 0


def _comment(context: CommandContext) -> str:
    return one_line(values.label(context.values.get("-C", "")))


def _set_hosts(context: CommandContext, names: list[str], *, closed: bool) -> Steps:
    config = context.cluster.config
    chosen = named_hosts(config, names or [context.call.host])
    hosts = [host for host in config.hosts if host in chosen]
    for host in hosts:
        context.cluster.set_host(context.call.user, host, closed=closed, comment=_comment(context))
    yield Out("".join(f"{'Close' if closed else 'Open'} <{host}> ...... done\n" for host in hosts))
    return 0


def _set_queues(context: CommandContext, names: list[str], *, reply: str, **change: bool) -> Steps:
    config = context.cluster.config
    queues = list(config.queues) if names == ["all"] else [config.known_queue(name).name for name in names]
    queues = queues or [config.default_queue]
    for queue in queues:
        context.cluster.set_queue(context.call.user, queue, comment=_comment(context), **change)
    yield Out("".join(f"Queue <{queue}> is {reply}\n" for queue in queues))
    return 0


def _dispatcher(subcommands: dict[str, Subcommand]) -> Callable[[CommandContext], Steps]:
    def dispatch(context: CommandContext) -> Steps:
        if not context.operands:
            raise XceError(f"Expected one of: {', '.join(subcommands)}")
        name, *names = context.operands
        if name not in subcommands:
            if name in lsf_subcommands(context.call.command):
                raise XceError(f"{name}: LSF has this subcommand, but XCE does not support it. See -h")
            advice = suggestion(name, subcommands) or f"; expected one of: {', '.join(subcommands)}"
            raise XceError(f"{clip(name)}: Invalid command{advice}")
        return subcommands[name](context, names)

    return dispatch


def _bparams(context: CommandContext) -> Steps:
    config = context.cluster.config
    if context.has("-a", "-l"):
        yield Out(f"lsb.params configuration at {text.long_time(context.cluster.now)}\n{_settings(lsb_params(config))}")
    else:
        yield Out(f"Default Queues:  {config.default_queue}\n")
    return 0


_BADMIN: dict[str, Subcommand] = {
    "showconf": partial(_showconf, "MBD"),
    "showstatus": showstatus,
    "perfmon": perfmon,
    "rc": resource_connector,
    "hist": hist,
    "hhist": hhist,
    "qhist": qhist,
    "mbdhist": mbdhist,
    "ckconfig": _ckconfig,
    "reconfig": _reconfig,
    "mbdrestart": _reconfig,
    "hopen": partial(_set_hosts, closed=False),
    "hclose": partial(_set_hosts, closed=True),
    "qopen": partial(_set_queues, reply="opened", open=True),
    "qclose": partial(_set_queues, reply="closed", open=False),
    "qact": partial(_set_queues, reply="activated", active=True),
    "qinact": partial(_set_queues, reply="inactivated", active=False),
}
_VERBOSE = Option("-v", "", "accepted: an error is always shown in full")
_FORCE = Option("-f", "", "accepted: nothing asks for confirmation")

ADMIN = (
    Command(
        "badmin",
        "showconf | showstatus | {perfmon|rc} view | ckconfig | reconfig | {hopen|hclose} [HOST]... "
        "| {qopen|qclose|qact|qinact} [QUEUE]... | {hist|hhist|qhist} [NAME]... | mbdhist",
        "Show the cluster's settings and figures, check or reload the configuration, and open or close hosts and\n"
        "queues. A closed queue takes no new jobs; an inactive one starts none. hist lists who changed what: hhist\n"
        "only hosts, qhist queues, and mbdhist the configuration and the daemon. Everyone may show, view and\n"
        "list; the rest is for administrators.",
        _dispatcher(_BADMIN),
        (
            _FORCE,
            _VERBOSE,
            Option("-json", "", "with view, print JSON"),
            Option("-C", "COMMENT", "the reason; hist, bhosts -l, bqueues -l and xce why show it"),
            Option("-t", "FROM,TO", "with hist, events then; each time is YYYY/MM/DD[/HH:MM], .-DAYS or left out"),
        ),
    ),
    Command(
        "lsadmin",
        "showconf | ckconfig | reconfig",
        "Show the settings of lsf.conf, or check or reload the configuration.",
        _dispatcher({"showconf": partial(_showconf, "LIM"), "ckconfig": _ckconfig, "reconfig": _reconfig}),
        (_FORCE, _VERBOSE),
    ),
    Command(
        "bparams",
        "",
        "Show the settings of lsb.params.",
        _bparams,
        (Option("-a", "", "all of them"), Option("-l", "", "as -a")),
    ),
)
