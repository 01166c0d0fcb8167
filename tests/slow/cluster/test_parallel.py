"""Jobs on several hosts of a real cluster."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until

CONFIG = "[cluster]\nkill_grace = 1\n[hosts.n1]\nslots = 2\n[hosts.n2]\nslots = 2\n"
WIDE = ("-n", "4", "-R", "span[ptile=2]")
OTHER = "$(tail -1 $LSB_DJOB_HOSTFILE)"
SPIN = f"{sys.executable} -c 'import time\nwhile time.process_time() < %s: pass'"
DOCS = Path(__file__).parents[3] / "docs/user/parallel.md"

RING = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    int rank, sum;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d %d %s\n", rank, sum, getenv("XCE_SERVER"));
    return MPI_Finalize();
}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    founders = [Machine("a", server=True, controller=True), Machine("b", controller=True)]
    with Cluster(tmp_path_factory.mktemp("parallel"), founders, jobs=False, config=CONFIG) as cluster:
        for host in cluster.hosts.values():
            host.start("agent", "controller", *["server"] * (host.name == "a"))
        cluster.await_hosts()
        for name in ("n1", "n2"):
            cluster.add(name).start("agent")
        cluster.await_hosts()
        yield cluster


@pytest.fixture
def submit(cluster, tmp_path):
    def submit(script, *words):
        said = cluster["a"].run("bsub", *WIDE, "-o", "out", *words, input=script, cwd=tmp_path)
        return re.search(r"\d+", said)[0]

    return submit


def field(cluster, name, job):
    return cluster["a"].run("bjobs", "-noheader", "-o", name, job).strip()


def ended(cluster, job):
    cluster["a"].run("bwait", "-w", f"ended({job})")
    return field(cluster, "stat exit_reason", job)


def task_of(path):
    until(lambda: path.exists() and path.read_text().endswith("\n"))
    return psutil.Process(int(path.read_text()))


def fail_over(cluster):
    leader = cluster[cluster["a"].leader()]
    leader.stop("controller", how=signal.SIGKILL)
    until(lambda: cluster["a"].leader(1) not in (None, leader.name))
    leader.start("controller")


def test_tasks_run_on_each_host_and_their_use_counts(cluster, submit, tmp_path):
    (tmp_path / "task").write_text(f"{SPIN % 0.5}\necho task $XCE_SERVER $(sort $LSB_DJOB_HOSTFILE)\n")
    job = submit("blaunch sh task\n")
    assert ended(cluster, job) == "DONE -"
    lines = sorted(line for line in (tmp_path / "out").read_text().splitlines() if line.startswith("task "))
    assert lines == [f"task {cluster[name].node.socket} n1 n1 n2 n2" for name in ("n1", "n1", "n2", "n2")]
    assert float(field(cluster, "cpu_used", job).split()[0]) >= 2


def test_limits_are_of_all_hosts_together(cluster, submit, tmp_path):
    (tmp_path / "hog.py").write_text("import time; held = b'x' * 70_000_000; time.sleep(300)")
    job = submit(f"blaunch -z 'n1 n2' {sys.executable} hog.py\n", "-M", "130")
    assert "MEMLIMIT" in ended(cluster, job)
    job = submit(f"blaunch {OTHER} {sys.executable} hog.py\nsleep 300\n", "-M", "50")
    assert "MEMLIMIT" in ended(cluster, job)


def test_tasks_are_stopped_signalled_and_ended_with_their_job(cluster, submit, tmp_path):
    (tmp_path / "task").write_text("trap 'echo >> caught' USR1; echo $$ > pid; while :; do sleep 0.05; done")
    job = submit(f"blaunch {OTHER} sh task &\ntrap '' USR1\nwait\n")
    task = task_of(tmp_path / "pid")
    cluster["a"].run("bkill", "-s", "USR1", job)
    until((tmp_path / "caught").exists)
    cluster["a"].run("bstop", job)
    until(lambda: task.status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP))
    cluster["a"].run("bkill", job)
    assert "TERM_OWNER" in ended(cluster, job)
    assert not task.is_running()


def test_a_task_runs_on_through_a_failover(cluster, submit, tmp_path):
    task = "seq 100000; echo $$ >> pid; until [ -e go ]; do sleep 0.05; done; seq 100001 300000"
    job = submit(f"blaunch {OTHER} 'setsid sleep 300 >&- 2>&- & echo $! > left; {task}' > numbers\n")
    task_of(tmp_path / "pid")
    left = task_of(tmp_path / "left")
    fail_over(cluster)
    (tmp_path / "go").touch()
    assert ended(cluster, job) == "DONE -"
    assert (tmp_path / "numbers").read_text().split() == [str(number) for number in range(1, 300001)]
    assert len((tmp_path / "pid").read_text().split()) == 1
    assert not left.is_running()


def test_a_job_that_ends_with_no_leader_leaves_no_task(cluster, submit, tmp_path):
    job = submit(f"blaunch {OTHER} '{{ echo $$ > pid; exec sleep 300; }}' &\nuntil [ -e go ]; do sleep 0.05; done\n")
    task = task_of(tmp_path / "pid")
    for name in "ab":
        cluster[name].stop("controller", how=signal.SIGKILL)
    (tmp_path / "go").touch()
    for name in "ab":
        cluster[name].start("controller")
    cluster.await_hosts()
    assert ended(cluster, job) == "DONE -"
    assert not task.is_running()
    cluster.await_hosts()


def test_a_host_that_missed_the_jobs_end_kills_its_tasks_on_return(cluster, submit, tmp_path):
    job = submit(f"echo {OTHER} > other\nblaunch {OTHER} 'echo $$ > pid; exec sleep 300'\n")
    task = task_of(tmp_path / "pid")
    other = cluster[(tmp_path / "other").read_text().strip()]
    other.stop()
    cluster["a"].run("bkill", job)
    assert "TERM_OWNER" in ended(cluster, job)
    assert task.is_running()
    other.start("agent")
    until(lambda: not task.is_running())
    cluster.await_hosts()


def test_mpirun_by_the_documented_recipe(cluster, submit, tmp_path):
    if not (shutil.which("mpicc.mpich") and shutil.which("mpirun.mpich")):
        pytest.skip("MPICH is not installed: apt install mpich libmpich-dev")
    subprocess.run(["mpicc.mpich", "-x", "c", "-o", tmp_path / "program", "-"], input=RING, text=True, check=True)
    recipe = re.search(r"(?m)^mpirun .*", DOCS.read_text())[0].replace("mpirun", "mpirun.mpich -iface lo")
    job = submit(f"{recipe}\n", "-W", "1")
    assert ended(cluster, job) == "DONE -", (tmp_path / "out").read_text()
    ranks = sorted(re.findall(r"(?m)^rank (\d) 6 (.*)", (tmp_path / "out").read_text()))
    assert [rank for rank, _ in ranks] == list("0123")
    assert sorted(server for _, server in ranks) == [
        str(cluster[name].node.socket) for name in ("n1", "n1", "n2", "n2")
    ]


def test_open_mpi_starts_its_ranks_on_the_jobs_hosts(cluster, submit, tmp_path):
    if not shutil.which("mpirun.openmpi"):
        pytest.skip("Open MPI is not installed: apt install openmpi-bin")
    mpirun = "mpirun.openmpi --allow-run-as-root --mca oob_tcp_if_include lo"
    job = submit(f"{mpirun} sh -c 'echo rank $OMPI_COMM_WORLD_RANK $XCE_SERVER'\n", "-n", "3", "-W", "1")
    assert ended(cluster, job) == "DONE -", (tmp_path / "out").read_text()
    ranks = dict(re.findall(r"(?m)^rank (\d) (.*)", (tmp_path / "out").read_text()))
    assert sorted(ranks) == list("012")
    assert set(ranks.values()) == {str(cluster[name].node.socket) for name in ("n1", "n2")}
