"""blaunch on one machine's pretend hosts. tests/slow/cluster/test_parallel.py has it across real ones."""

import os
import random
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.waiting import until
from xce.client.blaunch import parse_args
from xce.client.requests import request
from xce.client.wire import ClientError

pytestmark = pytest.mark.xce_cluster(hosts=3, slots=2, config="[cluster]\nkill_grace = 1\n")

WIDE = ("-n", "4", "-R", "span[ptile=2]", "-m", "host1 host2")


def submit(cluster, *words):
    return re.search(r"\d+", cluster.run("bsub", *words).stdout)[0]


@pytest.fixture
def inside(xce_cluster):
    """Runs blaunch as one of a running job's processes would."""
    job = submit(xce_cluster, *WIDE, 'echo "$LSB_DJOB_HOSTFILE" > draft; mv draft hosts; sleep 300')
    until(Path("hosts").exists)
    variables = {**os.environ, "LSB_JOBID": job, "LSB_DJOB_HOSTFILE": Path("hosts").read_text().strip()}
    return lambda *words, **options: xce_cluster.run("blaunch", *words, env=variables, check=False, **options)


def test_it_stands_in_for_rsh(inside, tmp_path):
    done = inside("host2", "tr a-z A-Z;", "echo", '"$PWD"', ">&2; exit 7", input="some words\n")
    assert (done.stdout, done.stderr, done.returncode) == ("SOME WORDS\n", f"{tmp_path}\n", 7)
    assert inside("host2", "-n", "cat", input="unread").stdout == ""
    assert inside("-no-shell", "host1", "echo", "$HOME;", "*").stdout == "$HOME; *\n"
    assert inside("host1", "kill -KILL $$").returncode == 137
    assert inside("host1", "no-such-program").returncode == 127
    data = random.Random(1).randbytes(5_000_000)
    assert inside("host2", "cat", input=data, text=False).stdout == data
    assert inside("host2", "head -c 3", input=data, text=False).stdout == data[:3]


def test_it_starts_a_task_for_each_name(inside):
    Path("list").write_bytes(b"\xef\xbb\xbfhost1\r\n# spare\r\n\r\nhost2\r\n")
    task = "echo $LSF_PM_TASKID $(cat); exit $((LSF_PM_TASKID - 1))"
    for hosts, count in ((["-z", "host2 host1 host2"], 3), (["-u", "list"], 2), ([], 4)):
        done = inside(*hosts, task, input="all\n")
        assert sorted(done.stdout.splitlines()) == [f"{number + 1} all" for number in range(count)]
        assert done.returncode == 1


def test_it_stays_within_the_allocation(inside, xce_cluster):
    done = inside("host3", "touch", "strayed")
    assert done.returncode == 255
    assert "host3 is not one of the hosts of job <1>: host" in done.stderr
    assert not Path("strayed").exists()
    held = submit(xce_cluster, "-H", "true")
    for job, words in ((held, "is not running"), ("99", "is not running"), ("x", "not name a job"), ("", "inside a")):
        done = xce_cluster.run("blaunch", "host1", "true", env={**os.environ, "LSB_JOBID": job}, check=False)
        assert (done.returncode, words in done.stderr) == (255, True), done


@pytest.mark.parametrize("words", [[], ["-z"], ["-x", "true"], ["-z", "", "true"], ["-u", "missing", "true"]])
def test_wrong_words_are_refused(words):
    with pytest.raises(ClientError):
        parse_args(words)


@pytest.mark.xce_cluster(
    config="""
    [hosts.a]
    slots = 1
    gpus = [{id = "0", model = "A100", mem = "40G"}]
    [hosts.b]
    slots = 1
    gpus = [{id = "0", model = "K80", mem = "1G"}, {id = "1", model = "A100", mem = "40G"}]
    """
)
def test_a_task_has_its_own_hosts_gpus(xce_cluster):
    command = "for host in a b; do blaunch $host 'echo $CUDA_VISIBLE_DEVICES'; done > gpus"
    xce_cluster.run("bsub", "-K", "-n", "2", "-gpu", "num=1:gmodel=A100", command)
    assert Path("gpus").read_text() == "0\n1\n"


def test_tasks_are_stopped_signalled_and_ended_with_their_job(xce_cluster):
    Path("task").write_text("trap 'echo >> caught' USR1; echo $$ > draft; mv draft pid; while :; do sleep 0.05; done")
    command = "trap '' USR1; env --default-signal blaunch host2 sh task & until [ -e go ]; do sleep 0.05; done"
    job = submit(xce_cluster, *WIDE, command)
    until(Path("pid").exists)
    task = psutil.Process(int(Path("pid").read_text()))
    xce_cluster.run("bkill", "-s", "USR1", job)
    until(Path("caught").exists)
    xce_cluster.run("bstop", job)
    until(lambda: task.status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP))
    xce_cluster.run("bresume", job)
    Path("go").touch()
    xce_cluster.run("bwait", "-w", f"done({job})")
    assert not task.is_running()
    assert Path("caught").read_text() == "\n"


def test_a_signal_to_blaunch_reaches_its_task(xce_cluster):
    task = "trap 'exit 9' TERM; touch ready; while :; do sleep 0.05; done"
    command = f'blaunch host2 "{task}" & until [ -e ready ]; do sleep 0.05; done; kill $!; wait $!'
    assert xce_cluster.run("bsub", "-K", *WIDE, command, check=False).returncode == 9


def test_tasks_count_against_the_memory_limit(xce_cluster):
    Path("hog.py").write_text("import time; held = b'x' * 60_000_000; time.sleep(300)")
    job = submit(xce_cluster, *WIDE, "-M", "120", f"blaunch -z 'host1 host2' {sys.executable} hog.py")
    xce_cluster.run("bwait", "-w", f"ended({job})")
    assert "TERM_MEMLIMIT" in xce_cluster.run("bjobs", "-l", job).stdout


def test_a_task_outlives_the_daemon_and_loses_no_output(xce_cluster):
    task = "seq 100000; touch half; until [ -e go ]; do sleep 0.05; done; seq 100001 300000; echo >> ran; exit 3"
    job = submit(xce_cluster, *WIDE, f"blaunch host2 '{task}' > out")
    until(Path("half").exists)
    daemon = psutil.Process(request("status")["pid"])
    daemon.send_signal(signal.SIGKILL)
    until(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE)
    Path("go").touch()
    xce_cluster.run("bwait", "-w", f"exit({job}, 3)")
    assert Path("out").read_text().split() == [str(number) for number in range(1, 300001)]
    assert Path("ran").read_text() == "\n"


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs CPUs 0 and 1")
@pytest.mark.xce_cluster(config="[hosts.a]\nslots = 2\ncores = 2\n[hosts.b]\nslots = 2\ncores = 2\n")
def test_a_task_is_pinned_as_its_own_host_says(xce_cluster):
    submit(xce_cluster, "-m", "b", "-R", "affinity[core(1)]", "touch started; sleep 300")
    until(Path("started").exists)
    command = "for host in a b; do blaunch $host grep Cpus_allowed_list /proc/self/status; done > cpus"
    xce_cluster.run("bsub", "-K", "-n", "2", "-R", "span[ptile=1] affinity[core(1)]", command)
    assert Path("cpus").read_text().split()[1::2] == ["0", "1"]
