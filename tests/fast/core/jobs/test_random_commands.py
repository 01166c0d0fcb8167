"""What must hold whatever users and administrators do."""

import logging
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import pytest
from msgspec.structs import replace

from tests.fast.core.jobs.chaos import assert_nothing_is_held, audit, draw_toml, play, unfinished, waiting
from tests.fast.core.scheduler.site import Site
from xce.core import Controller
from xce.journal import Journal
from xce.model.selection import Selection


@pytest.fixture(autouse=True)
def no_error_is_logged(caplog):
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


def run_to_the_end(site):
    for line in ("host h[0-2] open", "host h[0-2] ut=0", "badmin qact all", "bresume -u all 0", "advance 3d"):
        site.shell.execute(line)


def check_ledgers(seed):
    random = Random(seed)
    site = Site(draw_toml(random))
    for line in play(random, site, 90):
        site.shell.execute(line)
        audit(site)
        if line.startswith(("session", "advance")):
            # A job that wants little memory to be free can be helped by a start later in the same session.
            left = [job for job in waiting(site) if "mem<" not in str(job.spec.request.requirements)]
            assert not any({"new", "error"} & set(site.codes(job.label)) for job in left)
    run_to_the_end(site)
    assert_nothing_is_held(site)
    for job in unfinished(site):
        assert job.condition or site.controller.never(job) or site.codes(job.label) == ["array_limit"], site.why(
            job.label
        )


@pytest.mark.parametrize("seed", range(30))
def test_nothing_is_over_committed_and_all_that_fits_runs_in_the_end(seed):
    check_ledgers(seed)


def picture(controller, without=()):
    """Each record, and the reasons of those that wait. The causes of past waiting are only a summary."""
    jobs = list(controller.select(Selection()))
    reasons = [controller.reasons(job) for job in jobs if job.run is None and job.outcome is None]
    return [replace(job, waits=(), **dict.fromkeys(without)) for job in jobs], reasons


def check_caches(seed):
    random = Random(seed)
    site = Site(draw_toml(random))
    plain = Site(site.toml)
    plain.controller._scheduler.scheduler_state.placer.caching = False
    for line in play(random, site, 90, [plain]):
        plain.toml = site.toml
        assert site.shell.execute(line) == plain.shell.execute(line)
        if random.random() < 0.3:
            assert picture(site.controller) == picture(plain.controller)
    assert picture(site.controller) == picture(plain.controller)


@pytest.mark.parametrize("seed", range(20))
def test_caches_change_no_decision_and_no_reason(seed):
    check_caches(seed)


def check_restart(seed):
    random = Random(seed)
    site = Site(draw_toml(random))
    with TemporaryDirectory() as folder, closing(Journal(Path(folder, "journal"))) as journal:
        journal._database.execute("PRAGMA synchronous = OFF")
        site.cluster.on_commit = journal.commit
        live = site.controller
        for step, line in enumerate(play(random, site, 90), 1):
            site.shell.execute(line)
            if step % 15 == 0:
                site.cluster.advance(20)
                while live._scheduler._accept_interval_ends:  # hosts' rests after a finished job are not stored
                    site.cluster.advance(10)
                site.cluster.session()  # a restart holds one at once, and fair share's order changes with time
                back = Controller(live.config, journal, live.now, journal.snapshot(), live.utc_offset)
                for status in live.hosts():
                    back.report_load(status.host.name, status.load)
                # Not stored either: what waiting jobs remember of those that went ahead of them.
                back._scheduler.scheduler_state.running_jobs.overtaken = deepcopy(
                    live._scheduler.scheduler_state.running_jobs.overtaken
                )
                if not any("decay" in job.run.allocation.requirement for job in live.started()):
                    back.schedule()  # else it may know better: the live one follows a decay only minute by minute
                assert back.drain()[1] == []
                assert picture(back)[0] == picture(live)[0]
                assert (back.cluster_state, back.pending, back.queues()) == (
                    live.cluster_state,
                    live.pending,
                    live.queues(),
                )
                assert [status.free["slots"] for status in back.hosts()] == [s.free["slots"] for s in live.hosts()]
                assert (back.shared(), back.users()) == (live.shared(), live.users())
                assert shares(back) == pytest.approx(shares(live))


def shares(controller):
    return {share.path: share.standing for share in controller._scheduler.fair_share.tree([], controller.now)}


@pytest.mark.parametrize("seed", [*range(20), 1182, 1194])
def test_a_controller_restored_from_the_journal_equals_the_live_one(seed):
    check_restart(seed)
