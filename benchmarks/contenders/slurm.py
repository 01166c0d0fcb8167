"""Slurm, in the fastest configuration that we know for short jobs on one host: no accounting, and no cgroups."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

from harness import SLOTS, run

from contenders import NotInstalled

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.slow.cluster import slurm_files

_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin"
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "squeue", "cc")
_PACKAGES = "slurmctld slurmd slurm-client munge libslurm-dev gcc"
_POLL = 0.1  # seconds between two runs of squeue
_SUBMITTERS = 4

# Without an epilog, freed slots wait for a tick that comes once a second, and the rate falls to a third.
_EAGER = "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0\nEpilog=/bin/true"
# With a long queue, a pass at each submission would slow both sbatch and squeue.
_DEFERRING = "SchedulerParameters=defer,batch_sched_delay=600,sched_interval=600"
_CONFIG = """
ClusterName=benchmark
SlurmctldLogFile={home}/log
SlurmdLogFile={home}/log
SlurmctldDebug=error
SlurmdDebug=error
ProctrackType=proctrack/pgid
AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/none
PriorityType=priority/basic
SelectTypeParameters=CR_CPU
ReturnToService=2
MinJobAge=2
MaxJobCount=300000
MaxArraySize=100001
SchedulerType=sched/builtin
{scheduling}
NodeName=localhost NodeAddr=127.0.0.1 CPUs={slots}
PartitionName=all Nodes=localhost Default=YES State=UP
"""


class Slurm:
    listing = ("squeue",)
    scheduling = _EAGER
    keeps_state_in_memory = False

    def __init__(self, home, pid):
        self._home, self.pid = home, pid
        self.title = f"Slurm {run('sbatch', '--version').split()[-1]}"

    @classmethod
    @contextmanager
    def running(cls, folder):
        if not all(shutil.which(name, path=_PATH) for name in _PROGRAMS) or not Path("/usr/include/slurm").is_dir():
            raise NotInstalled(f"Slurm is left out: on Debian, install {_PACKAGES}")
        with ExitStack() as stack:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
            if cls.keeps_state_in_memory:
                run("mount", "-t", "tmpfs", "-o", "mode=700", "tmpfs", home)
                stack.callback(run, "umount", "--lazy", home)
            pid = _start_daemons(home, cls.scheduling, stack)
            yield cls(home, pid)

    def array(self, jobs):
        began = time.perf_counter()
        _sbatch("true", f"--array=1-{jobs}")
        return _emptied() - began

    def loop(self, jobs):
        began = time.perf_counter()
        for _ in range(jobs):
            _sbatch("true")
        return _emptied() - began

    def start(self, text):
        began = time.time()
        _sbatch(text)
        return began


class BackloggedSlurm(Slurm):
    scheduling = _DEFERRING
    keeps_state_in_memory = True  # on a disk, syncing two files for each job makes the fill take many minutes

    def fill(self, jobs):
        submitter = self._home / "submit"
        run("cc", "-O2", "-o", submitter, Path(__file__).with_name("slurm_submit.c"), "-lslurm")
        run("scontrol", "update", "PartitionName=all", "State=DOWN")
        bounds = [str(jobs * part // _SUBMITTERS) for part in range(_SUBMITTERS + 1)]
        with ThreadPoolExecutor(_SUBMITTERS) as pool:
            list(pool.map(lambda numbers: run(submitter, *numbers), pairwise(bounds)))


def _start_daemons(home, scheduling, stack):
    """Returns slurmctld's process id."""
    os.environ.update(
        slurm_files.write(home, "localhost", _CONFIG.format(home=home, slots=SLOTS, scheduling=scheduling))
    )
    log = stack.enter_context((home / "log").open("ab"))

    def start(name, *words):
        program = shutil.which(name, path=_PATH)
        process = subprocess.Popen([program, *words], stdout=log, stderr=log, cwd=home, start_new_session=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process.pid

    def await_that(condition):
        deadline = time.monotonic() + 30
        while not condition():
            if time.monotonic() > deadline:
                raise SystemExit(f"Slurm did not start:\n{(home / 'log').read_text()[-2000:]}")
            time.sleep(_POLL)

    start("munged", "--foreground", *slurm_files.munged_options(home))
    await_that((home / "munge.sock").exists)
    pid = start("slurmctld", "-D", "-c")
    start("slurmd", "-D")
    await_that(lambda: subprocess.run(["sinfo", "-h", "-o", "%t"], capture_output=True).stdout == b"idle\n")
    return pid


def _sbatch(text, *options):
    run("sbatch", "-o", "/dev/null", *options, "--wrap", text)


def _emptied():
    while run("squeue", "-h", "-t", "pending,running"):
        time.sleep(_POLL)
    ended = time.perf_counter()
    assert not run("squeue", "-h", "-t", "failed,cancelled,node_fail")
    return ended
