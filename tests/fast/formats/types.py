"""Every type that is stored, or sent between processes that may be of different releases, under a name that stays."""

import os
from pathlib import Path

from msgspec import msgpack

from xce.cluster import node
from xce.cluster.admin import plan
from xce.cluster.leader import membership
from xce.cluster.replication import chain, leader_lease, snapshots
from xce.cluster.transport import messages
from xce.model.changes import ClusterState, Transition
from xce.model.items import Printed
from xce.model.job import Job
from xce.model.sweep import Failure
from xce.protocol import launcher
from xce.server.process.home import Options
from xce.worker.launcher import log

TYPES = {
    "journal job": Job,
    "journal cluster state": ClusterState,
    "journal transition": Transition,
    "journal sweep failure": Failure,
    "journal sweep output": Printed,
    "daemon options": Options,
    "to launcher": launcher.Downward,
    "from launcher": launcher.Upward,
    "launcher log": log.Record,
    "node to leader envelope": messages.UpEnvelope,
    "leader to node envelope": messages.DownEnvelope,
    "node to leader": messages.Up,
    "leader to node": messages.Down,
    "replicated record": chain.Record,
    "replicated piece": chain._Fragment,
    "replica position": chain.Position,
    "snapshot manifest": snapshots.Manifest,
    "leader lease": leader_lease._Claim,
    "member": membership.Member,
    "cluster plan": plan.Plan,
    "node settings": node.Settings,
}


def reencoded(data, kind):
    """The bytes after XCE has read them as `kind` and written them again."""
    value = msgpack.decode(data, type=kind, dec_hook=lambda _, path: Path(os.fsdecode(path)))
    return msgpack.encode(value, enc_hook=os.fsencode)
