"""`why`, `rerun`, `trace` and `shares` as commands of the simulator's shell, with the same arguments as `xce` takes."""

from argparse import ArgumentParser
from typing import NoReturn

import msgspec

from xce.explain.context import find_job
from xce.explain.failures.causes import run_to_end
from xce.explain.failures.options import parse_mem, parse_time
from xce.explain.failures.printing import rerun_text
from xce.explain.failures.rerun import parts_to_requeue, plan_rerun, requeue, result
from xce.explain.forking import in_copy
from xce.explain.questions import shares, trace, why
from xce.model.errors import XceError
from xce.sim.shell.shell import ShellCommand
from xce.sim.virtual import VirtualCluster


class _Parser(ArgumentParser):
    def __init__(self, usage: str) -> None:
        super().__init__(usage=usage, add_help=False, allow_abbrev=False)
        self.add_argument("--json", action="store_true")

    def error(self, message: str) -> NoReturn:
        raise XceError(f"Usage: {self.usage} ({message[:200]})")


def _why(cluster: VirtualCluster, user: str, argv: list[str]) -> str:
    """Why JOB waits and what would start it, or what became of it; --hosts ranks the hosts."""
    parser = _Parser("why JOB [--hosts] [--json]")
    parser.add_argument("job", metavar="JOB")
    parser.add_argument("--hosts", action="store_true")
    return in_copy(why(cluster.controller, user, **vars(parser.parse_args(argv))))


def _rerun(cluster: VirtualCluster, user: str, argv: list[str]) -> str:
    """Run what failed of each JOB again, with more memory or time if it ran out."""
    parser = _Parser("rerun JOB... [--mem SIZE] [--time LENGTH] [--json]")
    parser.add_argument("jobs", metavar="JOB", nargs="+")
    parser.add_argument("--mem")
    parser.add_argument("--time")
    arguments, controller, texts = parser.parse_args(argv), cluster.controller, []
    mem, time = parse_mem(arguments.mem), parse_time(arguments.time)
    for job in arguments.jobs:
        plan = run_to_end(plan_rerun(controller, user, find_job(controller, user, job), mem, time))
        if plan.first.sample.job.progress:
            raise XceError("A sweep cannot be rerun in this shell")
        for part in parts_to_requeue(controller, plan):
            requeue(controller, user, plan, part)
        reply = result(controller, plan)
        texts.append(msgspec.json.encode(reply).decode() + "\n" if arguments.json else rerun_text(reply))
    return "".join(texts)


def _trace(cluster: VirtualCluster, user: str, argv: list[str]) -> str:
    """Record decisions ('trace on [JOB...]', 'trace off') and show them ('trace [JOB...]')."""
    parser = _Parser("trace [on|off] [JOB...] [--level summary|full] [--lines N] [--json]")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--level", choices=("summary", "full"))
    parser.add_argument("--lines", type=int)
    return in_copy(trace(cluster.controller, user, **vars(parser.parse_intermixed_args(argv))))


def _shares(cluster: VirtualCluster, _: str, argv: list[str]) -> str:
    """Who is ahead under fair share, and why."""
    return in_copy(shares(cluster.controller, json=_Parser("shares [--json]").parse_args(argv).json))


COMMANDS: dict[str, ShellCommand] = {"why": _why, "rerun": _rerun, "trace": _trace, "shares": _shares}
