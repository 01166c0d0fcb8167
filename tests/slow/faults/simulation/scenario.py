"""What one seed does: users work while things break; then the faults stop, and everything must come right."""

import shutil

from tests.slow.faults.simulation.admin import Administrator, draw_configuration
from tests.slow.faults.simulation.interactive import Session
from tests.slow.faults.simulation.users import Users
from tests.slow.faults.simulation.world import simulated
from xce.journal import copy_journal, set_aside

STORMS = (6, 12, 25)  # seconds; in a short one, faults pile up
TIMEOUT = 300
_CLUSTERS = 3  # every third seed; the others have one machine


def play(seed, tell=None):
    """Returns the story of the run. Raises Broken."""
    with simulated(seed, tell) as world:
        random, users = world.random, Users(world)
        build = world.build_cluster if seed % _CLUSTERS == 0 else world.build_one_machine
        build(draw_configuration(random))
        world.run_for(3)
        storm = random.choice(STORMS)
        for _ in range(random.randint(5, 14)):
            world.loop.call_later(random.uniform(0, storm), users.act)
        for number in range(random.randint(0, 2)):
            world.loop.call_later(random.uniform(0, storm / 2), Session, world, users, f"i{number}")
        administrator = Administrator(world, users)
        for _ in range(random.randint(0, 4)):
            world.loop.call_later(random.uniform(0, storm), administrator.act)
        faults = Faults(world)
        for _ in range(random.randint(2, 8)):
            world.loop.call_later(random.uniform(0, storm - 2), faults.strike)
        world.run_for(storm)
        faults.stop()
        _let_it_come_right(world, users, administrator)
        world.checks.check_the_end()
        administrator.check_the_end()
        return world.story


def _let_it_come_right(world, users, administrator):
    for _ in range(TIMEOUT // 3):
        world.run_for(3)
        left = world.checks.unfinished() + administrator.unfinished() + ["a command has no answer"] * users.at_work
        if not left:
            return
        if any("SUSP" in each for each in left):
            users.type("bresume", "0")
    world.checks.require(False, "stuck", left)
    world.checks.raise_first()


class Faults:
    def __init__(self, world):
        self._world, self._random, self._loop = world, world.random, world.loop
        self._kinds = [self._kill, self._kill, self._kill_in_a_step, self._kill_in_a_step, self._freeze]
        self._kinds += [self._fill_disk, self._fill_disk, self._set_clock, self._cut_power]
        if len(world.machines) > 1:
            self._kinds += [self._cut_off, self._cut_off, self._cut_off, self._spoil_network, self._spoil_network]
            self._kinds += [self._kill_controller, self._block_controller, self._hold_election]

    def strike(self):
        machine, seconds = self._random.choice(self._world.machines), self._random.choice([0.5, 3, 7, 20])
        self._random.choice(self._kinds)(machine, seconds)

    def stop(self):
        """What has a length runs out by itself. Clocks stay wrong."""
        self._world.note("No more faults")
        self._world.crashes.clear()

    def _victim(self, machine, *more):
        living = machine.living("daemon", "agent", "controller") * 2 + machine.living("launcher", *more)
        return self._random.choice(living) if living else None

    def _kill(self, machine, _):
        if process := self._victim(machine, "shepherd"):
            self._world.crash(process)

    def _controller(self):
        living = [process for machine in self._world.machines for process in machine.living("controller")]
        return self._random.choice(living) if living else None

    def _kill_controller(self, *_):
        if process := self._controller():
            self._world.crash(process)

    def _block_controller(self, _, seconds):
        if process := self._controller():
            self._world.note(f"{process} is busy for {seconds * 1.5} s")
            process.busy_until = max(process.busy_until, self._loop.now + seconds * 1.5)

    def _hold_election(self, _, seconds):
        self._world.note(f"JetStream has no leader for {seconds} s")
        self._world.network.election_until = self._loop.now + seconds

    def _kill_in_a_step(self, machine, _):
        if process := self._victim(machine):
            self._world.crashes[process] = self._random.randrange(8)

    def _freeze(self, machine, seconds):
        if process := self._victim(machine):
            self._world.note(f"{process} is frozen for {seconds} s")
            process.frozen_until = max(process.frozen_until, self._loop.now + seconds)

    def _fill_disk(self, machine, seconds):
        self._world.note(f"{machine.name}'s disk is full for {seconds} s")
        machine.disk_full_until = self._loop.now + seconds

    def _set_clock(self, machine, _):
        jump = self._random.choice([-86400, -3600, -5, 5, 3600, 86400])
        self._world.note(f"{machine.name}'s clock jumps by {jump} s")
        machine.clock_error += jump

    def _cut_off(self, machine, seconds):
        self._world.note(f"{machine.name} is cut off for {seconds} s")
        machine.cut_off_until = self._loop.now + seconds

    def _spoil_network(self, _, seconds):
        def set_to(*shares):
            network.loss, network.repeats, network.lateness = shares

        network, shares = self._world.network, [self._random.choice([0, 0.05, 0.3]) for _ in range(3)]
        self._world.note(f"For {seconds} s, these shares of messages are lost, repeated and late: {shares}")
        set_to(*shares)
        self._loop.call_later(seconds, set_to, 0, 0, 0)

    def _cut_power(self, machine, _):
        """A moment from now. What has not been synced by then goes back to how it is now."""
        ledger, journal = machine.folder / "worker/ledger", machine.folder / "journal.db"
        saved = machine.folder / f"saved-{self._loop.now}"
        entries = ledger.read_bytes() if ledger.exists() else None
        if "controller" in self._world.roles[machine] and journal.exists():
            copy_journal(journal, saved)

        def cut():
            self._world.note(f"{machine.name} loses power")
            is_synced = not machine.living("launcher")  # it syncs as it leaves
            for process in machine.living("daemon", "agent", "controller", "launcher", "shepherd"):
                self._world.crash(process)
            self._world.checks.harmed_hosts.add(machine.name)
            machine.booted = self._loop.now
            if entries is not None and not is_synced:
                ledger.write_bytes(entries[: self._random.choice([None, None, -3, 0])])
            if saved.exists():
                set_aside(journal, None)
                shutil.move(saved, journal)

        self._loop.call_later(self._random.uniform(0, 2), cut)
