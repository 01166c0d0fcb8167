"""A virtual cluster in which sweeps run, with a record of every chunk."""

from collections import Counter

from msgspec import msgpack

from xce.config import read_config
from xce.model.items import parse_ranges
from xce.model.job import FINISHED, Job, Outcome, Usage
from xce.model.orders import AttemptId, Ended
from xce.model.selection import JobRef
from xce.model.spec import JobSpec, Program, Request
from xce.model.sweep import Failure, Offer, Results, failures_key
from xce.protocol.sweeps import SweepSubmission
from xce.sim.virtual import VirtualCluster
from xce.sim.worker import sleep_length

ADMIN = "admin"
THREE_HOSTS = '[hosts."h[1-3]"]\nslots = 2\nmem = "8G"\n'


def config_of(text):
    return read_config(f'{text}\n[cluster]\nadmins = ["{ADMIN}"]'.encode(), "xce.toml")


def host_of(job):
    return job.run.allocation.buckets[0].host


class World:
    """`slowness` multiplies the time that an item takes on a host."""

    def __init__(self, text=THREE_HOSTS, slowness=None):
        self.slowness = slowness or {}
        self.granted = []
        self.cluster = VirtualCluster(config_of(text), self._length, utc_offset=0, now=4 * 86400.0)  # a Monday
        self.began = self.cluster.now

    def _length(self, job):
        length = sleep_length(job)
        if job.chunk:
            self.granted.append((self.cluster.now - self.began, host_of(job), job.chunk.items))
        return length and length * self.slowness.get(host_of(job), 1)

    @property
    def controller(self):
        return self.cluster.controller

    def restart(self):
        """From what the journal would hold."""
        self.cluster.flush()
        old, granted = self.cluster, self.granted[:]
        snapshot = old.controller.snapshot()
        snapshot.jobs = msgpack.decode(msgpack.encode(snapshot.jobs), type=list[Job])
        options = {"now": old.now, "utc_offset": 0, "snapshot": snapshot, "history": old.history}
        self.cluster = VirtualCluster(old.controller.config, self._length, **options)
        self.granted = granted

    def sweep(self, items, command="work", user="ann", **options):
        words, pieces = tuple(command.encode().split()), parse_ranges(f"1-{items}").pieces()
        job = self.controller.submit(SweepSubmission(words, b"/", b"", pieces=pieces, **options).spec(user, "h1"), {})
        self.cluster.session()
        return job.id

    def job(self, command="work", user="bob", **request):
        job = self.controller.submit(JobSpec(Request(user, **request), Program(command.encode())), {})
        self.cluster.session()
        return job.id

    def record(self, job):
        (record,) = self.controller.find(JobRef(job))
        return record

    def chunks(self, job=None):
        return [each for each in self.controller.started() if each.chunk and job in (None, each.id)]

    def hosts(self, job=None):
        return Counter(map(host_of, self.chunks(job)))

    def picks(self, job):
        return list(map(str, self.controller.sweep_picks(self.record(job))))

    def reasons(self, job):
        return [(each.code, each.text, each.hosts) for each in self.controller.reasons(self.record(job))]

    def offer(self, host, name, needs=""):
        self.controller.advertise(ADMIN, [host], name, Offer((b"/opt/" + name.encode(),), needs))
        self.cluster.session()

    def claim(self, host, seconds=float("inf")):
        self.controller.claim_hosts(ADMIN, [host], seconds)
        self.cluster.session()

    def end(self, chunk, ran=None, failing=(), seconds=1.0, **more):
        """As its host would report it."""
        ran = chunk.chunk.items.count if ran is None else ran
        results = Results(ran, seconds, tuple(Failure(number, exit_code=1) for number in failing), **more)
        self.cluster._worker.forget(AttemptId.of(chunk))
        self.controller.report(Ended(AttemptId.of(chunk), Outcome(self.cluster.now, 0), Usage(), results))
        self.cluster.session()

    def failures(self, job):
        batches = (self.controller.content(failures_key(job, n)) for n in range(self.record(job).progress.batches))
        return [failure for batch in batches for failure in msgpack.decode(batch, type=list[Failure])]

    def run_out(self, job):
        while self.record(job).state not in FINISHED:
            assert self.cluster.step(), "it is stuck"
        return self.cluster.now - self.began
