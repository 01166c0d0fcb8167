"""The shell's `map` and `owner` commands."""

import os
from argparse import ArgumentParser
from math import inf
from typing import NoReturn

from xce.model.errors import XceError
from xce.model.items import parse_ranges
from xce.model.sweep_talk import SweepSubmission
from xce.sim.virtual import VirtualCluster

_USAGE = "map --items 1-N [-j N] [-q QUEUE] [-m HOST] [-R NEEDS] -- COMMAND"


class _Words(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise XceError(f"Usage: {_USAGE} ({message[:200]})")


def map_command(cluster: VirtualCluster, user: str, words: list[str]) -> str:
    parser = _Words(add_help=False, allow_abbrev=False)
    parser.add_argument("--items", required=True)
    parser.add_argument("-j", "-P", "--jobs", type=int)
    parser.add_argument("-q", "--queue", default="")
    parser.add_argument("-m", "--hosts", action="append", default=[])
    parser.add_argument("-R", "--requirement", action="append", default=[])
    parser.add_argument("command", nargs="+", metavar="COMMAND")
    given = parser.parse_args(words)
    sweep = SweepSubmission(
        tuple(map(os.fsencode, given.command)),
        os.getcwdb(),
        b"",
        hosts=tuple(host for listed in given.hosts for host in listed.replace(",", " ").split()),
        requirements=tuple(given.requirement),
        queue=given.queue,
        at_once=given.jobs or None,
        pieces=parse_ranges(given.items).pieces(),
    )
    controller = cluster.controller
    job = controller.submit(sweep.spec(user, next(iter(controller.config.hosts), "localhost")), {})
    return f"Job <{job.id}> is submitted to queue <{job.spec.request.queue}>."


def owner_command(cluster: VirtualCluster, user: str, words: list[str]) -> str:
    if len(words) < 2 or words[0] not in ("busy", "auto"):
        raise XceError("Usage: owner busy|auto HOST")
    cluster.controller.desk.claim(user, words[1:], inf if words[0] == "busy" else 0)
    return ""
