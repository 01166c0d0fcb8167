"""Jobs and commands across hosts, and hosts that come and go."""

import base64
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.fast.server.helpers import job_id
from tests.slow.cluster.harness import Cluster, Machine, environment, with_root_jobs
from tests.waiting import until
from xce.cluster.admin.local_node import ask, lock_holder
from xce.journal import set_aside
from xce.model.errors import XceError
from xce.worker.probes.hardware import probe_host

THREE = [Machine("s", server=True), Machine("a", controller=True), Machine("b", controller=True)]
CONFIG = """
[cluster]
kill_grace = "1s"
[resources]
seats = { shared = 10 }
scratch = { type = "number" }
fast = { type = "boolean" }
[hosts."n[1-2]"]
slots = 2
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("hosts"), jobs=False, config=CONFIG) as cluster:
        cluster.start()
        for name in ("n1", "n2"):
            cluster.add(name)
        (cluster["n2"].folder / "report").touch()
        cluster["n2"].configure(report_script="cat report")
        yield cluster.start()


def submit(host, *words, **options):
    return job_id(host.run("bsub", *words, **options))


def field(host, name, job):
    return host.run("bjobs", "-a", "-noheader", "-o", name, job).strip()


def status(host, name):
    return host.run("bhosts", "-w", name).splitlines()[1].split()[1]


def gated(cluster, name):
    """A command that notes each start, and runs until its gate is opened."""
    gate = cluster.folder / name
    return f"echo $LSB_HOSTS >> {gate}.starts; until [ -e {gate} ]; do sleep 0.1; done"


def starts(cluster, name):
    path = cluster.folder / f"{name}.starts"
    return path.read_text().split() if path.exists() else []


@contextmanager
def background(host, *words, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen(words, env=environment(**host.variables), cwd=host.cluster.folder, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_job_from_one_host_runs_on_another_and_its_output_is_read_from_a_third(cluster):
    script = f"# {'x' * 2_000_000}\n{random.Random(1).randbytes(900_000).hex():#>1800001}\necho $LSB_HOSTS $GREETING"
    job = submit(cluster["n1"], "-K", "-m", "n2", input=script, env={"GREETING": "hello"})
    assert field(cluster["head"], "stat from_host exec_host", job).split() == ["DONE", "n1", "n2"]
    assert cluster["head"].run("bpeek", job).endswith("n2 hello\n")


def test_the_cluster_goes_by_its_name_and_its_leaders(cluster):
    assert cluster["n1"].run("lsid").endswith("My cluster name is test\nMy master name is head\n")


def test_a_preview_reads_the_new_file_with_the_clusters_own_hosts(cluster):
    submit(cluster["n1"], "-K", "-m", "n2", "true")
    new, queue = cluster.folder / "new.toml", with_root_jobs('[queues.normal]\nhosts = ["n1", "n2"]\n')
    new.write_text(f'{queue}[hosts."n[1-2]"]\nslots = 3\n')
    rows = [line.split() for line in cluster["n1"].run("xce", "config", "preview", "new.toml").splitlines()]
    assert ["Slots", "4", "6"] in rows
    new.write_text(queue)
    assert "n2" in cluster["n1"].run("xce", "sim", "shell", "--live", "--config", "new.toml", input="bhosts\n")


def test_each_hosts_load_arrives(cluster):
    until(lambda: all(member["clock_offset"] is not None for member in cluster["head"].roster().values()))
    assert "cannot be read" not in cluster["head"].log.read_text()


def test_an_interactive_job_passes_everything_through(cluster):
    data = random.Random(1).randbytes(3_000_000)
    result = cluster["n1"].attempt("bsub", "-I", "-m", "n2", "cat; echo oops >&2; exit 7", input=data, text=False)
    assert (result.returncode, result.stdout.split(b"\n", 1)[1] == data) == (7, True)
    assert b"oops\n" in result.stderr


def test_a_job_can_submit_jobs_and_find_lsf_conf(cluster):
    output = cluster["n1"].run("bsub", "-I", "-m", "n2", "cat $LSF_ENVDIR/lsf.conf; bsub -K true")
    assert f"LSF_CONFDIR={cluster['n2'].folder}" in output
    assert output.count("is submitted") == 2


def test_a_dying_client_takes_its_job_along_even_if_its_input_is_backed_up(cluster):
    words = ("bsub", "-I", "-m", "n2", gated(cluster, "client"))
    with open("/dev/zero", "rb") as endless, background(cluster["n1"], *words, stdin=endless) as client:
        job = job_id(client.stdout.readline().decode())
        until(lambda: starts(cluster, "client"))
    until(lambda: field(cluster["n1"], "stat", job) == "EXIT")


def test_output_is_followed_to_the_jobs_end(cluster):
    job = submit(cluster["n1"], "-m", "n2", f"echo first; {gated(cluster, 'peek')}; echo last")
    until(lambda: starts(cluster, "peek"))
    with background(cluster["n1"], "bpeek", "-f", job) as reader:
        until(lambda: reader.stdout.readline() == b"first\n")
        (cluster.folder / "peek").touch()
        assert (reader.stdout.read(), reader.wait()) == (b"last\n", 0)


def test_a_sites_script_adds_resources(cluster):
    head, report = cluster["head"], cluster["n2"].folder / "report"
    report.write_bytes(b"\xef\xbb\xbfseats 1\r\nscratch = 40\r\nfast yes\r\nunheard_of 3\r\n")
    until(lambda: head.run("bhosts", "-s").split()[-3] == "1")
    job = submit(head, "-R", "select[fast] rusage[seats=2:scratch=30]", "true")
    assert "seats" in head.run("bjobs", "-p", job)
    report.write_text("seats 10\nscratch 40\nfast yes\n")
    head.run("bwait", "-w", f"done({job})")
    assert field(head, "exec_host", job) == "n2"
    assert "'unheard_of'" in head.log.read_text()


def test_a_host_drains_stops_and_rejoins_with_its_results(cluster):
    head, host = cluster["head"], cluster["n1"]
    running = submit(head, "-m", "n1", f"{gated(cluster, 'drain')}; exit 3")
    until(lambda: starts(cluster, "drain"))
    head.run("badmin", "hclose", "n1")
    waiting = submit(head, "-m", "n1", "true")
    host.stop()
    assert status(head, "n1") == "unavail"
    assert "out of touch" in head.run("bjobs", "-p", waiting) + head.run("xce", "why", waiting)
    assert "does not answer" in head.attempt("bpeek", running).stderr
    (cluster.folder / "drain").touch()
    until(lambda: field(head, "stat", running) == "UNKWN")

    host.start()
    head.run("bwait", "-w", f"exit({running}, 3)")
    assert (status(head, "n1"), field(head, "stat", waiting)) == ("closed_Adm", "PEND")
    head.run("badmin", "hopen", "n1")
    head.run("bwait", "-w", f"done({waiting})")
    assert starts(cluster, "drain") == ["n1"]


def test_a_job_that_is_killed_on_a_lost_host_ends_and_is_ended_there_on_its_return(cluster):
    head, host = cluster["head"], cluster["n1"]
    job = submit(head, "-m", "n1", f"trap 'touch {cluster.folder}/told; exit' INT TERM; {gated(cluster, 'stray')}")
    until(lambda: starts(cluster, "stray"))
    with background(head, "bpeek", "-f", job) as reader:
        assert reader.stdout.readline() == b"<< output from stdout >>\n"
        host.stop(how=signal.SIGKILL)
        assert b"Host n1 does not answer" in reader.stderr.readline()
    until(lambda: field(head, "stat", job) == "UNKWN")
    head.run("bkill", job)
    head.run("bwait", "-w", f"exit({job})")
    assert not (cluster.folder / "told").exists()
    host.start()
    cluster.await_hosts()
    assert (cluster.folder / "told").exists()


def test_a_host_on_which_jobs_cannot_start_is_quarantined_until_it_is_opened(cluster):
    head, spool = cluster["head"], cluster["n1"].folder / "spool"
    mistaken = submit(head, "-J", "mistaken[1-8]", "-m", "n1", "-cwd", "/nowhere", "true")
    head.run("bwait", "-w", f"ended({mistaken})")
    assert status(head, "n1") == "ok"

    shutil.rmtree(spool, ignore_errors=True)
    spool.write_text("not a folder")
    array = submit(head, "-J", "array[1-30]", "-m", "n1", "true")
    until(lambda: status(head, "n1") == "closed_Fail")
    assert "5 jobs in a row failed to start" in head.run("bhosts", "-l", "n1")
    assert "It is quarantined: 5 jobs" in head.run("xce", "cluster", "hosts")
    spool.unlink()
    head.run("badmin", "hopen", "n1")
    head.run("bwait", "-w", f"ended({array})")
    assert field(head, "stat", array).split().count("DONE") >= 23


def test_a_host_of_another_protocol_is_refused_and_told_why(cluster):
    host = cluster.add("old")
    boot = "import runpy, xce.cluster.transport.messages as m; m.VERSION, m.PROTOCOL = '0.0.9', 0; "
    boot += "runpy.run_module('xce.cluster', {}, '__main__')"
    with background(host, sys.executable, "-c", boot, host.folder, "agent"):
        until(lambda: cluster["head"].roster()["old"]["status"] == "refused")
        assert "The host has XCE 0.0.9" in host.attempt("bjobs").stderr
        assert "The host has XCE 0.0.9" in cluster["head"].run("bhosts", "-l", "old")


def test_a_table_that_does_not_fit_its_host_keeps_out_that_host_alone(cluster):
    head = cluster["head"]
    if probe_host().slots < 2:
        pytest.xfail("the table fits a machine with one core")
    head.node.config_file.write_text(f"{head.node.config_file.read_text()}[hosts.odd]\nthreads = 8192\n")
    head.run("badmin", "reconfig")
    cluster.add("odd").start()
    until(lambda: "hardware threads" in head.run("bhosts", "-l", "odd"))
    head.run("bsub", "-K", "true")
    assert "Stepping down" not in head.log.read_text()
    cluster["odd"].stop()


def test_a_revoked_hosts_jobs_are_given_up_and_a_rerunnable_one_moves(cluster):
    head, host = cluster["head"], cluster.add("doomed").start()
    cluster.await_hosts("doomed")
    head.run("badmin", "hclose", "n1", "n2")
    once = submit(head, gated(cluster, "once"))
    until(lambda: starts(cluster, "once"))
    again = submit(head, "-r", gated(cluster, "again"))
    until(lambda: starts(cluster, "again"))
    head.run("badmin", "hopen", "n1", "n2")
    with pytest.raises(XceError, match="no host 'domed'; did you mean doomed"):
        ask(head.node, "revoke_host", host="domed")
    ask(head.node, "revoke_host", host="doomed")
    assert "TERM_ZOMBIE" in field(head, "exit_reason", once)
    until(lambda: len(starts(cluster, "again")) == 2)
    (cluster.folder / "again").touch()
    head.run("bwait", "-w", f"done({again})")
    assert "doomed" not in head.run("bhosts")
    assert "Host doomed is not in the cluster" in head.attempt("bpeek", once).stderr
    host.stop()


def test_a_second_machine_with_the_same_certificate_is_refused(cluster):
    twin = cluster.folder / "twin"
    twin.mkdir()
    for name in ("node.toml", "ca.pem", "node.pem", "node.key"):
        shutil.copy(cluster["n1"].folder / name, twin)
    job = submit(cluster["head"], "-m", "n1", gated(cluster, "twin-gate"))
    with background(cluster["n1"], sys.executable, "-m", "xce.cluster", twin, "agent") as agent:
        until(lambda: b"same certificate" in agent.stderr.readline())
    (cluster.folder / "twin-gate").touch()
    cluster["head"].run("bwait", "-w", f"done({job})")


def test_the_configuration_is_edited_on_either_controller_and_outlives_a_failover(tmp_path):
    with Cluster(tmp_path, THREE) as cluster:
        cluster.start()
        user, leader = cluster["s"], cluster[cluster["s"].leader()]
        standby = cluster["b" if leader.name == "a" else "a"]
        standby.node.config_file.write_text("[queues.night\n")
        assert f"{standby.name}:xce.toml" in user.attempt("badmin", "reconfig").stderr
        assert f"{standby.name}:xce.toml" in user.attempt("badmin", "ckconfig").stderr
        standby.node.config_file.write_text(night := with_root_jobs("[queues.night]\n"))
        assert "No errors found" in user.run("badmin", "ckconfig")
        assert "night" not in user.run("bqueues")
        leader.node.config_file.write_text("[queues.day]\n")
        assert "edited differently" in user.attempt("badmin", "reconfig").stderr
        leader.node.config_file.unlink()
        user.run("badmin", "reconfig")
        assert leader.node.config_file.read_text() == night
        assert "has not been edited on a or b" in user.attempt("badmin", "reconfig").stderr
        assert user.run("xce", "config", "reload").startswith("Nothing has changed")

        job = submit(user, "-m", "s", gated(cluster, "gate"))
        with background(user, "bwait", "-w", f"done({job})") as waiting:
            until(lambda: starts(cluster, "gate"))
            os.kill(lock_holder(leader.folder / "controller.lock"), signal.SIGSTOP)
            assert ask(user.node, "status")["leader"] == standby.name  # it was put to the frozen one first
            (cluster.folder / "gate").touch()
            assert waiting.wait(60) == 0
        assert field(user, "queue", job) == "night"


def test_a_controller_that_lost_its_disk_starts_from_a_snapshot_and_can_lead(tmp_path):
    with Cluster(tmp_path, THREE) as cluster:
        cluster.start()
        user, leader = cluster["s"], cluster[cluster["s"].leader()]
        standby = cluster["b" if leader.name == "a" else "a"]
        standby.stop()
        set_aside(standby.node.journal, None)
        padding = (base64.b64encode(random.Random(n).randbytes(9_000_000)).decode() for n in range(4))
        jobs = [submit(user, "-H", "-m", "s", input=f"echo kept\nexit\n{each}") for each in padding]
        until(lambda: "Took a snapshot" in leader.log.read_text())
        jobs.append(submit(user, "-H", "-m", "s", "echo kept"))
        standby.start()
        leader.stop()
        user.run("bjobs")
        user.run("bresume", *jobs)
        user.run("bwait", "-w", " && ".join(f"done({job})" for job in jobs))
        assert all(user.run("bpeek", job).endswith("kept\n") for job in jobs)
