"""badmin, lsadmin and bparams."""

from collections.abc import Callable
from functools import partial

from xce.lsf import monitoring, text, values
from xce.lsf.command import Command, CommandContext
from xce.lsf.conffiles import lsb_params, lsf_conf
from xce.lsf.effects import Out, Reconfigure, Steps
from xce.lsf.selectors import named_hosts
from xce.lsf.unsupported import lsf_subcommands
from xce.lsf.words import Option, clip
from xce.model.errors import NotPermitted, XceError
from xce.text import one_line, suggestion

Subcommand = Callable[[CommandContext, list[str]], Steps]


def _settings(settings: dict[str, str]) -> str:
    return "".join(f"\t{key} = {value}\n" for key, value in settings.items())


def _showconf(daemon: str, asked: CommandContext, _: list[str]) -> Steps:
    settings = _settings(lsf_conf(asked.cluster.config, asked.call.conf_dir))
    yield Out(f"{daemon} configuration at {text.long_time(asked.cluster.now)}\n{settings}")
    return 0


def _reconfig(asked: CommandContext, _: list[str]) -> Steps:
    if asked.call.user not in asked.cluster.config.admins:
        raise NotPermitted()
    if problem := (yield Reconfigure()):
        raise XceError(f"{problem}\nThe configuration is unchanged.")
    yield Out("No errors found.\nReconfiguration is done.\n")
    return 0


def _ckconfig(asked: CommandContext, _: list[str]) -> Steps:
    if asked.call.user not in asked.cluster.config.admins:
        raise NotPermitted()
    if problem := (yield Reconfigure(check_only=True)):
        raise XceError(problem)
    yield Out("Checking configuration files ...\n\nNo errors found.\n")
    return 0


def _comment(asked: CommandContext) -> str:
    return one_line(values.label(asked.values.get("-C", "")))


def _set_hosts(asked: CommandContext, names: list[str], *, closed: bool) -> Steps:
    config = asked.cluster.config
    chosen = named_hosts(config, names or [asked.call.host])
    hosts = [host for host in config.hosts if host in chosen]
    for host in hosts:
        asked.cluster.set_host(asked.call.user, host, closed=closed, comment=_comment(asked))
    yield Out("".join(f"{'Close' if closed else 'Open'} <{host}> ...... done\n" for host in hosts))
    return 0


def _set_queues(asked: CommandContext, names: list[str], *, reply: str, **change: bool) -> Steps:
    config = asked.cluster.config
    queues = list(config.queues) if names == ["all"] else [config.known_queue(name).name for name in names]
    queues = queues or [config.default_queue]
    for queue in queues:
        asked.cluster.set_queue(asked.call.user, queue, comment=_comment(asked), **change)
    yield Out("".join(f"Queue <{queue}> is {reply}\n" for queue in queues))
    return 0


def _dispatcher(subcommands: dict[str, Subcommand]) -> Callable[[CommandContext], Steps]:
    def dispatch(asked: CommandContext) -> Steps:
        if not asked.operands:
            raise XceError(f"Expected one of: {', '.join(subcommands)}")
        name, *names = asked.operands
        if name not in subcommands:
            if name in lsf_subcommands(asked.call.command):
                raise XceError(f"{name}: LSF has this subcommand, but XCE does not support it. See -h")
            advice = suggestion(name, subcommands) or f"; expected one of: {', '.join(subcommands)}"
            raise XceError(f"{clip(name)}: Invalid command{advice}")
        return subcommands[name](asked, names)

    return dispatch


def _bparams(asked: CommandContext) -> Steps:
    config = asked.cluster.config
    if asked.has("-a", "-l"):
        yield Out(f"lsb.params configuration at {text.long_time(asked.cluster.now)}\n{_settings(lsb_params(config))}")
    else:
        yield Out(f"Default Queues:  {config.default_queue}\n")
    return 0


_BADMIN: dict[str, Subcommand] = {
    "showconf": partial(_showconf, "MBD"),
    "showstatus": monitoring.showstatus,
    "perfmon": monitoring.perfmon,
    "rc": monitoring.resource_connector,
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
_UNASKED = Option("-f", "", "accepted: nothing asks for confirmation")

ADMIN = (
    Command(
        "badmin",
        "showconf | showstatus | {perfmon|rc} view | ckconfig | reconfig | {hopen|hclose} [HOST]... "
        "| {qopen|qclose|qact|qinact} [QUEUE]...",
        "Show the cluster's settings and figures, check or reload the configuration, and open or close hosts and\n"
        "queues. A closed queue takes no new jobs; an inactive one starts none. Everyone may show and view; the rest\n"
        "is for administrators.",
        _dispatcher(_BADMIN),
        (
            _UNASKED,
            _VERBOSE,
            Option("-json", "", "with view, print JSON"),
            Option("-C", "COMMENT", "say why; bhosts -l, bqueues -l and xce why show it"),
        ),
    ),
    Command(
        "lsadmin",
        "showconf | ckconfig | reconfig",
        "Show the settings of lsf.conf, or check or reload the configuration.",
        _dispatcher({"showconf": partial(_showconf, "LIM"), "ckconfig": _ckconfig, "reconfig": _reconfig}),
        (_UNASKED, _VERBOSE),
    ),
    Command(
        "bparams",
        "",
        "Show the settings of lsb.params.",
        _bparams,
        (Option("-a", "", "all of them"), Option("-l", "", "as -a")),
    ),
)
