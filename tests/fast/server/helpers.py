"""What the end-to-end tests share. Commands find their cluster through the environment, as a user's do."""

import glob
import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager

from tests.waiting import until
from xce.client.requests import request
from xce.client.stop import is_running


def attempt(*words, **options):
    no_input = {} if "input" in options else {"stdin": subprocess.DEVNULL}
    return subprocess.run(words, **{"capture_output": True, "text": True, "timeout": 120, **no_input, **options})


def run(*words, **options):
    result = attempt(*words, **options)
    assert result.returncode == 0, result
    return result.stdout


@contextmanager
def background(*words, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, **{**pipes, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


def job_id(reply):
    return re.match(r"Job <(\d+)> is submitted", reply)[1]


def bsub(*words, **options):
    return job_id(run("bsub", *words, **options))


def finish(*jobs):
    run("bwait", "-w", " && ".join(f"ended({job})" for job in jobs))


def field(name, *jobs):
    return run("bjobs", "-a", "-noheader", "-o", name, *jobs).split()


def described(job):
    """`bjobs -l`, with its wrapped lines joined."""
    return re.sub(r"\n {21}", "", run("bjobs", "-l", job))


def status():
    return json.loads(run("xce", "status", "--json"))


def gated(name, then="true"):
    """A command that creates NAME.started, and goes on when the test creates NAME."""
    return f"echo $$ >> {name}.started; until [ -e {name} ]; do sleep 0.02; done; {then}"


def started(name):
    """The pid of a gated job's shell, once it runs."""
    until(lambda: os.path.exists(f"{name}.started") and os.path.getsize(f"{name}.started"))
    with open(f"{name}.started") as file:
        return int(file.readline())


def release(name):
    open(name, "w").close()


def kill(pid):
    """Return once the process has closed its files, which it may not have while only its first thread is a zombie."""
    os.kill(pid, signal.SIGKILL)
    until(lambda: not is_running(pid) and len(glob.glob(f"/proc/{pid}/task/*")) <= 1)


def crash():
    kill(request("options")["pid"])
