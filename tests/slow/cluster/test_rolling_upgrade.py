"""A busy cluster of the previous release is upgraded one machine at a time."""

import json
import re
import shutil
import site
import threading
import venv
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.fast.server.helpers import job_id
from tests.slow.cluster import harness
from tests.slow.cluster.harness import Cluster, Machine, attempt, run
from tests.slow.cluster.test_monitoring import shows
from tests.waiting import until
from xce.util.version import __version__

CHECKOUT = Path(__file__).parents[3]
OLD_COMMIT, OLD = "8077eb8", "0.1.0"
CONTROLLERS = ("c1", "c2", "c3")
# Long enough for a restart on a loaded machine, so that no job is rerun for that.
TIMING = {"heartbeat": 0.5, "leader_lease": 8, "host_lease": 120}


@pytest.fixture
def old_commands(tmp_path_factory):
    """The bin folder of an environment with the previous release, and with this one's libraries."""
    if not shutil.which("git") or attempt("git", "-C", CHECKOUT, "cat-file", "-e", OLD_COMMIT).returncode:
        pytest.xfail(f"needs the git history, with commit {OLD_COMMIT}")
    folder = tmp_path_factory.mktemp("old")
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    run("git", "-C", CHECKOUT, "archive", "-o", folder / "xce.tar", f"{OLD_COMMIT}:src")
    run("tar", "-xf", folder / "xce.tar", "-C", packages)
    (packages / f"xce-{OLD}.dist-info").mkdir()
    (packages / f"xce-{OLD}.dist-info/METADATA").write_text(f"Name: xce\nVersion: {OLD}\n")
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    scripts = {"xce": "from xce.cli import main; raise SystemExit(main())"}
    for name in ("bsub", "bjobs", "bwait", "bpeek", "blaunch"):
        scripts[name] = f"from xce.client.command import main; main({name!r})"
    for name, script in scripts.items():
        (folder / "bin" / name).write_text(f"#!{folder}/bin/python\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
    run(folder / "bin/python", "-m", "compileall", "-q", packages / "xce")
    (folder / "bin/nats-server").symlink_to(harness.require_nats())
    return folder / "bin"


def upgrade(host):
    host.stop()
    host.commands = None
    host.start().cluster.await_hosts()


def versions(host):
    return {row["name"]: row["version"] for row in json.loads(host.run("xce", "cluster", "hosts", "--json"))}


@contextmanager
def submitting(cluster, hosts):
    """Keep submitting short jobs, each of which notes that it ran. Yields the ids of those that were accepted."""
    accepted, stopping = [], threading.Event()

    def submit():
        while not stopping.wait(0.2):
            for name in hosts:
                reply = cluster[name].attempt("bsub", "-r", "echo $LSB_JOBID >>ran; sleep 1")
                accepted.extend(re.findall(r"Job <(\d+)> is submitted", reply.stdout))

    with ThreadPoolExecutor(1) as thread:
        submitter = thread.submit(submit)
        try:
            yield accepted
        finally:
            stopping.set()
        submitter.result()


@pytest.mark.timeout(600)
def test_no_job_is_lost_or_run_twice_or_run_without_what_it_asked_for(tmp_path, old_commands):
    founders = [Machine(name, server=True, controller=True) for name in CONTROLLERS]
    config = '[hosts."n[1-2]"]\nslots = 16\n'
    with Cluster(tmp_path, founders, jobs=False, config=config, timing=TIMING, commands=old_commands) as cluster:
        cluster.start()
        n1, n2 = cluster.add("n1"), cluster.add("n2")
        cluster.start()
        gated = "echo $LSB_JOBID >>ran; echo waiting; until [ -e go ]; do sleep 0.2; done"
        long = [job_id(n2.run("bsub", "-r", "-m", name, gated)) for name in ("n1", "n2")]
        with submitting(cluster, ("n1", "n2")) as short:
            # A host goes first, and then the leader. Controllers of the old release lead for as long as one is left.
            upgrade(n1)
            upgrade(first := cluster[until(n2.leader)])
            mixed = dict.fromkeys(cluster.hosts, OLD) | {"n1": __version__, first.name: __version__}
            assert versions(n1) == mixed
            assert n1.run("bsub", "-I", "-m", "n2", "echo across").endswith("across\n")
            second, last = (cluster[name] for name in CONTROLLERS if name != first.name)
            upgrade(second)
            assert until(n2.leader) == last.name

            # Once an upgraded controller has led, an old one says why it cannot.
            last.stop()
            until(lambda: n2.leader() in (first.name, second.name))
            shows(first, journal_quorum=1, journal_replicas=3, journal_current_replicas=2)
            last.start()
            until(lambda: "Upgrade this one" in (n2.roster().get(last.name, {}).get("problem") or ""))
            upgrade(last)
            until(lambda: n2.roster()[last.name]["problem"] is None)

            # The old host serves its users and runs their jobs, but for those that need more.
            findings = json.loads(first.attempt("xce", "doctor", "--json").stdout)
            assert f"{OLD} runs on n2;" in next(each["detail"] for each in findings if each["check"] == "version")
            assert n2.run("bpeek", long[1]).endswith("waiting\n")
            assert n2.run("bsub", "-I", "-m", "n2", "echo old").endswith("old\n")
            limited = job_id(n2.run("bsub", "-m", "n2", "-F", "64", "echo $LSB_JOBID >>ran; ulimit -f >limit"))
            assert f"XCE {OLD} does not support -F" in n1.run("xce", "why", limited)
            (hooks := tmp_path / "hooks").mkdir()
            path = first.node.config_file
            path.write_text(path.read_text().replace("[cluster]\n", f'[cluster]\nserver_dir = "{hooks}"\n'))
            first.run("badmin", "reconfig")
            assert "Host n2 must be upgraded" in n2.attempt("bsub", "true").stderr
            upgrade(n2)
            assert set(versions(n2).values()) == {__version__}

            # The copy that was behind has everything.
            for host in (first, second):
                host.stop()
                host.start("server")
            until(lambda: n2.leader() == last.name)
        (tmp_path / "go").touch()
        jobs = [*long, *short, limited]
        n1.run("bwait", "-w", " && ".join(f"ended({job})" for job in jobs))
        assert n1.run("bjobs", "-noheader", "-o", "stat", *jobs).split() == ["DONE"] * len(jobs)
        runs = Counter((tmp_path / "ran").read_text().split())
        assert set(runs.values()) == {1} and runs.keys() >= set(jobs) and len(short) > 10
        assert (tmp_path / "limit").read_text() == "128\n"  # in blocks of 512 bytes
        assert "became the leader" in n1.run("badmin", "mbdhist")
