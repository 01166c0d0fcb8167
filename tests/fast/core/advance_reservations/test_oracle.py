"""Random clusters with advance reservations, checked against an oracle that counts slots tick by tick."""

import random
from collections import Counter
from itertools import count

import pytest

from tests.fast.core.scheduler.site import hosts
from tests.fast.explain.desk import Desk
from xce.core.scheduler.advance_reservations.calendar import Calendar
from xce.core.scheduler.backfill.policy import Backfill
from xce.core.scheduler.queue import pending
from xce.model.job import STARTED, WAITING, State
from xce.model.selection import Selection

TICK, DAY = 1800, 48  # seconds; ticks
ASSUMED = 2  # ticks, for a job without a limit
QUEUES = '[queues.normal]\nwhen_preempted = "{}"\n[queues.high]\npriority = 50\npreempts = "normal"\n'


class World:
    """A cluster, and the oracle's own account of its reservations. Times are ticks from the beginning."""

    def __init__(self, seed, backfill, *, is_plain):
        """A plain world has one queue, and only ordinary jobs with limits, all submitted after the reservations."""
        self.dice, self.is_plain = (dice := random.Random(seed)), is_plain
        self.slots = {f"h{n}": dice.randint(2, 6) for n in range(1, dice.randint(2, 4))}
        cluster = f'[cluster]\nadmins = "me"\nbackfill = "{backfill}"\n'
        self.desk = Desk(cluster + hosts(*self.slots.values()) + QUEUES.format(dice.choice(["suspend", "requeue"])))
        self.reservations = {}  # by id: the slots by host, the ticks in which it is active, and the kind
        self.seen = Counter()
        for _ in range(dice.randint(1, 4)):
            self.reserve()

    @property
    def now(self):
        return round((self.desk.cluster.now - self.desk.began) / TICK)

    def reserve(self):
        dice, id = self.dice, f"r{len(self.reservations)}"
        host, kind = dice.choice(list(self.slots)), dice.choice(["system", "open", "closed", "closed"])
        slots = self.slots[host] if kind == "system" else dice.randint(1, self.slots[host])
        begin, length = self.now + dice.randint(1, 12), dice.randint(1, 8)
        first, last = (f"{tick % DAY // 2}:{tick % 2 * 30}" for tick in (begin, begin + length))
        days = range(-1, 20) if dice.random() < 0.4 else [0]
        when = f"-t {first}-{last}" if len(days) > 1 else f"-b {first} -e {last}"
        who = "-s" if kind == "system" else f"-u me -n {slots}" + " -o" * (kind == "open")
        if self.desk.shell.execute(f"user me brsvadd -N {id} -m {host} {who} {when}").code == 0:
            ticks = {begin + day * DAY + tick for day in days for tick in range(length)}
            self.reservations[id] = (Counter({host: slots}), ticks, kind)

    def submit(self):
        dice = self.dice
        options = f"-n {dice.randint(1, 5)}" + " -R 'span[hosts=1]'" * (dice.random() < 0.3)
        if self.is_plain or dice.random() < 0.85:
            options += f" -W {30 * dice.randint(1, 9)}"
        if not self.is_plain:
            options += " -q high" * (dice.random() < 0.25)
            usable = [id for id, each in self.desk.controller.advance_reservations.items() if each.users]
            options += f" -U {dice.choice(usable)}" if usable and dice.random() < 0.25 else ""
        self.desk.submit(options, "work" if "-W" in options else f"sleep {TICK * dice.randint(1, 6)}")

    def jobs(self, states):
        return list(self.desk.controller.select(Selection(states=frozenset(states))))

    # The oracle

    def left(self, job, unknown=ASSUMED):
        if job.ending:
            return 1
        limit = job.spec.request.run_limit
        return round((limit - job.run_time(self.desk.cluster.now)) / TICK) if limit else unknown

    def room(self, job, start, others):
        """The slots by host that a job could keep from `start` to its end beside these running jobs."""
        own, room = job.spec.request.advance_reservation, {}
        for host, slots in self.slots.items():
            there = [(other, other.run.allocation.tasks_by_host().get(host, 0)) for other in others if other is not job]
            for tick in range(start, start + self.left(job)):
                used = Counter()
                for other, tasks in there:
                    id = other.spec.request.advance_reservation
                    is_killed = id and self.reservations[id][2] == "closed" and not self.lasts(id, tick)
                    used[id] += tasks * (tick < self.now + self.left(other, unknown=10**6) and not is_killed)
                active = [(by_host, kind) for by_host, ticks, kind in self.reservations.values() if tick in ticks]
                most = slots - used.total() if tick == start else slots
                if not own:
                    most = min(most, slots - sum(by_host[host] for by_host, _ in active) - used[""])
                elif tick == start:
                    most = min(most, (self.reservations[own][0][host] - used[own]) * self.lasts(own, tick))
                is_alive = not own or self.reservations[own][2] == "open" or self.lasts(own, tick)
                if is_alive and any(kind == "system" and by_host[host] for by_host, kind in active):
                    most = 0
                room[host] = max(0, min(room.get(host, slots), most))
        return room

    def lasts(self, id, tick):
        return self.reservations[id][1].issuperset(range(self.now, tick + 1))

    def fits(self, job, start, others):
        room = self.room(job, start, others).values()
        return (max if job.spec.request.requirements else sum)(room) >= job.spec.request.tasks[0]

    def check_clear(self, job, others):
        room = self.room(job, self.now, others)
        assert all(tasks <= room[host] for host, tasks in job.run.allocation.tasks_by_host().items()), "overlap"

    # One step

    def session(self):
        """Run the scheduler, and check each job that it starts or resumes against those that run at that moment."""
        lifecycles = self.desk.controller._lifecycles
        for name in ("start", "resume"):

            def checked(job, *arguments, name=name):
                result = getattr(type(lifecycles), name)(lifecycles, job, *arguments)
                self.check_clear(job, self.jobs({State.RUN}))
                self.seen[name] += 1
                self.seen["own"] += bool(job.spec.request.advance_reservation)
                return result

            setattr(lifecycles, name, checked)
        self.desk.cluster.session()

    def tick(self):
        self.desk.cluster.move_to(self.desk.cluster.now + TICK)
        self.desk.cluster.flush()

    def extend(self, job):
        """bmod -W must succeed exactly if the longer run is as clear of reservations as the shorter."""

        def is_clear():
            room = self.room(job, self.now, self.jobs({State.RUN}))
            return all(tasks <= room[host] for host, tasks in job.run.allocation.tasks_by_host().items())

        spec, was_clear = job.spec, is_clear()
        longer = spec.request.run_limit + TICK * self.dice.randint(1, 6)
        job.spec = spec.with_values(run_limit=longer)
        is_allowed, job.spec = is_clear() or not was_clear, spec
        assert (self.desk.shell.execute(f"user me bmod -W {longer // 60} {job.id}").code == 0) == is_allowed
        self.seen["refused"] += not is_allowed


def run_mixed(seed):
    world = World(seed, "greedy" if seed % 2 else "easy", is_plain=False)
    for _ in range(24):
        for _ in range(world.dice.randint(0, 2)):
            world.submit()
        if world.dice.random() < 0.1:
            world.reserve()
        world.session()
        running = world.jobs({State.RUN})
        if seed % 2 and len(running) == len(world.jobs(STARTED)):  # greedy: whatever fits has started
            assert not [job for job in world.jobs(WAITING) if world.fits(job, world.now, running)], "idle"
        if (limited := [job for job in running if job.spec.request.run_limit]) and world.dice.random() < 0.3:
            world.extend(world.dice.choice(limited))
        world.tick()
    return world.seen


def run_plain(seed, *, ask_why=False):
    """The first waiting job starts exactly at the first tick at which it fits beside the jobs that ran before."""
    world, due = World(seed, "easy", is_plain=True), {}
    for _ in range(30):
        for _ in range(world.dice.randint(0, 2)):
            world.submit()
        world.session()
        for id, tick in due.items():
            assert (world.desk.job(id).run is not None) == (tick <= world.now), "delayed"
        if (waiting := world.jobs(WAITING)) and (first := waiting[0]).id not in due:
            running = world.jobs(STARTED)
            ticks = range(world.now, world.now + 2 * DAY)
            due[first.id] = next((tick for tick in ticks if world.fits(first, tick, running)), 10**6)
            if ask_why and due[first.id] < 10**6:
                why = world.desk.why(first.id)
                assert why["start_estimate"] in (None, world.desk.began + TICK * due[first.id])
                world.seen["estimated"] += why["start_estimate"] is not None
                world.seen["advised"] += check_advice(world, first, why["advice"])
        world.tick()
    return world.seen


def check_advice(world, job, advice):
    shorter = [each["command"].split() for each in advice if each["command"].count(" -") == 1]
    limits = [words[2].split(":") for words in shorter if words[1] == "-W"]
    for *hours, minutes in limits:
        spec, seconds = job.spec, 3600 * sum(map(int, hours)) + 60 * int(minutes)
        job.spec = spec.with_values(run_limit=-(-seconds // TICK) * TICK)
        assert world.fits(job, world.now, world.jobs(STARTED))
        job.spec = spec
    return len(limits)


def test_no_start_resumption_or_extension_takes_reserved_slots_and_none_waits_needlessly():
    seen = sum(map(run_mixed, range(36)), Counter())
    assert min(seen[what] for what in ("start", "resume", "own", "refused")) > 5


def test_backfill_never_delays_the_first_job():
    assert sum(map(run_plain, range(16)), Counter())["start"] > 100


def test_estimates_and_advice_agree_with_the_oracle():
    seen, seeds = Counter(), count()
    while min(seen["estimated"], seen["advised"]) < 3:
        seen += run_plain(seed := next(seeds), ask_why=True)
        assert seed < 20


def test_an_indexed_queue_decides_as_a_full_pass(monkeypatch):
    def starts(seed):
        world = World(seed, ["easy", "greedy"][seed % 2], is_plain=False)
        for _ in range(60):
            world.submit()
        world.desk.cluster.advance(30 * TICK)
        return [(job.id, job.run) for job in world.jobs(State)]

    full = list(map(starts, range(6)))
    monkeypatch.setattr(pending, "MANY_CLASSES", 4)
    assert list(map(starts, range(6))) == full


@pytest.mark.parametrize(
    ("owner", "name", "fault", "run", "finding"),
    [
        (Calendar, "length", lambda self, request, run_time=0: 1, run_mixed, "overlap"),
        (Calendar, "may_resume", lambda *_: True, run_mixed, "overlap"),
        (Calendar, "_in_use", lambda *_: 0, run_mixed, "overlap"),
        (Calendar, "length", lambda self, request, run_time=0: 20 * TICK, run_mixed, "idle"),
        (Backfill, "_reserve_deferred", lambda *_: None, run_plain, "delayed"),
    ],
)
def test_the_oracle_finds_faults(monkeypatch, owner, name, fault, run, finding):
    monkeypatch.setattr(owner, name, fault)
    monkeypatch.setattr(World, "extend", lambda *_: None)
    with pytest.raises(AssertionError, match=finding):
        list(map(run, range(60)))
