"""The simulator shell's `host`, `map` and `owner` commands."""

import os
import tomllib
from argparse import ArgumentParser
from math import inf, isfinite
from typing import NoReturn

from msgspec.structs import replace

from xce.config.hosts import expand_names, read_hosts
from xce.config.schema import Config, Host
from xce.config.values import Invalid
from xce.model.errors import XceError
from xce.model.items import parse_ranges
from xce.protocol.sweeps import SweepSubmission
from xce.resreq.errors import did_you_mean, quote
from xce.sim.virtual import VirtualCluster

LOAD_INDICES = ("r15s", "r1m", "r15m", "ut", "pg", "io", "ls", "it")
ACTIONS = ("close", "open", "fail")
USAGE = "host NAME KEY=VALUE... | host NAME close|open|fail"


def host_command(cluster: VirtualCluster, user: str, argv: list[str]) -> str:
    if len(argv) < 2:
        raise XceError(f"Usage: {USAGE}")
    pattern, *rest = argv
    try:
        names = expand_names(pattern)
        if len(rest) == 1 and rest[0] in ACTIONS:
            _act(cluster, user, names, rest[0])
        else:
            _change(cluster, names, dict(map(_setting, rest)))
    except Invalid as invalid:
        raise XceError(f"{'.'.join(invalid.path) or pattern}: {invalid}") from None
    return ""


def _act(cluster: VirtualCluster, user: str, names: list[str], action: str) -> None:
    _must_exist(cluster.controller.config, names)
    for name in names:
        cluster.controller.set_host(user, name, closed=action != "open")
        if action == "fail":
            cluster.lose_jobs_on(name)


def _change(cluster: VirtualCluster, names: list[str], settings: dict[str, object]) -> None:
    controller = cluster.controller
    config = controller.config
    load = {key: _load(key, settings.pop(key)) for key in LOAD_INDICES if key in settings}
    if "slots" not in settings:
        _must_exist(config, names, " To add a host, give its slots=.")
    if settings:
        own = {key: settings.pop(key) for key in config.resources if key in settings}
        table = {**settings, "resources": own}
        changed: dict[str, Host] = {}
        for name in names:
            changed |= read_hosts({name: table}, config.resources, config.hosts.get(name), None)
        if len(changed) == 1:
            controller.add_host(next(iter(changed.values())))
        else:
            controller.reconfigure(replace(config, hosts=config.hosts | changed))
        dynamic = [key for key in own if config.resources[key].elim and config.resources[key].type == "number"]
        for name, host in changed.items():  # in a copy of a live cluster, the last report would stand
            controller.report_elim(name, {key: float(host.resources[key]) for key in dynamic}, {})
    if load:
        for name in names:
            controller.report_load(name, load)


def _must_exist(config: Config, names: list[str], advice: str = "") -> None:
    for name in names:
        if name not in config.hosts:
            raise XceError(f"There is no host {quote(name)}.{did_you_mean(name, config.hosts)}{advice}")


def _setting(word: str) -> tuple[str, object]:
    """Parse KEY=VALUE. The value is TOML, as in the configuration file, but text needs no quotes."""
    key, equals, text = word.partition("=")
    if not equals:
        raise XceError(f"{quote(word)} is not KEY=VALUE. Usage: {USAGE}")
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return key, text


def _load(index: str, value: object) -> float:
    if not isinstance(value, int | float) or not isfinite(value) or value < 0:
        raise XceError(f"{index} must be a number, 0 or more")
    return float(value)


_USAGE = "map --items 1-N [-j N] [-q QUEUE] [-m HOST] [-R NEEDS] -- COMMAND"


class _ArgumentParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise XceError(f"Usage: {_USAGE} ({message[:200]})")


def map_command(cluster: VirtualCluster, user: str, argv: list[str]) -> str:
    parser = _ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--items", required=True)
    parser.add_argument("-j", "-P", "--jobs", type=int)
    parser.add_argument("-q", "--queue", default="")
    parser.add_argument("-m", "--hosts", action="append", default=[])
    parser.add_argument("-R", "--requirement", action="append", default=[])
    parser.add_argument("command", nargs="+", metavar="COMMAND")
    arguments = parser.parse_args(argv)
    sweep = SweepSubmission(
        tuple(map(os.fsencode, arguments.command)),
        os.getcwdb(),
        b"",
        hosts=tuple(host for listed in arguments.hosts for host in listed.replace(",", " ").split()),
        requirements=tuple(arguments.requirement),
        queue=arguments.queue,
        at_once=arguments.jobs or None,
        pieces=parse_ranges(arguments.items).pieces(),
    )
    controller = cluster.controller
    job = controller.submit(sweep.spec(user, next(iter(controller.config.hosts), "localhost")), {})
    return f"Job <{job.id}> is submitted to queue <{job.spec.request.queue}>."


def owner_command(cluster: VirtualCluster, user: str, argv: list[str]) -> str:
    if len(argv) < 2 or argv[0] not in ("busy", "auto"):
        raise XceError("Usage: owner busy|auto HOST")
    cluster.controller.claim_hosts(user, argv[1:], inf if argv[0] == "busy" else 0)
    return ""
