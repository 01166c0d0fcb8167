"""What an administrator does to a running cluster."""

import json
import shutil
import socket
from contextlib import closing

import pytest

from tests.fast.cluster.nats_site import Site
from tests.fast.server.helpers import job_id
from tests.slow.cluster.harness import Cluster, Machine, attempt, run
from tests.waiting import until
from xce.cluster.admin.local_node import lock_holder
from xce.cluster.admin.nats.status import survey
from xce.cluster.admin.plan import Plan
from xce.cluster.node import Node
from xce.journal import set_aside

THREE = [Machine("a", True, True), Machine("b", True, True), Machine("c", True)]


def listed(host):
    return {row["name"]: row for row in json.loads(host.run("xce", "cluster", "hosts", "--json"))}


def jobs(host):
    return host.run("bjobs", "-a", "-noheader", "-o", "jobid stat").split()


def hold(host):
    return job_id(host.run("bsub", "-H", "true"))


def diagnosis(host):
    return json.loads(host.attempt("xce", "doctor", "--json").stdout)


def start(host):
    return host.run("xce", "cluster", "start").strip()


@pytest.mark.parametrize("order", ["abc", "bac", "cba"])
def test_founders_join_in_any_order_and_each_says_who_is_awaited(tmp_path, order):
    with Cluster(tmp_path, THREE, jobs=False) as cluster:
        for joined, name in enumerate(order[:-1], 1):
            assert start(cluster[name]).endswith(f"once these have joined too: {', '.join(sorted(order[joined:]))}")
        assert not any("xce restore" in (each["fix"] or "") for each in diagnosis(cluster[order[1]]))
        assert start(cluster[order[-1]]) == f"{order[-1]} is up in the cluster test"
        cluster.await_hosts(*order)
        assert '"level": "error"' not in cluster["b"].log.read_text()


def test_a_founded_cluster_comes_back_with_a_majority(tmp_path):
    with Cluster(tmp_path, THREE, jobs=False) as cluster:
        cluster.start()
        for host in cluster.hosts.values():
            until(lambda host=host: host.node.has_met_leader)
        until(lambda: "Every copy of its stream is current" in [each["detail"] for each in diagnosis(cluster["b"])])
        for host in cluster.hosts.values():
            host.stop()
        assert start(cluster["b"]).endswith("once one of these has started too: a, c")
        assert start(cluster["c"]) == "c is up in the cluster test"


def test_a_server_whose_port_is_taken_says_so_and_does_not_start(tmp_path):
    with Cluster(tmp_path, THREE, jobs=False) as cluster:
        host = cluster["b"]
        own = Plan.read(host.folder).servers["b"]
        for address in (own, own.route):
            with socket.create_server((address.host, address.port)):
                result = host.attempt("xce", "cluster", "start")
            assert f"cannot listen at {address}: Address already in use" in result.stderr
            assert (result.returncode, lock_holder(host.node.lock)) == (1, None)


def test_a_server_waits_for_a_first_controller_that_is_no_server(tmp_path):
    founders = [Machine("first", controller=True), Machine("standby", server=True, controller=True)]
    with Cluster(tmp_path, founders) as cluster:
        standby = cluster["standby"]
        assert start(standby).endswith("once these have joined too: first")
        until(lambda: "The first controller creates it" in standby.log.read_text())
        for words in (["restore"], ["backup", "empty.db"]):
            assert "has no copy of the journal" in standby.attempt("xce", *words).stderr
        assert start(cluster["first"]) == "first is up in the cluster test"


def test_hosts_come_and_go_on_three_servers_with_no_editing(tmp_path):
    with Cluster(tmp_path, THREE, jobs=False) as cluster:
        cluster.start()
        a = cluster["a"]

        n1 = cluster.add("n1.example.org")
        assert listed(a)[n1.name]["status"] == "never_joined"
        assert "is up in the cluster test" in n1.run("xce", "cluster", "start")
        assert n1.name in n1.run("bsub", "-I", "echo $LSB_HOSTS")
        until(lambda: len(survey(n1.node, settings=False).versions) == 3)
        findings = diagnosis(a)
        assert [each for each in findings if each["status"] == "fail"] == []
        assert "Each write is synced on a, b, c" in [each["detail"] for each in findings]

        for words, cause in (
            (["add-host", n1.name, "--authority", "authority"], "already"),
            (["revoke", "c"], "Add its replacement first"),
            (["revoke", "n2"], "not in the cluster"),
        ):
            assert cause in a.attempt("xce", "cluster", *words).stderr
        assert "holds no journal" in n1.attempt("xce", "backup", "x.db").stderr

        a.run("xce", "cluster", "revoke", n1.name)
        until(lambda: not survey(n1.node, settings=False).versions)
        assert listed(a)[n1.name]["status"] == "revoked"
        assert any("revoked" in (each["fix"] or "") for each in diagnosis(n1))

        old = tmp_path / "old"
        old.mkdir(0o700)
        for name in ("node.toml", "ca.pem", "node.pem", "node.key"):
            shutil.copy(n1.folder / name, old)
        cluster.add(n1.name).run("xce", "cluster", "start")
        assert n1.name in a.run("bsub", "-I", "echo $LSB_HOSTS")
        assert not survey(Node.read(old), settings=False).versions


def test_jobs_outlive_a_stop_and_a_renewal(tmp_path):
    with Cluster(tmp_path) as cluster:
        head = cluster["head"]
        head.run("xce", "cluster", "start")
        job = job_id(head.run("bsub", "touch started; until [ -e go ]; do sleep 0.05; done"))
        until((tmp_path / "started").exists)
        head.run("xce", "cluster", "stop")
        assert (lock_holder(head.node.lock), head.nats_pid()) == (None, None)
        assert "Run 'xce cluster start'" in [each["fix"] for each in diagnosis(head)]

        head.run("xce", "cluster", "renew", "head", "--authority", cluster.authority)
        head.run("xce", "join", "head.bundle", "--dir", head.folder)
        (tmp_path / "go").touch()
        head.run("bwait", "-w", f"done({job})")


def test_a_lost_stream_is_rebuilt_and_a_backup_restored(tmp_path):
    with Cluster(tmp_path) as cluster:
        head = cluster["head"]
        head.run("xce", "cluster", "start")
        cluster.add("gone")
        first = hold(head)
        head.run("xce", "backup", "first.db")
        head.run("xce", "cluster", "revoke", "gone")
        worker = cluster.add("n1").start()
        second = hold(head)
        assert [line.partition(": Host <gone> ")[2] for line in head.run("badmin", "hhist", "gone").splitlines()] == [
            "added by administrator <root> (roles: host).",
            "revoked by administrator <root>.",
        ]
        assert "--replace" in head.attempt("xce", "restore", "first.db").stderr

        head.run("xce", "cluster", "stop")
        shutil.rmtree(head.folder / "jetstream")
        head.start()
        until(lambda: "Its stream does not exist" in [each["detail"] for each in diagnosis(head)])
        head.run("xce", "restore")
        assert jobs(worker) == [first, "PSUSP", second, "PSUSP"]

        head.run("xce", "cluster", "stop")
        set_aside(head.node.journal, None)
        head.run("xce", "cluster", "start")
        assert jobs(worker) == [first, "PSUSP", second, "PSUSP"]

        head.run("xce", "restore", "first.db", "--replace")
        assert jobs(worker) == [first, "PSUSP"]
        assert int(hold(worker)) > int(second)
        worker.run("bsub", "-K", "-m", "n1", "true")
        assert listed(head)["gone"]["status"] == "revoked"
        assert "Journal <journal.db> restored by administrator <root>" in head.run("badmin", "mbdhist")


def test_a_restore_reaches_the_standby_and_outlasts_three_lost_stores(tmp_path):
    with Cluster(tmp_path, THREE) as cluster:
        cluster.start()
        first = hold(cluster["c"])
        cluster["b"].run("xce", "backup", "first.db")
        hold(cluster["c"])
        cluster["b"].run("xce", "restore", "first.db", "--replace")
        assert jobs(cluster["c"]) == [first, "PSUSP"]
        cluster["b"].run("xce", "cluster", "stop")
        until(lambda: cluster["c"].leader() == "a")
        assert jobs(cluster["c"]) == [first, "PSUSP"]

        second = hold(cluster["c"])
        for host in cluster.hosts.values():
            host.run("xce", "cluster", "stop")
            shutil.rmtree(host.folder / "jetstream")
        for host in cluster.hosts.values():
            host.start()
        cluster["a"].run("xce", "restore")
        assert jobs(cluster["c"]) == [first, "PSUSP", second, "PSUSP"]


def test_a_new_cluster_starts_from_anothers_backup(tmp_path):
    with Cluster(tmp_path / "old") as old:
        held = hold(old.start()["head"])
        old.add("n1")
        old["head"].run("xce", "backup", tmp_path / "old.db")
    with Cluster(tmp_path / "new", init=["--from", tmp_path / "old.db"]) as new:
        assert jobs(new.start()["head"]) == [held, "PSUSP"]
        new.add("n1").start()
        new.await_hosts()


def test_a_private_cluster_moves_in_whole(tmp_path, xce_cluster):
    private = {"env": {"XCE_HOME": str(xce_cluster.home)}, "cwd": tmp_path}
    (xce_cluster.home / "xce.toml").write_text("[cluster]\nroot_jobs = true\n[queues.night]\n")
    run("xce", "config", "reload", **private)
    done = job_id(run("bsub", "-K", "-q", "night", "true", **private))
    held = job_id(run("bsub", "-H", "-q", "night", "-o", "out", "echo moved", **private))
    words = ["xce", "cluster", "init", "test", "--authority", "keys", "--from", xce_cluster.home]
    assert "xce down" in attempt(*words, **private).stderr
    run("xce", "down", **private)

    with Cluster(tmp_path / "site", init=["--from", xce_cluster.home], root_jobs=False) as cluster:
        head = cluster.start()["head"]
        assert sorted(jobs(head)) == [done, held, "DONE", "PSUSP"]
        head.run("bresume", held)
        head.run("bwait", "-w", f"done({held})")
        assert "moved" in (tmp_path / "out").read_text()
        assert int(job_id(head.run("bsub", "-q", "night", "true"))) > int(held)
    assert not (xce_cluster.home / "journal.db").exists()


def test_a_dead_server_is_replaced_by_a_new_machine(tmp_path):
    with Cluster(tmp_path, THREE, jobs=False) as cluster:
        cluster.start()
        a, b, c = cluster.hosts.values()
        held = hold(c)
        a.stop()
        shutil.rmtree(a.folder)
        worker = cluster.add("n1", through=c).start()
        c.run("xce", "cluster", "renew", "a", "--authority", cluster.authority)
        cluster.join("a").run("xce", "cluster", "start")
        until(lambda: "Every copy of its stream is current" in [each["detail"] for each in diagnosis(a)])
        until(lambda: len(survey(worker.node, settings=False).versions) == 3)

        b.stop()
        until(lambda: worker.leader() == "a")
        assert jobs(worker) == [held, "PSUSP"]


def test_a_cluster_runs_on_a_sites_own_nats(tmp_path):
    with closing(Site(tmp_path)) as site:
        words = ["--nats", site.plan.urls[0], "--nats-ca", site.head.ca]
        with Cluster(tmp_path / "guest", [Machine("c1", controller=True)], init=words) as cluster:
            site.host(cluster.authority, cluster.said)
            c1 = cluster.start()["c1"]
            n1 = cluster.add("n1")
            assert any("xce-account.conf" in (each["fix"] or "") for each in diagnosis(n1))
            site.take_account(cluster.authority)
            n1.run("xce", "cluster", "start")
            assert "n1" in c1.run("bsub", "-I", "-m", "n1", "echo $LSB_HOSTS")

            assert "reload" in c1.run("xce", "cluster", "revoke", "n1", "--authority", cluster.authority)
            site.take_account(cluster.authority)
            assert not survey(n1.node, settings=False).versions
