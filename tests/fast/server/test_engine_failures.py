"""A fault in the engine that comes back at every try. The clock is the test's."""

import asyncio
import logging
from contextlib import closing
from types import SimpleNamespace

import pytest

from xce.config import read_config
from xce.core import Controller
from xce.journal import Journal
from xce.model.job import State
from xce.model.selection import JobRef
from xce.model.spec import JobSpec, Program, Request
from xce.protocol.launcher import Settings
from xce.server import engine, failures
from xce.server.clients.waiting import wait_until_finished
from xce.standalone.ports import JournalLog, LocalTransport
from xce.worker.host_agent import HostAgent
from xce.worker.probes.hardware import probe_host

SPEC = JobSpec(Request("ann"), Program(b"true"))


class Rig:
    def __init__(self, journal, monkeypatch):
        self.now, self.loads, self.launched = 1000.0, 0, []
        clock = SimpleNamespace(monotonic=lambda: self.now, time=engine.time.time, localtime=engine.time.localtime)
        load = engine.load_controller

        def counted_load(*arguments):
            self.loads += 1
            return load(*arguments)

        monkeypatch.setattr(engine, "time", clock)
        monkeypatch.setattr(failures, "time", clock)
        monkeypatch.setattr("xce.server.engine.gc", SimpleNamespace(**dict.fromkeys(GC, lambda: None)))
        agent = HostAgent(journal.path.parent, Settings(), None, None, None)
        agent.launcher = SimpleNamespace(lineage="a", known=set(), launch=lambda job, *_: self.launched.append(job.id))
        self.worker = agent.launcher
        controller = load(journal, read_config(b"", "", probe_host(), 1))
        self.engine = engine.Engine(controller, JournalLog(journal), LocalTransport(agent, journal, None))
        monkeypatch.setattr(engine, "load_controller", counted_load)

    async def let_pass(self, seconds):
        for _ in range(seconds):
            self.now += 1
            await self.engine.committed()

    def job(self, job_id):
        return self.engine.controller.find(JobRef(job_id))[0]


GC = ("unfreeze", "collect", "disable", "freeze", "enable")


@pytest.fixture
def play(tmp_path, monkeypatch):
    async def run(story):
        with closing(Journal(tmp_path / "journal.db", synced=False)) as journal:
            rig = Rig(journal, monkeypatch)
            await rig.engine.committed()
            await story(rig)

    return lambda story: asyncio.run(run(story))


def fail(*_):
    raise KeyError("planted")


def test_a_fault_that_repeats_is_told_once_tried_ever_less_often_and_passes(play, caplog):
    async def story(rig):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Controller, "schedule", fail)
            rig.engine.current().submit(SPEC, {})
            assert "not recorded. Internal error (KeyError('planted'))" in str(await rig.engine.committed())
            assert rig.engine.current().submit(SPEC, {}).id == 1
            assert await rig.engine.committed() is None
            await rig.let_pass(500)
            assert "planted" in str(rig.engine.failure)
        assert 10 < rig.loads < 25
        await rig.let_pass(int(failures.LONGEST_DELAY))
        assert (rig.engine.failure, rig.launched) == (None, [1])

    caplog.set_level(logging.INFO)
    play(story)
    assert [(record.levelname, bool(record.exc_info)) for record in caplog.records] == [
        ("ERROR", True),
        ("INFO", False),
    ]


def test_a_waiting_command_does_not_make_a_failing_engine_spin(play, monkeypatch):
    async def story(rig):
        job = rig.engine.current().submit(SPEC, {})
        await rig.engine.committed()
        waiter = asyncio.create_task(wait_until_finished(rig.engine, job))
        monkeypatch.setattr(Controller, "drain", fail)
        await rig.engine.committed()
        for _ in range(200):
            await asyncio.sleep(0)
        assert rig.loads < 5 and not waiter.done()
        waiter.cancel()

    play(story)


def test_a_job_that_cannot_be_handed_over_ends_with_the_cause_and_stays_recorded(play):
    async def story(rig):
        rig.worker.launch = fail
        rig.engine.current().submit(SPEC, {})
        assert [await rig.engine.committed() for _ in range(2)] == [None, None]
        assert (rig.job(1).state, "planted" in rig.job(1).outcome.detail, rig.loads) == (State.EXIT, True, 0)

    play(story)
