"""`why`, `trace` and `shares` in the simulator's shell, with the words that `xce` takes."""

from argparse import ArgumentParser
from typing import NoReturn

from xce.explain import questions
from xce.explain.forking import in_copy
from xce.model.errors import XceError
from xce.sim.shell import ShellCommand
from xce.sim.virtual import VirtualCluster


class _Words(ArgumentParser):
    def __init__(self, usage: str) -> None:
        super().__init__(usage=usage, add_help=False, allow_abbrev=False)
        self.add_argument("--json", action="store_true")

    def error(self, message: str) -> NoReturn:
        raise XceError(f"Usage: {self.usage} ({message[:200]})")


def _why(cluster: VirtualCluster, user: str, words: list[str]) -> str:
    """Why JOB waits and what would start it, or what became of it; --hosts ranks the hosts."""
    parser = _Words("why JOB [--hosts] [--json]")
    parser.add_argument("job", metavar="JOB")
    parser.add_argument("--hosts", action="store_true")
    return in_copy(questions.why(cluster.controller, user, **vars(parser.parse_args(words))))


def _trace(cluster: VirtualCluster, user: str, words: list[str]) -> str:
    """Record decisions ('trace on [JOB...]', 'trace off') and show them ('trace [JOB...]')."""
    parser = _Words("trace [on|off] [JOB...] [--level summary|full] [--lines N] [--json]")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--level", choices=("summary", "full"))
    parser.add_argument("--lines", type=int)
    return in_copy(questions.trace(cluster.controller, user, **vars(parser.parse_intermixed_args(words))))


def _shares(cluster: VirtualCluster, _: str, words: list[str]) -> str:
    """Who is ahead under fair share, and why."""
    return in_copy(questions.shares(cluster.controller, json=_Words("shares [--json]").parse_args(words).json))


COMMANDS: dict[str, ShellCommand] = {"why": _why, "trace": _trace, "shares": _shares}
