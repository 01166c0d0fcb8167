"""battach on one machine's pretend hosts. tests/slow/cluster/test_parallel.py has it across real ones."""

import os
import re
import select
import signal
import subprocess
import termios
from pathlib import Path

import psutil
import pytest

from tests.waiting import until

pytestmark = pytest.mark.xce_cluster(hosts=3, slots=2, config="[cluster]\nkill_grace = 1\n")


@pytest.fixture
def job(xce_cluster):
    Path("work").mkdir()
    words = ("-n", "4", "-m", "host1 host2", "-cwd", "work", "-env", "all, COLOUR=red")
    reply = xce_cluster.run("bsub", *words, "cat /proc/self/cgroup > draft; mv draft cgroup; sleep 300")
    until(Path("work/cgroup").exists)
    return re.search(r"\d+", reply.stdout)[0]


class Terminal:
    """battach on a pseudo-terminal."""

    def __init__(self, *words):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (31, 101))
        self.modes = termios.tcgetattr(self.slave)
        self.process = subprocess.Popen(["battach", *words], stdin=self.slave, stdout=self.slave, stderr=self.slave)

    def ask(self, line, pattern):
        until(lambda: termios.tcgetattr(self.slave) != self.modes)
        os.write(self.master, line.encode())
        seen = ""
        while not (match := re.search(pattern, seen)):
            assert select.select([self.master], [], [], 20)[0], seen
            seen += os.read(self.master, 4096).decode()
        return match


@pytest.fixture
def terminal(job):
    opened = Terminal(job)
    yield opened
    opened.process.kill()
    opened.process.wait()
    os.close(opened.master)
    os.close(opened.slave)


@pytest.mark.parametrize("host", [(), ("-m", "host2")])
def test_the_shell_has_the_jobs_directory_environment_and_cgroup(xce_cluster, job, host):
    script = 'echo "$LSB_JOBID $COLOUR $(pwd)"; cat /proc/self/cgroup; exit 7'
    done = xce_cluster.run("battach", *host, job, input=script, check=False)
    expected = f"{job} red {Path('work').absolute()}\n" + Path("work/cgroup").read_text()
    assert (done.stdout, done.returncode) == (expected, 7)


def test_the_shell_can_be_chosen(xce_cluster, job):
    variables = {**os.environ, "LSB_BATTACH_DEFAULT_SHELL": "/bin/cat"}
    assert xce_cluster.run("battach", job, input="echo $0", env=variables).stdout == "echo $0"
    assert xce_cluster.run("battach", "-L", "/bin/bash", job, input="echo $0", env=variables).stdout == "/bin/bash\n"


def test_refusals_name_the_cause(xce_cluster, job):
    held = re.search(r"\d+", xce_cluster.run("bsub", "-H", "-J", "a[1-3]", "true").stdout)[0]
    for words, cause in {
        ("-m", "host3", job): "host3 is not one of the hosts",
        ("-L", "/no/shell", job): "Cannot run /no/shell",
        ("-L", "bash", job): "absolute path",
        ("99",): "Job <99> is not running",
        (held,): "name one element",
        (f"{held}[2]",): "is not running",
        ("x",): "Illegal job ID",
        (job, "-m"): "-m needs a value",
        (): "Give one job ID",
    }.items():
        done = xce_cluster.run("battach", *words, input="", check=False)
        assert (done.returncode, cause in done.stderr) == (255, True), done


def test_a_terminal_has_its_size_and_ctrl_c_and_ends_with_its_shell(terminal):
    terminal.ask("stty size\n", "31 101")
    termios.tcsetwinsize(terminal.slave, (40, 90))
    terminal.process.send_signal(signal.SIGWINCH)
    terminal.ask('until [ "$(stty size)" = "40 90" ]; do sleep 0.05; done; echo size$((1+1))\n', "size2")
    terminal.ask("sh -c 'echo ready$((1+1)); exec sleep 200'\n", "ready2")
    terminal.ask("\x03", r"\^C")
    terminal.ask("sleep 200 &\necho last$((1+1)); exit 3\n", "last2")
    assert terminal.process.wait(20) == 3
    assert termios.tcgetattr(terminal.slave) == terminal.modes


@pytest.mark.parametrize("ended", ["job", "battach"])
def test_the_shell_does_not_outlive_the_job_or_battach(xce_cluster, job, terminal, ended):
    pid = int(terminal.ask("echo pid$$.\n", r"pid(\d+)\.")[1])
    xce_cluster.run("bkill", job) if ended == "job" else terminal.process.terminate()
    assert terminal.process.wait(20) != 0
    until(lambda: not psutil.pid_exists(pid))
