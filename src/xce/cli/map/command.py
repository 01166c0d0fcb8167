"""`xce map`: run a command on each of many items."""

import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from json import dumps
from math import ceil
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from xce.api import sweeps
from xce.api.connection import Connection
from xce.cli.map.arguments import check_command, split_items
from xce.cli.map.progress import NOT_FOUND, follow_sweep
from xce.client import connect, wire
from xce.client.requests import request
from xce.client.wire import ClientError
from xce.model.errors import XceError
from xce.model.items import Items, parse_ranges, read_items
from xce.protocol.sweeps import SweepSubmission
from xce.worker.shepherd.placeholders import Template

NOT_EXECUTABLE = 126

_HALT = re.compile(r"(now|soon)(?:,fail=([1-9][0-9]{0,11}))?")
_Words = Annotated[list[str] | None, Parameter(consume_multiple=False, json_list=False)]


def map_(
    *command: str,
    items: str | None = None,
    arg_file: Annotated[Path | None, Parameter(alias="-a", allow_leading_hyphen=True)] = None,
    null: Annotated[bool, Parameter(alias="-0")] = False,
    placeholder: Annotated[str | None, Parameter(alias="-I")] = None,
    keep_order: Annotated[bool, Parameter(alias="-k")] = False,
    tag: bool = False,
    jobs: Annotated[int | None, Parameter(alias=("-j", "-P"))] = None,
    retries: int = 0,
    halt: str | None = None,
    timeout: str | None = None,
    mem_limit: Annotated[str | None, Parameter(alias="-M")] = None,
    hosts: Annotated[_Words, Parameter(alias="-m")] = None,
    program: _Words = None,
    requirement: Annotated[_Words, Parameter(alias="-R")] = None,
    queue: Annotated[str | None, Parameter(alias="-q")] = None,
    project: str | None = None,
    app: str | None = None,
    name: Annotated[str | None, Parameter(alias="-J")] = None,
    dependency: Annotated[str | None, Parameter(alias="-w")] = None,
    dry_run: bool = False,
    detach: bool = False,
    attach: int | None = None,
    rerun: int | None = None,
    json: bool = False,
) -> int:
    """Run a command on each of many items, as one job: `xce map -a files.txt -- gzip -9 {}`.

    Parameters
    ----------
    command
        The words to run. {} is the item, {.} the item less its extension, {/} its last part, {//} its folder, {/.} its
        last part less the extension, and {#} its number. With none of these, the item is added at the end. The items
        may follow, after the word ":::".
    items
        Numbers, such as 1-1000, 0-99:3 or 001-100,250.
    arg_file
        A file with an item on each line. Default: standard input.
    null
        NULs separate the items, as after find -print0.
    placeholder
        Write this for the item, in place of {}. The item is then never added at the end.
    keep_order
        Print the output in the order of the items.
    tag
        Begin each line of output with its item and a tab.
    jobs
        Run at most this many items at once.
    retries
        Try a failed item this many more times, on another host if there is one.
    halt
        Give up once an item has failed: 'soon' lets the running ones end, and 'now' kills them. 'soon,fail=3' waits
        for three failures.
    timeout
        Fail an item that runs for longer, such as 90s or 2h.
    mem_limit
        Fail an item that uses more memory, such as 2G.
    hosts
        The hosts or host groups that may take part. Default: all.
    program
        Run this program that hosts advertise; the words after -- are its arguments. Repeat it for alternatives.
    requirement
        What each item needs, as with bsub -R.
    queue
        The sweep's queue.
    project
        The project that the sweep is charged to.
    app
        The sweep's application profile.
    name
        The job's name.
    dependency
        Wait for other jobs, as with bsub -w.
    dry_run
        Print each item's command, and run nothing.
    detach
        Print the job's id, and do not wait.
    attach
        Follow the sweep with this id, from its start.
    rerun
        Run the items of this finished sweep that failed or never ran.
    json
        Print one JSON object on the outcome, and not the items' output.
    """
    sweep_options = (
        command,
        items,
        arg_file,
        null,
        placeholder,
        jobs,
        retries,
        halt,
        timeout,
        mem_limit,
        hosts,
        program,
    )
    if (attach, rerun) != (None, None) and any(
        (*sweep_options, requirement, queue, project, app, name, dependency, dry_run)
    ):
        raise XceError("--attach and --rerun take no command, items or sweep options")
    connection = Connection(sweeps.TIMEOUT, outlasts_outages=True)
    if attach is not None:
        if detach or rerun is not None:
            raise XceError("--attach cannot be used with --detach or --rerun")
        return follow_sweep(connection, attach, in_order=keep_order, tags=tag, json=json, is_ours=False)
    if rerun is not None:
        job = sweeps.rerun(connection, rerun)
    else:
        command, given = split_items(command)
        check_command(command, placeholder, has_programs=bool(program))
        halts_now, halt_after = _parse_halt(halt)
        os.umask(umask := os.umask(0))
        sweep = SweepSubmission(
            tuple(map(os.fsencode, command)),
            os.getcwdb(),
            b"\0".join(map(b"=".join, os.environb.items())),
            umask,
            programs=tuple(program or ()),
            hosts=tuple(host for listed in hosts or () for host in listed.replace(",", " ").split()),
            requirements=tuple(requirement or ()),
            queue=queue or "",
            project=project or "",
            application=app or "",
            name=name or "",
            dependency=dependency,
            retries=retries,
            mem_limit=None if mem_limit is None else _parse_size(mem_limit),
            timeout=None if timeout is None else ceil(seconds_in(timeout)),
            at_once=jobs or None,
            placeholder=os.fsencode(placeholder or ""),
            halt_after=halt_after,
            halts_now=halts_now,
        )
        if dry_run:
            return _print_commands(sweep, _items(items, arg_file, given, null), json)
        if code := _check_command_exists(sweep):
            return code
        job = sweeps.submit(connection, sweep, _items(items, arg_file, given, null))
    if detach:
        print(dumps({"job": job}) if json else job)
        return 0
    return follow_sweep(connection, job, in_order=keep_order, tags=tag, json=json, is_ours=True)


def seconds_in(text: str) -> float:
    from xce.config.times import parse_duration  # it brings the requirement language with it

    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise XceError(str(error)) from None
    if not seconds:
        raise XceError("A duration must be more than 0")
    return seconds


def _parse_size(text: str) -> int:
    from xce.resreq.units import parse_size

    try:
        return parse_size(text)
    except ValueError as error:
        raise XceError(str(error)) from None


def _parse_halt(text: str | None) -> tuple[bool, int]:
    """Whether running items are killed, and after how many failures."""
    if text is None:
        return False, 0
    if not (found := _HALT.fullmatch(text)):
        raise XceError(f"--halt takes now or soon, with or without a count, as in soon,fail=3; not {text[:40]!r}")
    return found[1] == "now", int(found[2] or 1)


def _check_command_exists(sweep: SweepSubmission) -> int:
    """Return an exit code if no host can have the command, or else 0. A dependency may still build it."""
    program = None if sweep.programs or sweep.dependency else Template(sweep.words, sweep.placeholder).program
    if not program or "PATH" not in os.environ or shutil.which(name := os.fsdecode(program)):
        return 0
    with suppress(ClientError):  # a daemon of an earlier release has no such request
        if request("finds_commands", connect(create=False)):
            return 0
    shown, code, problem = shlex.quote(name), NOT_FOUND, "command not found"
    if shutil.which(name, os.F_OK):
        code, problem = NOT_EXECUTABLE, "it is not executable; see chmod +x"
    elif os.path.isfile(name):
        problem += f". Did you mean ./{shown}?"
    elif "=" in name:
        problem += f". No shell reads the command, so set a variable with: env {shown} COMMAND"
    elif f"BASH_FUNC_{name}%%" in os.environ:
        problem += f". Run a function with: bash -c '{name} {{}}'"
    if wire.site_socket() is None:
        print(f"xce: {shown}: {problem}", file=sys.stderr)
        return code
    if sys.stderr.isatty():
        print(f"{shown} cannot be run on this machine. The sweep will wait for a host that has it.", file=sys.stderr)
    return 0


def _print_commands(sweep: SweepSubmission, items: Items, json: bool) -> int:
    """Print each item's command, quoted for a shell."""
    if json:
        raise XceError("--dry-run prints commands, and does not go with --json")
    template = Template((*map(os.fsencode, sweep.programs[:1]), *sweep.words), sweep.placeholder)
    variables: dict[bytes, bytes] = {}
    for number, item in enumerate(items, 1):
        words = [shlex.quote(os.fsdecode(word)) for word in template.fill(item, number, variables)]
        settings = [
            f"{name.decode()}={shlex.quote(os.fsdecode(variables[name]))}" for name in template.script_variables
        ]
        sys.stdout.buffer.write(os.fsencode(" ".join([*settings, *words])) + b"\n")
    return 0


def _items(ranges: str | None, path: Path | None, given: tuple[str, ...] | None, null: bool) -> Items:
    if (ranges is not None) + (given is not None) + bool(path or (null and given is None)) > 1:
        raise XceError("Give the items in one way: by --items, after :::, or as a list")
    if ranges is not None:
        return parse_ranges(ranges)
    if given is not None:
        return Items.of(map(os.fsencode, given))
    is_input = path is None or str(path) == "-"
    if is_input and (sys.stdin is None or (path is None and sys.stdin.isatty())):
        raise XceError("No items are given. Use --items 1-100, -a FILE or ::: a b c, or pipe them in")
    if path is None or is_input:
        return read_items(sys.stdin.buffer, "Standard input", null=null)
    try:
        with path.open("rb") as file:
            return read_items(file, str(path), null=null)
    except OSError as error:
        raise XceError(f"Cannot read {path}: {error.strerror}") from None
