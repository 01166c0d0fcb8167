"""What the benchmarks share: running and timing commands, and a private cluster in a folder of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path

SLOTS = 16
BIN = Path(sys.executable).parent
XCE = BIN / "xce"


def run(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def timed(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def seconds(*words, **options):
    return timed(run, *words, **options)


def bsub(*words):
    return int(run(BIN / "bsub", *words).split("<")[1].split(">")[0])


def bwait(job, test="done"):
    run(BIN / "bwait", "-w", f"{test}({job})")


def status():
    return json.loads(run(XCE, "status", "--json"))


def machine():
    return f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}"


def add_folder_option(parser):
    parser.add_argument("--folder", default="/var/tmp", help="where the journal goes: on a disk, not in memory")


@contextmanager
def private_cluster(parent, config=None):
    """It has `config`, or else SLOTS slots. The current folder and the environment lead to it meanwhile."""
    with tempfile.TemporaryDirectory(dir=parent) as folder, chdir(folder):
        home = Path(folder, "cluster").absolute()
        os.environ["XCE_HOME"] = str(home)
        os.environ.pop("XCE_SERVER", None)
        if config:
            Path("xce.toml").write_text(config)
        run(XCE, "up", *(("--config", "xce.toml") if config else ("--slots", str(SLOTS))))
        try:
            yield home
        finally:
            run(XCE, "down", "--kill")
