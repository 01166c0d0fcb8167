"""UNIX groups on a shared cluster, with real accounts."""

import signal
import subprocess

from tests.slow.cluster import accounts
from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until


def test_members_are_found_and_a_new_leader_has_them():
    with accounts.site() as site:
        lab = site.group("lab")
        ann, bob, eve = site.user("ann", lab), site.user("bob"), site.user("eve")
        # bob's own group is his primary one, so its entry does not list him.
        config = f'[groups.lab]\nunix_groups = ["{lab}", "{bob.name}"]\n[queues.normal]\nusers = ["lab"]\n'
        founders = [Machine("hub", server=True), Machine("c1", controller=True), Machine("c2", controller=True)]
        (site.folder / "cluster").mkdir()
        (site.folder / "cluster").chmod(0o755)
        with Cluster(site.folder / "cluster", founders, config=config, root_jobs=False) as cluster:
            hub = cluster.start()["hub"]
            leader = until(hub.leader)
            standby = cluster["c2" if leader == "c1" else "c1"]
            for user in (ann, bob, eve):
                user.variables |= standby.variables
            ann.run("bsub", "-H", "true")
            bob.run("bsub", "-H", "true")
            assert "cannot use the queue" in eve.attempt("bsub", "-H", "true").stderr

            subprocess.run(["groupmod", "--new-name", f"{lab}x", lab], check=True)  # now only the journal has ann in it
            try:
                cluster[leader].stop(how=signal.SIGTERM)
                until(lambda: standby.leader() == standby.name)
                assert ann.run("bugroup", "lab").split()[-2:] == [ann.name, bob.name]
                ann.run("bsub", "-H", "true")
            finally:
                subprocess.run(["groupmod", "--new-name", lab, f"{lab}x"], check=True)
