import asyncio
import glob
import os
import shutil
import time
from itertools import count

import psutil
import pytest
from msgspec.structs import replace

from xce.model.indices import Indices
from xce.model.job import Allocation, Bucket, Job, Run, State
from xce.model.orders import AttemptId, Ended
from xce.model.spec import JobSpec, Program, Request
from xce.worker.client import LauncherClient, Settings
from xce.worker.os.accounts import own_account
from xce.worker.os.cgroups import own_groups
from xce.worker.spool import output_path

ONE_SLOT = (Bucket("h1", 1, 1),)


class Rig:
    """Plays the daemon to a real launcher. The event loop runs only while a test waits."""

    def __init__(self, folder):
        self.home = folder / "home"
        self.work = folder / "work"
        self.work.mkdir()
        self.settings = Settings("test", 0.3, True, {b"LSF_ENVDIR": b"/etc/xce"}, folder / "daemon")
        self.loop = asyncio.new_event_loop()
        self.reports = []
        self.lost = False
        self.worker = None
        self.launchers = []
        self._ids = count(1)

    def connect(self):
        def on_lost():
            self.lost = True

        self.lost = False
        self.worker = self.loop.run_until_complete(
            LauncherClient.connect(self.home, self.settings, self.reports.extend, on_lost)
        )
        self.launchers.append(psutil.Process(self.worker.pid))
        return self.worker

    def configure(self, **changes):
        self.settings = replace(self.settings, **changes)
        self.worker.configure(self.settings)

    def close(self):
        self.loop.run_until_complete(self.worker.close())

    def crash(self):
        """What the launcher sees when the daemon is killed."""
        self.worker._flush()
        self.worker._disconnect()

    def job(self, command, *, buckets=ONE_SLOT, index=None, array=None, name="", attempt=1, **options):
        user = options.pop("user", own_account().name)
        limits = {key: options.pop(key) for key in ("run_limit", "mem_limit") if key in options}
        options = {
            key: os.fsencode(v) if isinstance(v, str) and key != "interactive" else v for key, v in options.items()
        }
        program = Program(os.fsencode(command), bytes(self.work), **options)
        spec = JobSpec(Request(user, "normal", **limits), program, name, array and Indices.parse(array), from_host="h0")
        run = Run(time.time(), Allocation(buckets))
        return Job(
            next(self._ids), spec, time.time(), index and Indices.one(index), State.RUN, attempt=attempt, run=run
        )

    def start(self, command, *, env=b"PATH=/usr/bin:/bin", text=None, **options):
        job = self.job(command, **options)
        self.worker.launch(job, env, text)
        return job

    def run(self, command, **options):
        job = self.start(command, **options)
        return self.ended(job).outcome, self.output(job)

    def send(self, order, job, *fields):
        self.worker.send(order(AttemptId.of(job), *fields))

    def reported(self, job, kind=Ended):
        return [r for r in self.reports if isinstance(r, kind) and r.attempt == AttemptId.of(job)]

    def ended(self, job):
        return self.until(lambda: self.reported(job))[-1]

    def output(self, job, stream="stdout"):
        path = output_path(self.home, job, stream)
        if path is None or not os.path.isfile(path):
            return b""
        with open(path, "rb") as file:
            return file.read()

    def pids(self, job, expected=1):
        """The processes whose ids the job prints, a line each, once it is ready."""
        self.until(lambda: self.output(job).count(b"\n") >= expected)
        return [psutil.Process(int(line)) for line in self.output(job).split()[:expected]]

    def until(self, condition, timeout=40):
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, "waited in vain"
            self.loop.run_until_complete(asyncio.sleep(0.003))
        return value

    @staticmethod
    def gone(*processes):
        def is_gone(process):
            try:
                return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        return all(map(is_gone, processes))

    def groups(self):
        """The control groups of this cluster's shepherds, and of any others of their launchers."""
        launchers = {shepherd.name.partition("-")[0] for shepherd in self.home.glob("worker/keepers/*")}
        folders = [folders[0] for folders in own_groups().values()]
        return [group for name in launchers for folder in folders for group in glob.glob(f"{folder}/xce-{name}-*")]

    def tear_down(self):
        """Deleting the cluster's folder must be enough to end everything."""
        groups = self.groups()
        log = self.home / "worker/log"
        with log.open() if log.exists() else open(os.devnull) as error_pipe:
            shutil.rmtree(self.home, ignore_errors=True)
            if self.worker:
                self.close()
            self.until(lambda: self.gone(*self.launchers) and not any(map(os.path.exists, groups)))
            self.loop.close()
            assert error_pipe.read() == ""


@pytest.fixture
def unconnected(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.tear_down()


@pytest.fixture
def rig(unconnected):
    unconnected.connect()
    return unconnected


@pytest.fixture(params=["best", "v2", "process"])
def tracked(request, unconnected, monkeypatch):
    """A rig for each way of tracking processes that this machine has."""
    monkeypatch.setenv("XCE_TRACKING", request.param)
    tracking = unconnected.connect().tracking
    if request.param == "process":
        assert tracking == "process tracking"
    elif tracking == "process tracking":
        pytest.skip("no control group can be made here")
    return unconnected
