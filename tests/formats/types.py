"""Every type that is stored, or sent between processes that may be of different releases, under a name that stays."""

import os
from pathlib import Path

from msgspec import msgpack

from xce.cluster import chain, lease, messages, node, roster, snapshots
from xce.cluster.setup import plan
from xce.daemon.home import Options
from xce.model.changes import ClusterState, Transition
from xce.model.items import Printed
from xce.model.job import Job
from xce.model.sweep import Failure
from xce.worker import ledger, wire

TYPES = {
    "journal job": Job,
    "journal cluster state": ClusterState,
    "journal transition": Transition,
    "journal sweep failure": Failure,
    "journal sweep output": Printed,
    "daemon options": Options,
    "to launcher": wire.Downward,
    "from launcher": wire.Upward,
    "launcher log": ledger.Record,
    "node to leader envelope": messages.UpEnvelope,
    "leader to node envelope": messages.DownEnvelope,
    "node to leader": messages.Up,
    "leader to node": messages.Down,
    "replicated record": chain.Record,
    "replicated piece": chain._Piece,
    "replica position": chain.Position,
    "snapshot manifest": snapshots.Manifest,
    "leader lease": lease._Claim,
    "member": roster.Member,
    "cluster plan": plan.Plan,
    "node settings": node.Settings,
}


def reencoded(data, kind):
    """The bytes after XCE has read them as `kind` and written them again."""
    value = msgpack.decode(data, type=kind, dec_hook=lambda _, path: Path(os.fsdecode(path)))
    return msgpack.encode(value, enc_hook=os.fsencode)
