"""A returned host's records are deleted, and its certificate stays refused."""

from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec import msgpack

from tests.fast.elastic.test_policy import World
from xce.cluster.elastic.stored import FACT
from xce.cluster.enrolment.records import Enrolment, Signer
from xce.cluster.leader.elastic_members import LeaderMembers
from xce.cluster.leader.heartbeats import NodeConnection
from xce.cluster.leader.membership import Members
from xce.cluster.node import Node, Settings
from xce.cluster.replication import bootstrap
from xce.journal import Journal, copy_journal
from xce.model.changes import Changes
from xce.protocol.elastic import Machine


class Leader:
    def __init__(self, folder, text=b""):
        self.node = Node(folder, Settings("test", "head", "head", ("controller", "host"), ()))
        self.journal = Journal(self.node.journal)
        self.members, self.lease_is_over = Members(self.journal, "test"), False
        self.members.add("head", "head", self.node.roles)
        self.members.set_text(text)
        self.engine = Mock()
        heartbeats = SimpleNamespace(of=lambda _: NodeConnection(lease_is_over=self.lease_is_over), forget=Mock())
        self.elastic = LeaderMembers(self.engine, self.members, heartbeats, Mock())

    def join(self, token, name, time=0):
        self.members.add(token, name, ["host"])
        self.members.enrolment.put(Signer(token, "certificate"))
        self.members.enrolment.put(Enrolment(token, "key", (token,), time))

    def tick(self, **facts):
        """Returns the members as the next leader would read them."""
        self.engine.controller.config = self.members.config("boss")
        self.elastic.delete_returned()
        self.journal.stage(Changes(), self.members.drain() | facts)
        self.journal.commit_staged()
        return Members(self.journal, "test")


def test_a_returned_host_is_deleted_with_its_enrolment_and_signer_once_its_lease_is_over(tmp_path):
    with closing((leader := Leader(tmp_path)).journal) as journal:
        leader.join("stays", "n1")
        leader.tick()
        before = journal.facts("member") | journal.facts("enrolment")
        for number in range(20):
            leader.join(f"t{number}", name := f"vm{number % 3}")
            leader.elastic.remove(name, "it was idle")
        assert len(leader.tick().by_token) == 22
        leader.lease_is_over = True
        leader.tick()
        assert journal.facts("member") | journal.facts("enrolment") == before


@pytest.mark.parametrize("text", [b'host_groups.cloud = ["head", "vm[1-2]"]', b'queues.normal.hosts = ["vm1", "vm2"]'])
def test_one_record_stays_of_a_host_that_the_configuration_names(tmp_path, text):
    with closing((leader := Leader(tmp_path, text)).journal):
        for number, name in enumerate(["vm1", "vm1", "vm2", "vm3"]):
            leader.join(f"t{number}", name)
            leader.elastic.remove(name, "it was idle")
        leader.lease_is_over = True
        stored = leader.tick()
        assert sorted(member.name for member in stored.by_token.values()) == ["head", "vm1", "vm2"]
        assert list(stored.config("boss").hosts) == ["head"]


@pytest.mark.parametrize("is_journal_lost", [False, True])
def test_a_restore_does_not_admit_hosts_that_were_deleted_since_the_backup(tmp_path, is_journal_lost):
    policy = World().policy
    (request,) = policy.plan({"a": 3})
    request.machines = {name: Machine(name, host=name, state="joined") for name in ("returned", "busy")}
    with closing((leader := Leader(tmp_path)).journal):
        leader.join("ordinary", "ordinary", request.time - 1)
        for name in ("returned", "busy", "unmatched"):
            leader.join(name, name, request.time + 1 if name == "unmatched" else 0)
        leader.tick(**{FACT: msgpack.encode(policy.state)})
        (node := leader.node).seed.mkdir()
        copy_journal(node.journal, node.seed / "journal.db")
        for name in ("returned", "unmatched"):
            leader.elastic.remove(name, "it was idle")
        leader.lease_is_over = True
        assert set(leader.tick().by_token) == {"head", "ordinary", "busy"}
    for path in tmp_path.glob("journal.db*") if is_journal_lost else ():
        path.unlink()
    bootstrap._prepare(node, tmp_path / "draft.db", 1)
    with closing(Journal(tmp_path / "draft.db")) as restored:
        assert set(Members(restored, "test").by_name) == {"head", "ordinary", *([] if is_journal_lost else ["busy"])}
