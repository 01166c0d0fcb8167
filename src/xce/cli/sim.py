"""`xce sim` and `xce config preview`."""

import gc
import os
import sys
import time
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from xce.cli.progress import progress
from xce.client import wire
from xce.client.requests import request
from xce.config import parse_duration
from xce.config.schema import Backfill, Config
from xce.model.errors import XceError
from xce.sim.configs import load_config, on_one_pool
from xce.sim.readers import read_workload
from xce.sim.replay import Setup
from xce.sim.results import files, summary
from xce.sim.study import run_replay, set_up, unlimited_licences
from xce.sim.virtual import VirtualCluster
from xce.sim.workload import Workload
from xce.util.system import user_name

if TYPE_CHECKING:
    from xce.sim.live import LiveCopy


WORSE = 3  # the exit code of a comparison that finds a regression
LAST_WEEK = "7d"

_SHELL_SLOTS = 8
_SHELL_PAST = "1d"
_MAY_BE_STDIN = Parameter(allow_leading_hyphen=True)

sim = App(name="sim", help="Simulate jobs and policies on virtual hosts and time.")


@sim.command
def shell(*, config: Path | None = None, live: bool = False) -> None:
    """Type bsub, bjobs and the rest at a virtual cluster, or pipe in a script. 'help' lists the commands.

    Parameters
    ----------
    config
        The cluster's configuration. Default: one host with 8 slots, or the live cluster's.
    live
        Start from a copy of the running cluster, which is never changed.
    """
    from xce.explain.estimates import estimate_starts
    from xce.explain.shell import COMMANDS
    from xce.sim.shell.shell import Shell
    from xce.sim.shell.terminal import run_script, run_terminal

    copy = copy_live(_SHELL_PAST) if live else None

    def read(path: str | None) -> Config:
        nonlocal config
        found = copy.read_config(path or config) if copy else load_config(path or config)
        config = Path(path) if path else config
        return found if found.hosts else on_one_pool(found, _SHELL_SLOTS)

    cluster = copy.fork() if copy else VirtualCluster(read(None))
    if copy and config:
        cluster.controller.reconfigure(read(None))
    user = copy.circumstances.user if copy else user_name(os.geteuid())
    for note in unlimited_licences(cluster.controller.config):
        print(f"{note}.", file=sys.stderr)
    opened = Shell(cluster, COMMANDS, user=user, read_config=read, estimate_starts=estimate_starts)
    (run_terminal if sys.stdin.isatty() else run_script)(opened)


@sim.command
def run(
    log: Annotated[Path | None, _MAY_BE_STDIN] = None,
    /,
    *,
    live: bool = False,
    since: str | None = None,
    config: Path | None = None,
    procs: int | None = None,
    picker: str | None = None,
    backfill: Backfill | None = None,
    skip_bad_lines: bool = False,
    json: bool = False,
    starts: Path | None = None,
    csv: Path | None = None,
    html: Path | None = None,
) -> None:
    """Replay a log of jobs through the real scheduler, and report waits, slowdown and utilisation.

    Parameters
    ----------
    log
        Standard Workload Format, 'sacct -P' output, lsb.acct or CSV, plain or gzip; - is standard input.
    live
        Replay the running cluster's recent jobs and present queue in place of a log.
    since
        How far back --live reaches. Default: 7d.
    config
        The cluster to replay on. Default: one host as large as the log's machine.
    procs
        Replay on one host with this many slots.
    picker
        The order of jobs in every queue: fcfs, fairshare, smallest, predicted or a plugin's name.
    backfill
        Whether later jobs may pass one that has to wait.
    skip_bad_lines
        Skip and count the log's lines that cannot be read, instead of stopping at the first.
    json
        Print one JSON object.
    starts
        Write each job's id and start time to this file.
    csv
        Write a row for each job to this file.
    html
        Write a report with charts to this file.
    """
    wall, cpu = time.perf_counter(), time.process_time()
    if live == (log is not None) or (since and not live):
        raise XceError("Name a log to replay, or give --live, which alone takes --since")
    writers = [(starts, files.write_starts), (csv, files.write_jobs)]
    if html:
        from xce.sim.results.report import write_report

        writers.append((html, write_report))
    outputs = [(path.expanduser(), write) for path, write in writers if path]
    _check_outputs([path for path, _ in outputs], [path for path in (log, config) if path])
    if log:
        chosen, workload = load_config(config), _read(log, skip_bad_lines)
    else:
        copy = copy_live(since or LAST_WEEK)
        chosen, workload = copy.config_to_replay(config), copy.workload()
    gc.freeze()  # or each full collection of a long replay would walk every module
    with progress("Replaying") as show:
        done = run_replay(
            workload, set_up(workload, chosen, procs, picker, backfill), keep_results=bool(outputs), progress=show
        )
    facts = done.facts()
    facts |= {"wall_s": round(time.perf_counter() - wall, 2), "cpu_s": round(time.process_time() - cpu, 2)}
    for path, write in outputs:
        with open(path, "w", encoding="utf-8", newline="") as file:
            write(done, file)
    if not facts["jobs"]:
        raise XceError("\n".join(["No job could run", *summary.remarks(facts)]))
    _say(dumps(facts) if json else summary.describe_run(facts))


@sim.command
def compare(
    log: Annotated[Path, _MAY_BE_STDIN],
    old: Path,
    new: Path,
    /,
    *,
    procs: int | None = None,
    tolerance: float | None = None,
    skip_bad_lines: bool = False,
    json: bool = False,
) -> int:
    """Replay a log under two configurations. The exit code is 3 if a job no longer completes.

    Parameters
    ----------
    log
        Any log that 'xce sim run' reads.
    old
        The configuration before the change.
    new
        The configuration after it.
    procs
        Replay both on one host with this many slots.
    tolerance
        Also exit with 3 if the mean wait grows by more than this many percent.
    skip_bad_lines
        Skip and count the log's lines that cannot be read, instead of stopping at the first.
    json
        Print one JSON object.
    """
    configs, workload = [load_config(old), load_config(new)], _read(log, skip_bad_lines)
    before, after = (set_up(workload, config, procs) for config in configs)
    return show_comparison(workload, (str(old), before), (str(new), after), tolerance, json)


@sim.command
def advise(
    log: Annotated[Path, _MAY_BE_STDIN],
    /,
    *,
    config: Path | None = None,
    procs: int | None = None,
    skip_bad_lines: bool = False,
    json: bool = False,
    html: Path | None = None,
) -> None:
    """Replay a log under each policy, and show the best configuration, its gain, and who would lose.

    Parameters
    ----------
    log
        Your lsb.acct or 'sacct -P' output, or any other log that 'xce sim run' reads.
    config
        The cluster and its current policy. Default: a cluster inferred from the log, with XCE's default policy.
    procs
        Replay on one host with this many slots.
    skip_bad_lines
        Skip and count the log's lines that cannot be read, instead of stopping at the first.
    json
        Print one JSON object.
    html
        Also write the advice to this file, as one page.
    """
    from xce.sim.advice import page, report, study

    _check_outputs([html.expanduser()] if html else [], [path for path in (log, config) if path])
    chosen, workload = load_config(config), _read(log, skip_bad_lines)
    facts = study.advise(workload, chosen, config is not None, procs, progress)
    if html:
        html.expanduser().write_text(page.page(facts), encoding="utf-8")
    _say(dumps(facts) if json else report.describe(facts))


def show_comparison(
    workload: Workload, old: tuple[str, Setup], new: tuple[str, Setup], tolerance: float | None, json: bool
) -> int:
    """Compare two named setups, print the result and return the exit code."""
    from xce.sim.results.compare import compare as compare_setups

    if tolerance is not None and not tolerance >= 0:
        raise XceError("--tolerance is a percentage, 0 or more")
    with progress("Replaying before and after") as show:
        facts = compare_setups(workload, old[1], new[1], tolerance, show)
    _say(dumps(facts) if json else summary.describe_comparison(facts, old[0], new[0]))
    return 0 if facts["ok"] else WORSE


def copy_live(since: str) -> "LiveCopy":
    from xce.sim.live import LiveCopy

    try:
        seconds = parse_duration(since)
    except ValueError as error:
        raise XceError(f"--since: {error}") from None
    channel = wire.connect_if_running()
    if channel is None:
        raise XceError("XCE is not running; start it with 'xce up'")
    with progress("Copying the cluster's jobs"):
        return LiveCopy(request("export", channel, seconds=seconds))


def _check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Check that the output files can be written, before a long replay starts."""
    taken = [path.expanduser().resolve() for path in inputs]
    for path in outputs:
        if path.resolve() in taken and (path.is_file() or not path.exists()):
            raise XceError(f"{path} is named twice, and would be overwritten")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise XceError(f"Cannot write {path}: it must be a file, in a folder that exists and that you may write to")
        taken.append(path.resolve())


def _say(text: str) -> None:
    """Print text, escaping the characters that the terminal's encoding lacks."""
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def _read(log: Path, skip_bad_lines: bool) -> Workload:
    with progress("Reading the log") as show:
        return read_workload(log, skip_bad_lines=skip_bad_lines, progress=show)


def preview(new: Path, /, *, since: str = LAST_WEEK, tolerance: float | None = None, json: bool = False) -> int:
    """Replay the last week and the present queue under a new configuration. Nothing is changed.

    The exit code is 3 if a job would no longer complete.

    Parameters
    ----------
    new
        The configuration to try.
    since
        How far back to reach.
    tolerance
        Also exit with 3 if the mean wait grows by more than this many percent.
    json
        Print one JSON object.
    """
    copy = copy_live(since)
    before, after = Setup(copy.config_to_replay(None)), Setup(copy.config_to_replay(new))
    return show_comparison(copy.workload(), ("the live configuration", before), (str(new), after), tolerance, json)
