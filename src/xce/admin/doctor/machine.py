"""Checks of this machine and of a private cluster. They do not need the `cluster` extra."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import psutil
from msgspec import Struct, json

from xce.admin.doctor import hooks
from xce.admin.doctor.containers import container_problems
from xce.client import installed, site, wire
from xce.client.requests import request
from xce.cluster.node import LEAST_ROOM
from xce.config import read_config
from xce.config.resolver import containers_of
from xce.journal import JournalError, check_journal, lost_commits
from xce.model.container import Container
from xce.model.errors import XceError
from xce.server.process import journal_host
from xce.server.process.home import Home, read_config_file
from xce.util.version import __version__
from xce.worker.os import cgroups, enforcement
from xce.worker.os.scope import new_scope
from xce.worker.probes.hardware import probe_host
from xce.worker.shortages import read_shortages
from xce.worker.spool import LauncherFiles

VERSION = __version__

_ELIM_PROBLEMS = 10  # that are shown
_TIMEOUT = 10
_NAMES_SHOWN = 8
_LITTLE_ROOM = 2**30
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs", "fuse.glusterfs")


class Finding(Struct, frozen=True):
    """The result of one check."""

    check: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str | None = None


def first_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def check_private(home: Home) -> Iterator[Finding]:
    yield check_commands()
    yield from _check_site()
    try:
        with journal_host.reading(home.journal):
            journal = _check_journal(home) if home.journal.exists() else None
    except journal_host.InUseElsewhere as error:
        detail, _, fix = str(error).partition(". Run ")
        yield Finding("daemon", "fail", detail, f"Give each host an XCE_HOME of its own, or run {fix}")
        return
    status = None
    try:
        status = _status(home)
    except wire.ClientError as error:
        yield Finding("daemon", "fail", str(error), f"See {home.log}")
    except TimeoutError:
        yield Finding("daemon", "fail", f"It has not answered in {_TIMEOUT} s", f"See {home.log}")
    else:
        yield _check_daemon(home, status)
    if status:
        yield from check_shortages(home.path)
        yield from check_licences(status)
        yield from check_elims(status)
    running = status["version"] if status else VERSION
    if running == VERSION:
        yield Finding("version", "ok", f"XCE {VERSION}")
    else:
        yield Finding("version", "warn", f"{VERSION} is installed, and {running} runs", "Run 'xce down' and 'xce up'")
    yield from _check_config(home)
    if journal:
        yield journal
    yield check_disk(home.path, "Set XCE_HOME to a folder on a local disk")
    yield check_tracking(home.path)


def _check_site() -> Iterator[Finding]:
    try:
        site.check_allowed()
    except wire.ClientError as error:
        yield Finding("cluster", "fail", str(error), "Use the shared cluster, or another machine")
    else:
        if warning := site.bypass_warning():
            yield Finding("cluster", "warn", *warning.rsplit(". ", 1))


def _status(home: Home) -> Any:
    channel = wire.connect_private(str(home.path))
    if channel:
        channel.socket.settimeout(_TIMEOUT)
    return channel and request("status", channel)


def _check_daemon(home: Home, status: dict[str, Any] | None) -> Finding:
    if status is None:
        return Finding("daemon", "ok", f"It is not running in {home.path}. The first command starts it")
    if status["problem"]:
        return Finding("daemon", "fail", status["problem"], f"Make room on the disk of {home.path}, and see {home.log}")
    return Finding("daemon", "ok", f"It is up in {home.path} (pid {status['pid']})")


def check_licences(status: dict[str, Any]) -> Iterator[Finding]:
    """Check the latest poll of each licence server. An older daemon's status has none."""
    fix = "Check the licence server, and run the resource's flexlm command as XCE's user"
    for licence in status.get("licences", ()):
        name = licence["resource"]
        if licence["problem"]:
            yield Finding("licence", "fail", f"No job that needs {name} starts: {licence['problem']}", fix)
        elif licence["warning"]:
            yield Finding("licence", "warn", f"{name}: {licence['warning']}", fix)
        else:
            yield Finding("licence", "ok", f"{name}: {licence['free']:,.15g} of {licence['issued']:,} free")


def _check_config(home: Home) -> Iterator[Finding]:
    machine = probe_host()
    try:
        options = home.last_options()
        path = home.config_file(options)
        config = read_config(read_config_file(path) if path else b"", str(path), machine, options.slots)
    except (XceError, OSError) as error:
        yield Finding("configuration", "fail", str(error), "Correct it: the daemon will not start as it is")
        return
    yield Finding("configuration", "ok", str(path or "None: this machine, one queue"))
    yield from check_hooks(config.server_dir, config.esub_method, is_shared=False)
    yield from check_containers(containers_of(config))
    if simulated := [name for name in config.hosts if name != machine.name]:
        detail = f"Pretend hosts, whose jobs all run on this machine ({machine.name}): {first_names(simulated)}"
        fix = f"Unless that is meant, keep only [hosts.localhost] in {path}, and run 'xce config reload'"
        yield Finding("hosts", "warn", detail, fix)


def check_hooks(server_dir: str | None, methods: Sequence[str], *, is_shared: bool) -> Iterator[Finding]:
    if not server_dir:
        return
    folder = Path(server_dir)
    findings = [Finding("site hooks", "fail", *problem) for problem in hooks.failures(folder, methods)]
    with suppress(OSError):  # an unreadable folder is among the failures
        findings += (Finding("site hooks", "warn", *p) for p in hooks.warnings(folder, methods, is_shared=is_shared))
    yield from findings or [Finding("site hooks", "ok", f"{folder}: {first_names(hooks.hook_names(folder)) or 'none'}")]


def check_containers(containers: Mapping[str, Container]) -> Iterator[Finding]:
    """`containers` is by source, such as "queue short". They are only warnings: such jobs may never come here."""
    for source, container in containers.items():
        problems = list(container_problems(container))
        for detail, fix in problems:
            yield Finding("containers", "warn", f"For {source}: {detail}", f"{fix}, or keep those jobs off this host")
        if not problems:
            yield Finding("containers", "ok", f"For {source}: {container.runtime} is installed")


def _check_journal(home: Home) -> Finding:
    try:
        check_journal(home.journal)
        if loss := lost_commits(home.journal):
            return Finding("journal", "fail", loss, "Check the jobs with 'bjobs -a', and submit the lost ones again")
    except JournalError as error:
        return Finding("journal", "fail", str(error), "If it is damaged, run 'xce restore --replace BACKUP'")
    return Finding("journal", "ok", str(home.journal))


def check_shortages(folder: Path) -> Iterator[Finding]:
    for shortage in read_shortages(folder):
        detail, _, fix = shortage.partition(". ")
        yield Finding("limits", "warn", detail, fix or None)


def check_elims(status: dict[str, Any]) -> Iterator[Finding]:
    if problems := status.get("elim_problems"):
        more = [f"and {len(problems) - _ELIM_PROBLEMS:,} more"] if len(problems) > _ELIM_PROBLEMS else []
        fix = "Jobs wait for resources that have no value. An elim is restarted within 10 s of a change to its file"
        yield Finding("elim", "warn", "\n".join([*problems[:_ELIM_PROBLEMS], *more]), fix)


def check_commands() -> Finding:
    found = shutil.which("bsub")
    fix = "Put the folder that holds XCE's xce and bsub first on PATH"
    if found is None:
        return Finding("commands", "warn", "bsub is not on PATH", fix)
    if kind := installed.command_kind(found):
        faster = ". Install XCE with a C compiler on PATH for faster commands" if kind == installed.SCRIPT else ""
        return Finding("commands", "ok", f"bsub is {found}, {kind}{faster}")
    with suppress(OSError), open(found, "rb") as file:
        if b"xce" in file.read(4096):  # a site's wrapper
            return Finding("commands", "ok", f"bsub is {found}")
    return Finding("commands", "warn", f"The first bsub on PATH, {found}, is not XCE's", fix)


def check_disk(folder: Path, move: str) -> Finding:
    place = next(each for each in (folder, *folder.parents) if os.path.exists(each)).resolve()
    kind, _ = journal_host.mount_of(place)
    free = shutil.disk_usage(place).free
    if free < _LITTLE_ROOM:
        fix = "Make room: no job starts while the disk is full. Old job output is in its spool folder"
        return Finding(
            "disk", "fail" if free < LEAST_ROOM else "warn", f"Only {free // 2**20} MB free for {folder}", fix
        )
    if kind.startswith(_NETWORK_FILE_SYSTEMS):
        return Finding("disk", "warn", f"{folder} is on {kind}, where locks and syncs may be unreliable", move)
    if kind in ("tmpfs", "ramfs"):
        return Finding("disk", "warn", f"{folder} is in memory, and is lost when the machine restarts", move)
    return Finding("disk", "ok", f"{free / 2**30:,.1f} GB free for {folder}")


def check_tracking(home: Path) -> Finding:
    """Check which limits the launcher of `home` enforces or, if none runs, which a new one would."""
    found = enforcement.of_running_launcher(home)
    if found is None and _launcher_is_running(home):
        detail = "The launcher has not recorded whether the kernel enforces memory limits"
        return Finding("cgroups", "warn", detail, "Restart XCE, if it was upgraded or its disk was full")
    found = found or _trial_enforcement()
    if not found.memory:
        cause = (
            f"{found.tracking} has no memory controller for XCE" if found.tracking else "XCE makes no control groups"
        )
        detail = f"Memory limits are only sampled, so a job can overshoot between two samples: {cause} here"
        if os.environ.get("XCE_TRACKING"):
            fix = "Unset XCE_TRACKING"
        elif os.geteuid():
            fix = "Start XCE as root, or on cgroup v2 from a login in which 'systemd-run --user --scope true' works"
        else:
            fix = f"XCE needs systemd, or a writable cgroup with the memory controller. See {LauncherFiles(home).log}"
        return Finding("cgroups", "warn", detail, f"{fix}. Then restart XCE while no job runs")
    detail = f"Jobs are tracked by {found.tracking}, and the kernel enforces memory limits"
    missing = ["CPU share"] * (not found.cpu) + ["GPUs"] * (found.has_gpus and not found.devices)
    if found.confine_jobs and missing:
        detail += f". Despite confine_jobs, a job is not confined to its {' or its '.join(missing)}"
        return Finding("cgroups", "warn", detail, "Run XCE as root, with the cpu and devices controllers")
    return Finding("cgroups", "ok", detail + ". Jobs are confined to their CPU share and GPUs" * found.confine_jobs)


def _launcher_is_running(home: Path) -> bool:
    launchers = (each for each in psutil.process_iter(["name"]) if each.info["name"] == "xce-launcher")
    return any(str(home.absolute()) in (each.as_dict(["cmdline"])["cmdline"] or ()) for each in launchers)


def _trial_enforcement() -> enforcement.Enforcement:
    if scope := new_scope():
        command = scope.command([sys.executable, "-Pm", enforcement.__name__])
        with suppress(subprocess.SubprocessError):
            environment = os.environ | scope.environment
            trial = subprocess.run(command, env=environment, capture_output=True, check=True, timeout=3 * _TIMEOUT)
            return json.decode(trial.stdout, type=enforcement.Enforcement)
    return enforcement.Enforcement.of(cgroups.detect(f"doctor-{os.getpid()}", set()))
