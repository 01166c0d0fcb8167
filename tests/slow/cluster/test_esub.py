"""An esub on a shared cluster: whom it runs as, and a failover while it runs."""

from concurrent.futures import ThreadPoolExecutor

from tests.slow.cluster import accounts
from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until

ESUB = """#!/bin/sh
echo "$(id -un) $XCE_SERVER" >> runs
until [ -e go ]; do sleep 0.05; done
echo LSB_SUB_PROJECT_NAME=site >> $LSB_SUB_MODIFY_FILE
"""


def test_an_esub_runs_once_as_the_user_through_a_failover():
    with accounts.site() as site:
        ann = site.user("ann")
        for name in ("etc", "cluster"):
            (site.folder / name).mkdir()
            (site.folder / name).chmod(0o755)
        (site.folder / "etc/esub.site").write_text(ESUB)
        (site.folder / "etc/esub.site").chmod(0o755)
        config = f'[cluster]\nserver_dir = "{site.folder}/etc"\nesub_method = ["site"]\n'
        founders = [Machine("bus", server=True), Machine("a", controller=True), Machine("b", controller=True)]
        with Cluster(site.folder / "cluster", founders, config=config) as cluster, ThreadPoolExecutor() as pool:
            cluster.start().await_hosts()
            leader = cluster[cluster.first.leader()]
            other = cluster["b" if leader.name == "a" else "a"]
            ann.variables |= other.variables
            reply = pool.submit(ann.run, "bsub", "-H", "true")
            until((ann.home / "runs").exists)
            leader.stop()
            (ann.home / "go").touch()
            assert reply.result().count("is submitted") == 1
            assert ann.run("bjobs", "-noheader", "-o", "project esub") == "site site\n"
            assert (ann.home / "runs").read_text() == f"{ann.name} {other.variables['XCE_SERVER']}\n"
            assert f"{site.folder}/etc: esub.site" in other.attempt("xce", "doctor").stdout
            assert f"{site.folder}/etc: esub.site" in other.run("xce", "config", "check")
