"""The simulator's shell: every b* and ls* command, and commands that control virtual time, jobs and hosts."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from xce.commands import registry
from xce.commands.effects import (
    Call,
    Effect,
    Err,
    EstimateStarts,
    NotExecutable,
    Out,
    Peek,
    Read,
    ReadFiles,
    Reconfigure,
    StartTimes,
    Steps,
    Wait,
)
from xce.commands.parsing import clip
from xce.config import parse_duration
from xce.config.schema import Config
from xce.core import Controller
from xce.model.audit import CONFIGURATION
from xce.model.errors import XceError
from xce.model.selection import JobRef
from xce.sim.shell.commands import host_command, map_command, owner_command
from xce.sim.virtual import VirtualCluster
from xce.util.text import listed, suggestion

ShellCommand = Callable[[VirtualCluster, str, list[str]], str]  # takes the user and the arguments
ReadConfig = Callable[[str | None], Config]  # is given a path, or None for the file that is in use

FAILED = 1
HELP = {
    "session": "start every job that can start now",
    "advance TIME": "let time pass (90s, 10m, 2h, 1d), with a session at each event",
    "finish JOB [CODE]": "end a running job with an exit code, 0 by default",
    "host NAME KEY=VALUE...": "add or change a host (slots=8 mem=64G), or report its load (ut=0.9)",
    "host NAME close|open|fail": "close or open a host; a failed host also loses its jobs",
    "map --items 1-N -- COMMAND": "submit a sweep; with 'sleep N', each item takes N seconds",
    "owner busy|auto HOST": "claim a host for its owner, or leave it to its policy",
    "config FILE": "switch to another configuration",
    "user NAME [COMMAND]": "act as this user, from now on or for one command",
    "echo TEXT": "print the text",
    "exit": "leave the shell",
}

_WORD = re.compile(r"""\s*+(?:(#.*)|(<|(?:[^\s'"\\]++|\\.|'[^']*+'|"(?:[^"\\]++|\\.)*+")++)|(.))""", re.DOTALL)
_NAME = re.compile(r"[\w.@$-]{1,64}")


class Reply(NamedTuple):
    """A command's stdout, stderr and exit code."""

    out: str = ""
    err: str = ""
    code: int = 0


class Shell:
    """Runs command lines on a virtual cluster.

    `user` is an administrator. A command that waits, such as `bwait`, continues in the background.
    """

    def __init__(
        self,
        cluster: VirtualCluster,
        extra_commands: Mapping[str, ShellCommand] | None = None,
        *,
        user: str = "me",
        read_config: ReadConfig | None = None,
        estimate_starts: Callable[[Controller, EstimateStarts], StartTimes] | None = None,
    ) -> None:
        self.cluster = cluster
        self.user = user
        self.is_over = False
        self._admin = user
        self._read_config = read_config
        self._estimate_starts = estimate_starts
        self._extra = extra_commands or {}
        self._xce_commands = [*self._extra, "map", "owner"]
        self._waiting: list[Steps] = []
        self._builtins: dict[str, ShellCommand] = {
            "session": _session,
            "advance": _advance,
            "finish": _finish,
            "host": lambda cluster, _, argv: host_command(cluster, self._admin, argv),
            "map": map_command,
            "owner": lambda cluster, _, argv: owner_command(cluster, self._admin, argv),
            "config": self._config,
            "user": self._user,
            "echo": lambda _, __, argv: " ".join(argv) + "\n",
            "help": self._help,
            "exit": self._exit,
            "quit": self._exit,
            **self._extra,
        }
        if user not in cluster.controller.config.admins:
            self._use(cluster.controller.config)

    def names(self) -> list[str]:
        return sorted([*self._builtins, *registry.COMMANDS])

    def execute(self, line: str) -> Reply:
        earlier, self._waiting = self._waiting, []
        try:
            reply = self._run(self.user, *_split(line))
        except XceError as error:
            reply = Reply(err=f"{error}\n", code=FAILED)
        self.cluster.flush()
        replies = [reply, *map(self._drive, earlier)]
        return Reply("".join(each.out for each in replies), "".join(each.err for each in replies), reply.code)

    def _run(self, user: str, argv: list[str], stdin: str | None) -> Reply:
        if not argv:
            return Reply()
        name, *rest = argv
        if name == "user" and len(rest) > 1:
            return self._run(_user_name(rest[0]), rest[1:], stdin)
        if (
            name == "xce" and rest and rest[0] in self._xce_commands
        ):  # suggested commands begin with xce, as on a live cluster
            return self._run(user, rest, stdin)
        if name == "xce":
            raise XceError(f"The only xce commands in this shell are {listed(self._xce_commands)}")
        if name in self._builtins:
            out = self._builtins[name](self.cluster, user, rest)
            return Reply(out if out.endswith("\n") or not out else out + "\n")
        if name not in registry.COMMANDS:
            return Reply(
                err=f"{clip(name)}: No such command{suggestion(name, self.names())}\n", code=registry.NOT_FOUND
            )
        controller = self.cluster.controller
        call = Call(name, rest, user, next(iter(controller.config.hosts), "localhost"), os.getcwd())
        waiting = len(self._waiting)
        reply = self._drive(registry.run(call, controller), stdin)
        if len(self._waiting) > waiting:
            return reply._replace(err=f"{reply.err}({name} waits in the background; 'advance' lets time pass)\n")
        return reply

    def _drive(self, steps: Steps, stdin: str | None = None) -> Reply:
        """Run a command until it ends or has to wait."""
        out: list[str] = []
        err: list[str] = []
        answer, code = None, 0
        try:
            while not isinstance(effect := steps.send(answer), Wait):
                self.cluster.flush()
                if isinstance(effect, Out | Err):
                    (out if isinstance(effect, Out) else err).append(effect.text)
                answer = self._answer(effect, stdin)
            self._waiting.append(steps)
        except StopIteration as end:
            code = end.value
        return Reply("".join(out), "".join(err), code)

    def _answer(self, effect: Effect, stdin: str | None) -> bytes | str | list[bytes | str] | StartTimes | None:
        match effect:
            case Read(None, limit):
                if stdin is None:
                    return "write 'bsub < FILE'"
                return f"{clip(stdin)}: {data}" if isinstance(data := _read(stdin, limit), str) else data
            case Read(str(path), limit):
                return _read(path, limit)
            case ReadFiles(paths, limit):
                return [_read(each, limit) for each in paths]
            case EstimateStarts() if self._estimate_starts:
                return self._estimate_starts(self.cluster.controller, effect)
            case Peek():
                return "A virtual job writes no output"
            case Reconfigure(check_only, by, comment):
                try:
                    self._load(None, by, comment, check_only=check_only)
                except XceError as error:
                    return str(error)
        return None

    def _load(self, path: str | None, by: str, comment: str = "", *, check_only: bool = False) -> None:
        if self._read_config is None:
            raise XceError("This shell reads no configuration file")
        if check_only:
            self.cluster.controller.check_config(self._read_config(path))
        else:
            self._use(self._read_config(path))
            self.cluster.controller.audit(by, CONFIGURATION, path or "xce.toml", "reloaded", comment)

    def _use(self, config: Config) -> None:
        self.cluster.controller.reconfigure(replace(config, admins=tuple(dict.fromkeys((*config.admins, self._admin)))))

    def _config(self, _: VirtualCluster, user: str, argv: list[str]) -> str:
        if len(argv) != 1:
            raise XceError("Usage: config FILE")
        self._load(argv[0], user)
        return ""

    def _user(self, _: VirtualCluster, user: str, argv: list[str]) -> str:
        if not argv:
            return user
        self.user = _user_name(argv[0])
        return ""

    def _help(self, *_: object) -> str:
        extra = {name: (command.__doc__ or "").partition("\n")[0].rstrip(".") for name, command in self._extra.items()}
        rows = "".join(f"  {form:<28}{text[:1].lower()}{text[1:]}\n" for form, text in (HELP | extra).items())
        return (
            f"{rows}\nThese work as on a live cluster, and -h describes each:\n  {' '.join(registry.COMMANDS)}\n\n"
            "A job runs until 'finish', a kill or its limit, or for N seconds if its command is 'sleep N'.\n"
        )

    def _exit(self, *_: object) -> str:
        self.is_over = True
        return ""


def _session(cluster: VirtualCluster, _: str, argv: list[str]) -> str:
    if argv:
        raise XceError("Usage: session")
    cluster.session()
    return ""


def _advance(cluster: VirtualCluster, _: str, argv: list[str]) -> str:
    if not argv:
        raise XceError("Usage: advance TIME, such as 90s, 10m, 2h or 1d")
    try:
        seconds = parse_duration(" ".join(argv))
    except ValueError as error:
        raise XceError(str(error)) from None
    cluster.advance(seconds)
    return ""


def _finish(cluster: VirtualCluster, _: str, argv: list[str]) -> str:
    if not 1 <= len(argv) <= 2:
        raise XceError("Usage: finish JOB [CODE]")
    code = argv[1] if len(argv) == 2 else "0"
    if not re.fullmatch("[0-9]{1,3}", code) or int(code) > 255:
        raise XceError(f"{clip(code)}: An exit code is a number from 0 to 255")
    cluster.finish(JobRef.parse(argv[0]), int(code))
    return ""


def _user_name(word: str) -> str:
    if not _NAME.fullmatch(word):
        raise XceError(f"{clip(word)}: Invalid user name")
    return word


def _split(line: str) -> tuple[list[str], str | None]:
    """Split a line into arguments, with sh's quoting, and the file after `<`. Nothing is expanded."""
    written = []
    for _, word, stray in _WORD.findall(line.strip()):
        if stray:
            raise XceError("The line ends with a backslash" if stray == "\\" else f"A quote ({stray}) is not closed")
        if word:
            written.append(word)
    argv = [shlex.split(word)[0] if re.search(r"""['"\\]""", word) else word for word in written]
    if "<" not in written:
        return argv, None
    place = written.index("<")
    if place == len(argv) - 1:
        raise XceError("A file name must follow <")
    return argv[:place] + argv[place + 2 :], argv[place + 1]


def _read(path: str, limit: int) -> bytes | str:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            return "Not a regular file"
        with open(path, "rb") as file:
            data = file.read(limit)
    except OSError as error:
        return error.strerror or str(error)
    except ValueError:
        return "Not a file name"
    return data if os.access(path, os.X_OK) else NotExecutable(data)
