"""That the simulation can be repeated, and can fail. `make test-faults` goes on to play many seeds."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from tests.slow.faults.simulation.checks import Broken
from tests.slow.faults.simulation.scenario import play
from xce.cluster.leader import heartbeats
from xce.cluster.leader.hosts import HostManager
from xce.cluster.replication import leader_lease
from xce.core.jobs.store import JobStore
from xce.core.scheduler.scheduler import Scheduler
from xce.protocol.resumable import Stream
from xce.server.clients.interactive import InteractiveRelay
from xce.server.engine import Engine
from xce.standalone import ports
from xce.worker.launcher import log

pytestmark = [
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),  # of a process that was killed
]

CLUSTERS, ONE_MACHINE = range(0, 900, 3), range(1, 900, 3)


@pytest.mark.parametrize("seed", range(12))
def test_every_promise_holds_under_faults(seed):
    play(seed)


def test_a_seed_tells_the_same_story_each_time():
    def story():
        command = [sys.executable, "-m", "tests.slow.faults.simulation", "6"]
        told = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=True)
        return told.stdout.splitlines()[:-1]

    first = story()
    assert len(first) > 10
    assert story() == first


def answer_before_the_commit(engine):
    engine.wake()
    future = asyncio.get_running_loop().create_future()
    future.set_result(None)
    return future


def leave_out_restored_jobs(scheduler, job, restored=False, enter=Scheduler.enter):
    if not restored:
        enter(scheduler, job)


def garble_unconfirmed_input(stream, socket, attach=Stream.attach):
    for place, frame in enumerate(list(stream._unconfirmed)):
        if frame.startswith(b"i") and frame[5:] and stream.received:
            stream._unconfirmed[place] = b"i\0\0\0\1?"
    attach(stream, socket)


BUGS = {
    "a resumed stream garbles input": (Stream, "attach", garble_unconfirmed_input, "stream differs"),
    "a job waits for ever for its client": (InteractiveRelay, "_expect", lambda *_: None, "stuck"),
    "a reply leaves before its commit": (Engine, "committed", answer_before_the_commit, "acknowledged job lost"),
    "a launcher hides that it crashed": (log, "_new_lineage", lambda: "the same", "run twice"),
    "a leader does not wait out a host's lease": (heartbeats, "_with_margin", lambda lease: 3, "run twice"),
    "a leader outstays its lease": (leader_lease, "_DRIFT", 2, "two leaders"),
    "a reload is not written": (HostManager, "take_facts", lambda manager: {}, "change lost"),
    "a change is not written": (JobStore, "touch", lambda records, job: None, "replay differs"),
    "a restart forgets what is held": (Scheduler, "enter", leave_out_restored_jobs, "over-committed"),
    "missed orders are not repeated": (ports, "reconcile", lambda *_, **__: [], "stuck"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    owner, name, stand_in, promise = BUGS[bug]
    monkeypatch.setattr(owner, name, stand_in)
    for seed in CLUSTERS if owner in (heartbeats, leader_lease, HostManager) else ONE_MACHINE:
        try:
            play(seed)
        except Broken as broken:
            if str(broken).startswith(promise):
                print(f"Caught by seed {seed}: {broken}")
                return
    pytest.fail("No seed caught it")
