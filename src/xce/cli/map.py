"""`xce map`: run a command on each of many items."""

import os
import sys
from json import dumps
from math import ceil
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from xce.api import sweeps
from xce.api.link import Link
from xce.cli.following import Screen, summary
from xce.model.errors import XceError
from xce.model.items import Items, parse_ranges, read_items
from xce.model.sweep_talk import Submission

INTERRUPTED = 130

_Words = Annotated[list[str] | None, Parameter(consume_multiple=False, json_list=False)]


def map_(
    *command: str,
    items: str | None = None,
    arg_file: Annotated[Path | None, Parameter(alias="-a", allow_leading_hyphen=True)] = None,
    null: Annotated[bool, Parameter(alias="-0")] = False,
    keep_order: Annotated[bool, Parameter(alias="-k")] = False,
    jobs: Annotated[int | None, Parameter(alias=("-j", "-P"))] = None,
    retries: int = 0,
    timeout: str | None = None,
    mem_limit: Annotated[str | None, Parameter(alias="-M")] = None,
    hosts: Annotated[_Words, Parameter(alias="-m")] = None,
    program: _Words = None,
    requirement: Annotated[_Words, Parameter(alias="-R")] = None,
    queue: Annotated[str | None, Parameter(alias="-q")] = None,
    project: str | None = None,
    name: Annotated[str | None, Parameter(alias="-J")] = None,
    dependency: Annotated[str | None, Parameter(alias="-w")] = None,
    detach: bool = False,
    attach: int | None = None,
    rerun: int | None = None,
    json: bool = False,
) -> int:
    """Run a command on each of many items, as one job: `xce map -a files.txt -- gzip -9 {}`.

    Parameters
    ----------
    command
        After --, the words to run. {} is the item, {.} the item less its extension, {/} its last part, {//} its folder,
        {/.} its last part less the extension, and {#} its number. With none of these, the item is added at the end.
    items
        Numbers, such as 1-1000, 0-99:3 or 001-100,250.
    arg_file
        A file with an item on each line. Default: standard input.
    null
        NULs separate the items, as after find -print0.
    keep_order
        Print the output in the order of the items.
    jobs
        Run at most this many items at once.
    retries
        Try a failed item this many more times, on another host if there is one.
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
        The project that pays for it.
    name
        The job's name.
    dependency
        Wait for other jobs, as with bsub -w.
    detach
        Print the job's id, and do not wait.
    attach
        Follow the sweep with this id, from its start.
    rerun
        Run the items of this finished sweep that failed or never ran.
    json
        Print one JSON object on the outcome, and not the items' output.
    """
    shaping = (command, items, arg_file, null, jobs, retries, timeout, mem_limit, hosts, program, requirement)
    if (attach is not None or rerun is not None) and any((*shaping, queue, project, name, dependency)):
        raise XceError("With --attach or --rerun, the sweep has its command, items and options already")
    link = Link(sweeps.PATIENCE)
    if attach is not None:
        if detach or rerun is not None:
            raise XceError("--attach goes with neither --detach nor --rerun")
        return _follow(link, attach, keep_order, json, is_ours=False)
    if rerun is not None:
        job = sweeps.rerun(link, rerun)
    else:
        _check_command(command, bool(program))
        if jobs is not None and jobs < 0:
            raise XceError("--jobs is a number of items; 0 is as many as there is room for")
        os.umask(umask := os.umask(0))
        sweep = Submission(
            tuple(map(os.fsencode, command)),
            os.getcwdb(),
            b"\0".join(map(b"=".join, os.environb.items())),
            umask,
            programs=tuple(program or ()),
            hosts=tuple(host for listed in hosts or () for host in listed.replace(",", " ").split()),
            requirements=tuple(requirement or ()),
            queue=queue or "",
            project=project or "",
            name=name or "",
            dependency=dependency,
            retries=retries,
            mem_limit=None if mem_limit is None else _bytes_in(mem_limit),
            timeout=None if timeout is None else ceil(seconds_in(timeout)),
            at_once=jobs or None,
        )
        job = sweeps.submit(link, sweep, _items(items, arg_file, null))
    if detach:
        print(dumps({"job": job}) if json else job)
        return 0
    return _follow(link, job, keep_order, json, is_ours=True)


def seconds_in(text: str) -> float:
    from xce.model.configfile.times import parse_duration  # it brings the requirement language with it

    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise XceError(str(error)) from None
    if not seconds:
        raise XceError("A duration must be more than 0")
    return seconds


def _bytes_in(text: str) -> int:
    from xce.resreq.units import parse_size

    try:
        return parse_size(text)
    except ValueError as error:
        raise XceError(str(error)) from None


def _check_command(command: tuple[str, ...], has_programs: bool) -> None:
    if any(word in (":::", "::::") for word in command):
        raise XceError("Items come from --items, -a FILE or standard input: printf '%s\\n' a b c | xce map -- COMMAND")
    if has_programs:
        return
    if not command:
        raise XceError("Which command? For example: xce map --items 1-10 -- echo {}")
    if len(command) == 1 and " " in command[0].strip() and not os.path.exists(command[0]):
        raise XceError("No shell reads the command. Give its words one by one, or write: sh -c 'COMMAND'")


def _items(ranges: str | None, path: Path | None, null: bool) -> Items:
    if ranges is not None:
        if path or null:
            raise XceError("Give either --items or a list of items, not both")
        return parse_ranges(ranges)
    if path is None and sys.stdin.isatty():
        raise XceError("Which items? Give --items 1-100 or -a FILE, or pipe them in")
    if path is None or str(path) == "-":
        return read_items(sys.stdin.buffer, "Standard input", null=null)
    try:
        with path.open("rb") as file:
            return read_items(file, str(path), null=null)
    except OSError as error:
        raise XceError(f"Cannot read {path}: {error.strerror}") from None


def _follow(link: Link, job: int, in_order: bool, json: bool, *, is_ours: bool) -> int:
    """As with xargs, Ctrl-C ends the work that this command began. Any other end of the command leaves it running."""
    screen = Screen(job, keeps_every_failure=json)
    try:
        for update in sweeps.follow(link, job, in_order=in_order, output=not json):
            screen.show(update)
    except (KeyboardInterrupt, BrokenPipeError) as error:
        if is_ours:
            link.ask("sweep_kill", job=job)
        if isinstance(error, BrokenPipeError):
            raise
        stopped = f"Sweep {job} was stopped. 'xce map --rerun {job}' runs the rest."
        screen.say(stopped if is_ours else f"Sweep {job} goes on. 'bkill {job}' would stop it.")
        return INTERRUPTED
    finally:
        screen.clear()
    progress = update.progress
    if json:
        print(dumps(summary(progress, screen.failures)))
    else:
        screen.conclude(progress)
    return int(progress.done < progress.items)
