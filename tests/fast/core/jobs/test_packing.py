"""Packing pending jobs saves memory, and changes nothing else."""

import tracemalloc
from contextlib import closing
from functools import partial
from random import Random

import pytest
from msgspec import msgpack

from tests.fast.core.jobs.chaos import draw_toml, play
from tests.fast.core.scheduler.site import Site, config_of, hosts
from xce.core import Controller
from xce.core.jobs import packing
from xce.journal import Journal, JournalDamaged, schema
from xce.model.changes import Changes
from xce.model.job import Job, State
from xce.model.selection import JobRef, Selection
from xce.model.spec import JobSpec, Program, Request
from xce.server.engine import load_controller
from xce.sim import virtual

LISTINGS = (
    "bjobs -u all -g /",
    "bjobs -u all -m h0",
    "bjobs -u all -p",
    "bjobs -u ann -l",
    "bjobs -u all -r",
    "bjobs -u all -J 'n*'",
    "bqueues",
    "busers all",
)


@pytest.fixture
def packing_site(monkeypatch):
    """Makes sites that pack every job that they can."""
    monkeypatch.setattr(packing, "KEPT_UNPACKED", 0)
    monkeypatch.setattr(packing, "JOBS_IN_BLOCK", 1)

    def make(toml, **options):
        with monkeypatch.context() as patch:
            patch.setattr(virtual, "Controller", partial(Controller, packs_jobs=True))
            return Site(toml, **options)

    return make


@pytest.fixture
def journal(tmp_path):
    with closing(Journal(tmp_path / "journal", synced=False)) as journal:
        yield journal


def pack(site):
    """Returns how many jobs are packed."""
    site.cluster.flush()
    site.controller.pack_jobs()
    while site.controller.pack_jobs():
        pass
    return site.controller._store.packed_counts.total()


def commands(random, site, twins):
    """Random commands, among many jobs of a few requests."""
    for line in play(random, site, 70, twins):
        yield line
        if random.random() < 0.6:
            options = random.choice(["", "", "-q low", "-J n1", "-J n2 -r", "-b 00:05", "-t 00:09", "-w 'done(n*)'"])
            yield f"user {random.choice(['ann', 'bob'])} bsub -q high -n 3 {options} sleep {random.choice([10, 100])}"
        if random.random() < 0.1:
            yield random.choice([*LISTINGS, f"xce why {site.controller.cluster_state.next_id - 2}"])


def run_alike(random, packed, plain):
    """Returns the most jobs that were packed at once."""
    most = 0
    for line in commands(random, plain, [packed]):
        packed.toml = plain.toml
        assert packed.shell.execute(line) == plain.shell.execute(line), line
        plain.cluster.flush()
        most = max(most, pack(packed))
    for line in ("bjobs -u all -l", "advance 1h", "bhist -u all -a -l"):
        assert packed.shell.execute(line) == plain.shell.execute(line)
    assert list(packed.controller.select(Selection())) == list(plain.controller.select(Selection()))
    return most


@pytest.mark.parametrize("seed", range(6))
def test_packing_changes_no_decision_and_no_output(seed, packing_site):
    random = Random(seed)
    toml = draw_toml(random)
    assert run_alike(random, packing_site(toml), Site(toml))


@pytest.mark.parametrize("seed", range(6))
def test_jobs_that_are_loaded_packed_behave_as_those_that_are_decoded(seed, packing_site, journal):
    random = Random(seed)
    site = Site(draw_toml(random))
    site.cluster.on_commit = journal.commit
    for line in commands(random, site, []):
        site.shell.execute(line)
    site.do(*["bsub -q high -n 99 work"] * 3)
    site.cluster.flush()
    options = {"now": site.cluster.now + 5}
    packed = packing_site(site.toml, snapshot=journal.snapshot(encoded=True), **options)
    assert packed.controller._store.packed_counts
    run_alike(random, packed, Site(site.toml, snapshot=journal.snapshot(), **options))


def test_a_record_that_somebody_holds_is_not_packed(packing_site):
    site = packing_site(hosts(1))
    *_, held, _ = (site.submit() for _ in range(4))
    job = site.job(held)
    assert pack(site) == 2
    site.do(f"bstop {held}")
    assert job.state is State.PSUSP


def test_listings_unpack_nothing_and_what_other_commands_unpack_is_packed_again(packing_site):
    site = packing_site(hosts(1))
    for _ in range(50):
        site.submit()
    assert pack(site) == 49
    site.do("bjobs", "bqueues", "busers")
    assert site.controller._store.packed_counts.total() == 49
    site.do("bjobs -p", "bpost -d note 5")
    assert not site.controller._store.packed_counts
    assert pack(site) == 49
    assert site.job(5).messages[0].text == "note"


def spec_of(number, command=b"./simulate --case %d"):
    return JobSpec(Request("ann", "normal"), Program(command % number, b"/home/ann/project"), f"case-{number}")


def bytes_kept(work):
    tracemalloc.start()
    try:
        kept = work()  # noqa: F841
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_long_queue_takes_under_half_of_the_memory_as_submitted_and_as_loaded(journal):
    config = config_of(hosts(1))

    def submit(**options):
        controller = Controller(config, journal, 0.0, **options)
        for number in range(6000):
            controller.submit(spec_of(number), {})
            if number % 100 == 99:
                controller.pack_jobs()
                journal.commit(controller.take_changes())
        return controller

    def load(**options):
        return Controller(config, journal, 0.0, journal.snapshot(**options))

    assert bytes_kept(partial(submit, packs_jobs=True)) < 0.5 * bytes_kept(submit)
    assert bytes_kept(partial(load, encoded=True)) < 0.3 * bytes_kept(load)


def test_a_long_command_among_packed_jobs_is_loaded_whole(journal):
    specs = [spec_of(number, b"x" * 200_000 * (number == 2) + b"%d") for number in range(4)]
    journal.commit(Changes([Job(number, spec, 0.0) for number, spec in enumerate(specs, 1)]))
    controller = Controller(config_of(hosts(1)), journal, 0.0, journal.snapshot(encoded=True))
    assert [controller.find(JobRef(number))[0].spec for number in range(1, 5)] == specs


@pytest.mark.parametrize("wrong", [{"program": {"command": 7}}, {"request": {"user": 7}}, {"name": 7}])
def test_a_record_with_a_valid_checksum_and_a_wrong_value_is_found_at_the_start(journal, wrong):
    journal.commit(Changes([Job(1, spec_of(1), 0.0)]))
    record = msgpack.decode(msgpack.encode(Job(2, spec_of(2), 0.0)))
    record["spec"] |= wrong
    schema.write(journal._database, "live", [(2, 0, msgpack.encode(record))])
    with pytest.raises(JournalDamaged, match="Expected"):
        load_controller(journal, config_of(hosts(1)))
