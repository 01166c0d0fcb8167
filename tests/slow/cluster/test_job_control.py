"""battach, brun and bkill -r on a real cluster."""

import re

import psutil
import pytest

from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until

CONFIG = "[cluster]\nkill_grace = 1\n[hosts.n1]\nslots = 1\n[hosts.n2]\nslots = 1\n"


@pytest.fixture(scope="module")
def login(tmp_path_factory):
    founders = [Machine("a", server=True, controller=True)]
    with Cluster(tmp_path_factory.mktemp("control"), founders, jobs=False, config=CONFIG) as cluster:
        cluster["a"].start("agent", "controller", "server")
        cluster.await_hosts()
        for name in ("n1", "n2"):
            cluster.add(name).start("agent")
        cluster.await_hosts()
        yield cluster["a"]


def test_battach_reaches_each_host_and_bkill_r_ends_a_forced_job(login, tmp_path):
    def submit(*words):
        return re.search(r"\d+", login.run("bsub", *words, cwd=tmp_path))[0]

    wide = submit("-n", "2", "-env", "all, COLOUR=red", "touch started; sleep 300")
    until((tmp_path / "started").exists)
    script = 'echo "$LSB_JOBID $COLOUR $(pwd) $XCE_SERVER"'
    answers = [login.run("battach", "-m", host, wide, input=script).split() for host in ("n1", "n2")]
    assert answers[0][:3] == answers[1][:3] == [wide, "red", str(tmp_path)]
    assert answers[0][3] != answers[1][3]

    forced = submit("trap '' INT TERM; echo $$ > draft; mv draft pid; sleep 300")
    login.run("brun", "-m", "n2", forced)
    until((tmp_path / "pid").exists)
    login.run("bkill", "-r", forced, wide)
    assert login.run("bjobs", "-noheader", "-o", "stat", wide, forced).split() == ["EXIT", "EXIT"]
    until(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))
    login.run("bsub", "-K", "-n", "2", "true", cwd=tmp_path)
