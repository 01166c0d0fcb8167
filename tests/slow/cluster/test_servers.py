"""A cluster grows from one server to three, and one of them is replaced, while jobs are submitted."""

import threading
from contextlib import contextmanager

from tests.fast.server.helpers import job_id
from tests.slow.cluster.harness import Cluster, free_port, run
from tests.waiting import until
from xce.cluster.admin.plan import Plan


@contextmanager
def submitting(host):
    """Yields the ids that bsub has acknowledged, while it is run again and again."""
    acknowledged, done = [], threading.Event()

    def submit():
        while not done.wait(0.3):
            if (result := host.attempt("bsub", "-H", "true")).returncode == 0:
                acknowledged.append(job_id(result.stdout))

    (thread := threading.Thread(target=submit)).start()
    try:
        yield acknowledged
    finally:
        done.set()
        thread.join()


def await_more(acknowledged):
    count = len(acknowledged)
    until(lambda: len(acknowledged) > count + 1, 120)


def test_one_server_becomes_three_and_is_then_replaced_with_no_job_lost(tmp_path):
    with Cluster(tmp_path, jobs=False, timing={"heartbeat": 0.5, "leader_lease": 3}) as cluster:
        head, keys = cluster.start()["head"], ("--authority", cluster.authority)
        host = cluster.add("n1").start()
        cluster.await_hosts()
        running = job_id(host.run("bsub", "until [ -e go ]; do sleep 0.1; done"))
        until(lambda: "RUN" in host.run("bjobs", running))

        def add(name, through):
            address = f"{name}=127.0.0.1:{free_port()}"
            return through.attempt("xce", "cluster", "add-server", address, "--no-jobs", *keys)

        def move():
            return head.attempt("xce", "join", "head.bundle", "--dir", head.folder, "--no-start")

        with submitting(host) as acknowledged:
            assert "until you add a third" in add("b", head).stdout
            b = cluster.join("b").start()
            assert "Join head last" in add("c", head).stdout
            assert "Join them first" in move().stderr
            cluster.join("c").start()
            cluster.await_hosts()
            await_more(acknowledged)
            assert move().returncode == 0
            head.start()
            await_more(acknowledged)
            for each in cluster.hosts.values():
                until(lambda each=each: len(each.node.settings.servers) == 3)
            assert "Journal <journal.db> moved to three servers" in until(lambda: host.attempt("badmin", "hist").stdout)

            head.stop()
            await_more(acknowledged)
            assert "Add its replacement first" in b.attempt("xce", "cluster", "revoke", "head", *keys).stderr
            assert add("d", b).returncode == 0
            assert "one at a time" in add("e", b).stderr
            cluster.join("d").start()
            cluster.await_hosts()
            assert "head is revoked" in b.run("xce", "cluster", "revoke", "head", *keys)
            until(lambda: list(Plan.read(host.folder).servers) == ["b", "c", "d"])
            b.stop()  # so that there is a majority only if d has the streams
            await_more(acknowledged)

        (tmp_path / "go").touch()
        until(lambda: "DONE" in host.attempt("bjobs", running).stdout)
        assert len(set(acknowledged)) == len(acknowledged)
        assert set(acknowledged) <= set(host.run("bjobs", "-noheader", "-o", "jobid").split())
        assert host.roster()["head"]["status"] == "revoked"
        run("xce", "cluster", "renew", "d", *keys, cwd=tmp_path)
