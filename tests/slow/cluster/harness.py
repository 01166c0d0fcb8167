"""Builds a cluster on this machine with the real `xce cluster init`, `add-host` and `join`.

    with Cluster(tmp_path, [Machine("head", server=True, controller=True)]) as cluster:
        head = cluster.start()["head"]
        worker = cluster.add("n1").start()
        cluster.await_hosts()
        worker.run("bsub", "-K", "true")

Leaving the block ends every process, job and control group of the cluster.
"""

import os
import random
import signal
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import tomli_w

from tests.waiting import until
from xce import testing
from xce.cluster.admin.local_node import ask
from xce.cluster.admin.nats import binary
from xce.cluster.admin.plan import ENROLMENT_OFFSET, ROUTE_OFFSET
from xce.cluster.node import Node
from xce.model.errors import XceError
from xce.worker.os import cgroups

QUICK = {"heartbeat": 0.5, "leader_lease": 3, "host_lease": 10}


def require_nats():
    try:
        return binary.find()[0]
    except XceError as error:
        pytest.skip(f"{str(error).partition('. ')[0]}. On Debian, `make nats-server` fetches it")


def free_port():
    """With its route and enrolment ports, below the range from which the kernel picks."""
    while True:
        port = random.SystemRandom().randrange(15000, 30000)
        with suppress(OSError), ExitStack() as held:
            for number in (port, port + ENROLMENT_OFFSET, port + ROUTE_OFFSET):
                held.enter_context(socket.socket()).bind(("127.0.0.1", number))
            return port


def attempt(*words, env=None, **options):
    """Runs a command of this XCE, with no way to a cluster but those in `env`."""
    no_input = {} if "input" in options else {"stdin": subprocess.DEVNULL}
    defaults = {"capture_output": True, "text": True, "timeout": 120, **no_input}
    return subprocess.run(list(map(str, words)), env=environment(**(env or {})), **{**defaults, **options})


def run(*words, **options):
    result = attempt(*words, **options)
    assert result.returncode == 0, result
    return result.stdout


def environment(**more):
    inherited = {name: value for name, value in os.environ.items() if name not in ("XCE_HOME", "XCE_SERVER")}
    return {**inherited, "PATH": f"{testing._commands_folder()}:{os.environ['PATH']}", **more}


def _path_with(commands):
    return {"PATH": f"{commands}:{environment()['PATH']}"} if commands else {}


def with_root_jobs(config):
    heading = "[cluster]\n"
    return (config if heading in config else heading + config).replace(heading, f"{heading}root_jobs = true\n")


@dataclass
class Machine:
    name: str
    server: bool = False
    controller: bool = False
    address: str = "127.0.0.1"  # a server's
    prefix: tuple = ()  # words before the node's processes, such as ("nsenter", "--net=/run/netns/n1")
    port: int = 0  # a server's; by default a free one


class Host:
    """A machine that has joined. `node` is its xce.cluster.node.Node."""

    def __init__(self, cluster, name, prefix=()):
        self.name, self.prefix, self.cluster = name, tuple(prefix), cluster
        self.folder = cluster.folder / name
        self.commands = cluster.commands  # the bin folder of another release, which this machine runs
        self.processes = {}  # by role; None stands for the process that runs them all

    @property
    def node(self):
        return Node.read(self.folder)

    @property
    def log(self):
        return self.folder / "node.log"

    @property
    def variables(self):
        return {"XCE_SERVER": str(self.node.socket), **_path_with(self.commands)}

    def configure(self, **settings):
        """Changes node.toml."""
        path = self.folder / "node.toml"
        path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | settings))

    def start(self, *roles):
        """Starts the whole node, or only `roles` (agent, controller, server), each as a process that stays dead."""
        for role in roles or [None]:
            python = self.commands / "python" if self.commands else sys.executable
            words = [*self.prefix, python, "-m", "xce.cluster", self.folder, *([role] if role else [])]
            with self.log.open("ab") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.processes[role] = subprocess.Popen(words, env=environment(), start_new_session=True, **streams)
        return self

    def stop(self, *roles, how=signal.SIGTERM):
        for role in roles or list(self.processes):
            process = self.processes.pop(role)
            process.send_signal(how)
            process.wait(60)

    def nats_pid(self):
        """Of the running nats-server, or None."""
        servers = (each for each in processes_of(self.folder) if "nats-server" in each.info["cmdline"][0])
        return next((each.pid for each in servers), None)

    def attempt(self, *words, env=None, **options):
        return attempt(*words, env={**self.variables, **(env or {})}, **{"cwd": self.cluster.folder, **options})

    def run(self, *words, **options):
        result = self.attempt(*words, **options)
        assert result.returncode == 0, result
        return result.stdout

    def roster(self, timeout=5):
        """The members by name, or nothing while no leader answers."""
        with suppress(XceError):
            members = ask(self.node, "roster", timeout)["members"]
            return {each["name"]: each for each in sorted(members, key=lambda each: not each["revoked"])}
        return {}

    def leader(self, timeout=5):
        with suppress(XceError):
            return ask(self.node, "roster", timeout)["leader"]


class Cluster:
    """`founders` are its servers and controllers; they take jobs if `jobs`. `init` has more words for that command."""

    def __init__(
        self, folder, founders=None, *, jobs=True, config=None, timing=QUICK, init=(), root_jobs=True, commands=None
    ):
        require_nats()
        self.commands, env = commands, _path_with(commands)
        self.folder, self.timing, self.hosts = Path(folder), timing, {}
        self.authority = self.folder / "authority"
        self.folder.mkdir(exist_ok=True)
        founders = founders or [Machine("head", server=True, controller=True)]
        words = [*init, *([] if jobs else ["--no-jobs"])]
        for machine in founders:
            if machine.server:
                words += ["--server", f"{machine.name}={machine.address}:{machine.port or free_port()}"]
            words += ["--controller", machine.name] if machine.controller else []
        if root_jobs:  # the tests are often run by root
            config = with_root_jobs(config or "")
        if config:
            (self.folder / "xce.toml").write_text(config)
            words += ["--config", "xce.toml"]
        self.said = run(
            "xce", "cluster", "init", "test", "--authority", self.authority, *words, cwd=self.folder, env=env
        )
        for machine in founders:
            self.join(machine.name, machine.prefix)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def __getitem__(self, name):
        return self.hosts[name]

    @property
    def first(self):
        return next(iter(self.hosts.values()))

    def join(self, name, prefix=()):
        """Unpacks NAME.bundle, and does not start it."""
        host = self.hosts.setdefault(name, Host(self, name, prefix))
        run(
            "xce",
            "join",
            f"{name}.bundle",
            "--dir",
            host.folder,
            "--no-start",
            cwd=self.folder,
            env=_path_with(self.commands),
        )
        (self.folder / f"{name}.bundle").unlink()
        if self.timing:
            host.configure(timing=self.timing)
        return host

    def start(self):
        """Starts every node of which nothing was started yet, and waits for all."""
        for host in self.hosts.values():
            if not host.processes:
                host.start()
        self.await_hosts()
        return self

    def add(self, name, *flags, prefix=(), through=None):
        """Admits a host to the running cluster, and does not start it. `flags` are those of add-host."""
        (through or self.first).run("xce", "cluster", "add-host", name, "--authority", self.authority, *flags)
        return self.join(name, prefix)

    def await_hosts(self, *names):
        """Until the leader has heard from these, by default from all that were started."""
        names = names or [name for name, host in self.hosts.items() if host.processes]
        for name in names:
            until(lambda name=name: self[name].roster().get(name, {}).get("status") == "ok")

    def close(self):
        end_processes(lambda: processes_of(self.folder))
        for host in self.hosts.values():
            for process in host.processes.values():
                process.wait()
            if host.log.exists():  # shown only if the test failed
                lines = [line for line in host.log.read_text(errors="replace").splitlines() if "[INF]" not in line]
                print(f"--- {host.name}", *lines[-60:], sep="\n")


def end_processes(find):
    """Kills the processes that `find` lists, with their children, and removes their jobs' control groups."""
    groups = set()
    while doomed := find():
        for process in doomed:
            with suppress(psutil.Error):
                process.suspend()  # or it would replace those that are killed before it
        for process in {each for parent in doomed for each in _family(parent)}:
            groups |= _job_groups(process.pid)
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    for group in groups:
        until(lambda group=group: cgroups.remove(group))


def processes_of(folder):
    """The nodes, servers and launchers whose command names something in `folder`."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if process.pid != os.getpid()
        and (words := process.info["cmdline"])
        and Path(words[0]).name.startswith(("python", "nats-server"))
        and any(f"{word}/".startswith(f"{folder}/") for word in words[1:])
    ]


def _family(process):
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _job_groups(pid):
    """The groups that a launcher made for this process, as opposed to those that the tests run in."""
    ours = {folder for folders in cgroups.own_groups().values() for folder in folders}
    theirs = {folder for folders in cgroups.own_groups(f"/proc/{pid}").values() for folder in folders}
    return {folder for folder in theirs - ours if Path(folder).name.startswith("xce-")}
