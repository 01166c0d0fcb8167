"""Long work lets a short command finish between two of its slices. The clock is the test's."""

import asyncio
from contextlib import closing

from tests.fast.server.test_engine_failures import SPEC, Rig
from xce.journal import Journal
from xce.server import pacing


async def short_command(engine):
    """The iterations and commits of a bsub."""
    for _ in range(6):
        await asyncio.sleep(0)
    engine.current().submit(SPEC, {})
    for _ in range(3):
        await engine.committed()


def test_a_command_does_not_wait_for_a_session_at_each_of_its_steps(tmp_path, monkeypatch):
    async def story(journal):
        rig, sessions = Rig(journal, monkeypatch), []

        def unfinished_session(should_stop):
            rig.now += 1
            sessions.append(should_stop())

        monkeypatch.setattr(rig.engine.controller, "schedule", unfinished_session)
        rig.engine.current().submit(SPEC, {})
        await short_command(rig.engine)
        assert sessions == [True]
        for _ in range(4 * pacing.PAUSE_ITERATIONS):
            await asyncio.sleep(0)
        assert len(sessions) > 3  # they go on with no command to wake the engine

    with closing(Journal(tmp_path / "journal.db", synced=False)) as journal:
        asyncio.run(story(journal))


def test_nor_for_each_slice_of_a_long_loop(tmp_path, monkeypatch):
    async def story(journal):
        slices, time_slice = 0, pacing.TimeSlice()
        command = asyncio.create_task(short_command(Rig(journal, monkeypatch).engine))
        while not command.done():
            slices += 1
            await time_slice.yield_if_due()
        assert slices == 1

    monkeypatch.setattr(pacing, "SLICE", -1)
    with closing(Journal(tmp_path / "journal.db", synced=False)) as journal:
        asyncio.run(story(journal))
