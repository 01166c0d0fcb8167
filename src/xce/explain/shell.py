"""`why`, `trace` and `shares` as commands of the simulator's shell, with the same arguments as `xce` takes."""

from argparse import ArgumentParser
from typing import NoReturn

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


COMMANDS: dict[str, ShellCommand] = {"why": _why, "trace": _trace, "shares": _shares}
