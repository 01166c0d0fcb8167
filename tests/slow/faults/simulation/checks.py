"""The promises, judged by what users were told and by what really ran."""

import traceback
from collections import Counter, defaultdict
from contextlib import closing
from sqlite3 import connect

from msgspec import msgpack
from msgspec.structs import replace

from tests.slow.faults.simulation.loop import CURRENT
from xce.cluster.replication.leader_lease import LeaderLease
from xce.journal import Journal
from xce.model.blocks import decode_job
from xce.model.job import CLIENT_LOST, STARTED, WAITING, State, Term
from xce.model.orders import AttemptId
from xce.model.selection import Selection
from xce.resreq.names import scale
from xce.server.engine import Engine


class Broken(AssertionError):
    pass


class Checks:
    def __init__(self, world):
        self._world = world
        self._broken = []
        self._engines = {}  # by process
        self.harmed_hosts = set()  # whose launcher or shepherds were killed, or could not save their state
        self.without_client = set()  # the names of interactive jobs whose client was killed, or its host revoked
        self.revoked_hosts = set()  # or about to be
        self.takeovers = []  # when, and by which process
        self._leases = {}  # by process
        self._started = {}  # by engine: the attempts that ran at its last commit
        self._forgotten = {}  # by retention
        self.executions = {}  # by attempt
        self.acknowledged = {}  # job ids by name
        self.killed, self.requeued = set(), set()  # the ids for which that was asked

    def require(self, holds, promise, detail):
        if not holds:
            self._broken.append(f"{promise}: {detail}")
            self._world.note(f"BROKEN {self._broken[-1]}")

    def unexpected(self, message, error):
        self.require(False, "internal error", f"{message}\n{''.join(traceback.format_exception(error))}")

    def raise_first(self):
        if self._broken:
            raise Broken(self._broken[0])

    def probes(self):
        """They look, and change nothing."""
        begin, stage, claim = Engine.__init__, Journal.stage, LeaderLease._write

        def note_engine(engine, *args):
            self._engines[CURRENT.get()] = engine
            self.takeovers.append((self._world.loop.now, CURRENT.get()))
            self._world.note(f"{CURRENT.get()} leads")
            begin(engine, *args)
            self._started[engine] = set(map(AttemptId.of, engine.controller.started()))

        def note_roll_back(engine, error, roll_back=Engine._roll_back):
            roll_back(engine, error)
            self._started[engine] = set(map(AttemptId.of, engine.controller.started()))

        async def check_claim(lease, *args):
            await claim(lease, *args)
            self._leases[CURRENT.get()] = lease
            self._check_leases()

        def check_stage(journal, changes, facts):
            for key in changes.expired.records if changes.expired else ():
                self._forgotten.update((job.key, job) for job in journal.records(*key))
            stage(journal, changes, facts)
            engine = self._engines.get(CURRENT.get())
            if engine and engine.journal is journal:
                self._check_replay(engine)
                self._check_ledgers(engine)

        return [
            (Engine, "__init__", note_engine),
            (Engine, "_roll_back", note_roll_back),
            (Journal, "stage", check_stage),
            (LeaderLease, "_write", check_claim),
        ]

    def _check_leases(self):
        holders = [
            str(process)
            for process, lease in self._leases.items()
            if process.is_alive and process.machine.uptime() < lease._valid_until
        ]
        self.require(len(holders) <= 1, "two leaders", holders)

    # At every commit

    def _check_replay(self, engine):
        def lasting(jobs):
            return {job.key: replace(job, waits=(), usage=None) for job in jobs}

        live, stored = engine.controller.snapshot(), engine.journal.snapshot()
        mine, theirs = lasting(live.jobs), lasting(stored.jobs)
        for key in mine.keys() | theirs.keys():
            if mine.get(key) != theirs.get(key):
                self.require(False, "replay differs", f"{mine.get(key)} is stored as {theirs.get(key)}")
        self.require(live.cluster_state == stored.cluster_state, "replay differs", "in what belongs to no job")

    def _check_ledgers(self, engine):
        """What a job has just been given is within the limit. A reload may lower that below what older jobs hold."""
        config, used, given = engine.controller.config, Counter(), set()
        earlier, self._started[engine] = self._started[engine], set()
        for job in engine.controller.started():
            held = Counter(job.run.allocation.tasks_by_host())
            held += Counter(licences=sum(hold.amount for hold in job.run.allocation.shared))
            used += held
            self._started[engine].add(attempt := AttemptId.of(job))
            given.update(held if attempt not in earlier else ())
        for name in given:
            limit = config.resources["lic"].shared * scale("lic") if name == "licences" else config.hosts[name].slots
            self.require(used[name] <= limit, "over-committed", f"the books of {name}")

    # At every start

    def job_begins(self, execution):
        attempt, job, machine = execution.attempt, execution.job, execution.process.machine
        self._world.note(f"{machine.name} starts {tuple(attempt)}")
        self.require(attempt not in self.executions, "run twice", attempt)
        earlier = [each for other, each in self.executions.items() if other[:2] == attempt[:2]]
        may_repeat = job.spec.rerunnable or job.id in self.requeued or job.spec.request.queue == "low"
        self.require(may_repeat or not earlier, "run twice", f"{attempt} may not be rerun")
        # A killed job on an unreachable host is given up although it may still run, and brequeue then revives it.
        # So is a job without -r on a revoked host.
        on_revoked_host = any(each.process.machine.name in self.revoked_hosts for each in earlier)
        was_given_up = job.id in self.killed or (on_revoked_host and not job.spec.rerunnable)
        if not (was_given_up and job.id in self.requeued):
            self.require(all(each.empty for each in earlier), "run twice", f"{attempt} beside an earlier attempt")
        self.executions[attempt] = execution
        running = [each.job for each in self.executions.values() if each.process.machine is machine and not each.empty]
        used = sum(each.run.allocation.buckets[0].slots for each in running)
        self.require(used <= machine.hardware.slots, "over-committed", f"{machine.name} runs {used} tasks")

    # Once the faults have stopped

    def leader(self):
        """The one engine at work, if there is one."""
        engines = [engine for process, engine in self._engines.items() if process.is_alive and _is_open(engine.journal)]
        return engines[0] if len(engines) == 1 else None

    def unfinished(self):
        engine = self.leader()
        if engine is None:
            return ["no leader"]
        controller = engine.controller
        jobs = [*controller.select(Selection(states=WAITING | STARTED)), *controller.started()]
        left = [f"{job.label} {job.state} {[each.text for each in controller.reasons(job)]}" for job in jobs]
        for machine in [each for each in self._world.machines if each.name not in self.revoked_hosts]:
            for ledger in [each.launcher._job_log for each in machine.living("launcher") if hasattr(each, "launcher")]:
                left += [f"{machine.name} holds {attempt}" for attempt in (*ledger.running, *ledger.results)]
        left += [f"{attempt} runs" for attempt, each in self.executions.items() if not each.empty]
        copies = [_tables(each.folder / "journal.db") for each in self._world.machines if not left]
        return left or ["the journals differ"] * any(copy not in (None, copies[0]) for copy in copies)

    def check_the_end(self):
        jobs = {**self._forgotten, **{job.key: job for job in self.leader().journal.finished(Selection())}}
        ids = defaultdict(set)
        for job in jobs.values():
            ids[job.spec.name].add(job.id)
            self._check_outcome(job)
        for name, job_id in self.acknowledged.items():
            self.require(job_id in ids[name], "acknowledged job lost", f"{name} as {job_id}")
        for name, found in ids.items():  # a key is forgotten with its job, which a clock's jump can bring forward
            self.require(len(found - {key[0] for key in self._forgotten}) <= 1, "run twice", f"{name} as {found}")
        self.raise_first()

    def _check_outcome(self, job):
        was_killed = job.id in self.killed
        if job.progress:
            done = job.progress.done + job.progress.failed == job.spec.sweep.count
            self.require(done or was_killed, "wrong outcome", f"sweep {job.id}: {job.progress}")
            return
        ran = self.executions.get(AttemptId.of(job)) if job.run else None
        status = ran and ran.status
        if job.state is State.DONE:
            self.require(status == 0, "wrong outcome", f"{job.label} is DONE, and its status was {status}")
        elif job.outcome.term is None:
            self.require(status == job.outcome.exit_code << 8, "wrong outcome", f"{job.label}: {job.outcome}")
        elif job.spec.name in self.without_client and job.outcome.term is Term.OWNER:
            pass
        elif job.outcome.detail.startswith(CLIENT_LOST):
            self.require(job.spec.name in self.without_client, "acknowledged job lost", f"{job.label} has a client")
        elif job.outcome.term is Term.LOST:
            lost_hosts = self.harmed_hosts | self.revoked_hosts
            has_cause = job.spec.rerunnable or (job.run and job.run.allocation.buckets[0].host in lost_hosts)
            self.require(has_cause, "acknowledged job lost", f"{job.label}: {job.outcome.detail}")
        else:
            self.require(was_killed, "wrong outcome", f"{job.label}: {job.outcome}")


def _is_open(journal):
    try:
        return journal.latest_transition() >= 0
    except Exception:
        return False


def _tables(path):
    if not path.exists():
        return None
    with closing(connect(path)) as database:
        names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        tables = {name: sorted(row[:-1] for row in database.execute(f"SELECT * FROM {name}")) for (name,) in names}
    for name in ("live", "history"):  # a whole number of seconds has two encodings
        tables[name] = [(*row[:-1], decode_job(row[-1])) for row in tables[name]]
    tables["transitions"] = [(last, msgpack.decode(batch)) for last, batch in tables["transitions"]]
    return tables
