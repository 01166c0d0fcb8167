"""Sweeps on real workers."""

import json
import signal
from collections import Counter
from contextlib import suppress

import psutil

from tests.fast.server.helpers import background
from tests.slow.cluster.harness import Cluster, Machine, _family, environment, processes_of
from tests.waiting import until

ITEMS = 600
CONFIG = '[cluster]\nkill_grace = "1s"\n[hosts."n[1-3]"]\nslots = 2\n'
# Items crawl until the faults are over, so that both find leases under way.
WORK = "echo {} $LSB_HOSTS >> runs; [ -e hurry ] || sleep 0.3; [ {} != 77 ] && echo {}"


def mapping(host, *words):
    return background("xce", "map", "-k", *words, cwd=host.cluster.folder, env=environment(**host.variables))


def runs(folder):
    """The item and the host of every start."""
    path = folder / "runs"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def kill_machine(host):
    """Its agent, launcher, shepherds and items at once, as in a power cut."""
    doomed = {each for process in processes_of(host.folder) for each in _family(process)}
    for how in (signal.SIGSTOP, signal.SIGKILL):
        for process in doomed:
            with suppress(psutil.Error):
                process.send_signal(how)
    host.stop()


def test_a_sweep_survives_a_killed_worker_and_an_owners_return(tmp_path):
    def hosts():
        return head.run("bjobs", "-noheader", "-o", "exec_host", "1")

    with Cluster(tmp_path, jobs=False, config=CONFIG) as cluster:
        head = cluster.start().first
        _, lost, desk = (cluster.add(name) for name in ("n1", "n2", "n3"))
        cluster.start()
        with mapping(head, "--items", f"1-{ITEMS}", "--", "sh", "-c", WORK) as command:
            until(lambda: all(Counter(host for _, host in runs(tmp_path))[name] >= 8 for name in ("n1", "n2", "n3")))
            kill_machine(lost)
            assert desk.run("xce", "owner", "busy").startswith("n3  busy")
            until(lambda: "n3" not in hosts())
            on_desk = sum(host == "n3" for _, host in runs(tmp_path))
            until(lambda: "pick system 1 rejected: out of touch" in head.run("xce", "why", "1"))
            assert "cpu after 0.00) busy: its owner has said so" in head.run("xce", "why", "1")
            (tmp_path / "hurry").touch()
            output, complaints = command.communicate(timeout=120)
        told = json.loads(head.attempt("xce", "map", "--attach", "1", "--json").stdout)
        lost.start()  # its new launcher buries what the old one left
        cluster.await_hosts()

    assert output.split() == [str(number) for number in range(1, ITEMS + 1) if number != 77], complaints
    assert (command.returncode, told["done"], [each["item"] for each in told["failures"]]) == (1, ITEMS - 1, ["77"])
    assert sum(host == "n3" for _, host in runs(tmp_path)) == on_desk
    starts = Counter(item for item, _ in runs(tmp_path))
    assert len(starts) == ITEMS
    assert {item for item in starts if starts[item] > 1} <= {item for item, host in runs(tmp_path) if host == "n2"}


def test_a_sweep_and_its_follower_outlive_their_leader(tmp_path):
    founders = [Machine("c1", server=True, controller=True), Machine("c2", controller=True)]
    with Cluster(tmp_path, founders, jobs=False, config="[hosts.n1]\nslots = 4") as cluster:
        for host in cluster.hosts.values():
            host.start("agent", "controller", *["server"] * (host.name == "c1"))
        cluster.await_hosts()
        worker = cluster.add("n1").start()
        cluster.await_hosts()
        (tmp_path / "list").write_text("".join(f"item{number}\n" for number in range(200)))
        with mapping(worker, "-a", "list", "--", "sh", "-c", WORK) as command:
            until(lambda: len(runs(tmp_path)) >= 8)
            cluster[worker.leader()].stop("controller", how=signal.SIGKILL)
            (tmp_path / "hurry").touch()
            assert command.communicate(timeout=120) == ((tmp_path / "list").read_text(), "")
    assert len(runs(tmp_path)) == 200
