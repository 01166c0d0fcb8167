"""The leader applies a join or a revocation to that host alone, with the result of reading its whole file again."""

from random import Random
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from xce.cluster.leader.hosts import HostManager
from xce.cluster.leader.membership import Members
from xce.config.schema import MAX_CPUS, Host
from xce.core import Controller
from xce.journal import Journal
from xce.sim.history import MemoryHistory

TOML = b"""
[resources]
fast.type = "boolean"
[hosts]
"n[5-6]" = { mem = "1G", resources.fast = true }
n2 = { threads = 2 }
[host_groups]
some = ["n6", "n1", "n2"]
more = ["some", "n5"]
"""


class Leader:
    def __init__(self, folder):
        self.members, self.rebuilds = Members(Journal(folder / "journal.db"), "test"), 0
        self.members.add("first", "n1", ["host"])
        self.members.set_text(TOML)
        self.controller = Controller(self.members.config("boss"), MemoryHistory(), now=0)
        heartbeats = Mock(channel=lambda name: None, channels=list)
        self.hosts = HostManager(self.controller, self.members, heartbeats, self.rebuild, "n1")

    def rebuild(self):
        self.rebuilds += 1
        self.controller.reconfigure(self.members.config("boss"))

    def probe(self, name, slots):
        self.hosts.set_machine(self.members.by_name[name], Host(name, slots, 2**32, resources={"gone": True}))

    def turn(self):
        self.hosts.note_members_changed()
        self.hosts.apply_reports(self.controller, is_degraded=False)
        expected, config = self.members.config("boss"), self.controller.config
        assert config == expected
        assert [status.host for status in self.controller.hosts()] == list(expected.hosts.values())


@pytest.mark.parametrize("seed", range(3))
def test_joins_and_revocations_need_no_rebuild(seed, tmp_path):
    random, leader = Random(seed), Leader(tmp_path)
    for step in range(100):
        for name in random.sample([f"n{number}" for number in range(9)], random.randint(1, 2)):
            if name not in leader.members.by_name:
                leader.members.add(f"{step}-{name}", name, ["host"])
            elif random.random() < 0.5:
                leader.probe(name, random.choice([2, 4]))
            else:
                leader.members.update(replace(leader.members.by_name[name], revoked=True))
        leader.turn()
    assert leader.rebuilds == 0


def test_a_new_controller_and_a_host_that_does_not_fit_its_table_fall_back_to_a_rebuild(tmp_path):
    leader = Leader(tmp_path)
    leader.members.add("second", "n7", ["controller", "host"])
    leader.turn()
    assert leader.controller.config.controllers == ("n7",)
    leader.members.add("third", "n2", ["host"])
    leader.probe("n2", slots=MAX_CPUS)  # twice as many threads as a host may have
    leader.probe("n7", slots=3)
    leader.turn()
    assert [leader.controller.config.hosts[name].slots for name in ("n2", "n7")] == [0, 3]


def test_the_revision_of_the_members_changes_with_what_the_servers_need(tmp_path):
    leader = Leader(tmp_path)
    members, seen = leader.members, {leader.members.revision}
    leader.probe("n1", slots=2)
    assert members.revision in seen
    for change in (
        lambda: members.add("second", "n2", ["host"]),
        lambda: members.update(replace(members.by_token["second"], revoked=True)),
        lambda: members.set_returned(members.by_token["second"]),
        lambda: members.delete([members.by_token["second"]]),
    ):
        change()
        assert members.revision not in seen
        seen.add(members.revision)
