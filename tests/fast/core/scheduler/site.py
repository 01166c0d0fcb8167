"""A virtual cluster with the short words that tests are written in."""

import re

from xce.config import read_config
from xce.core.scheduler.placement.runner import describe_hosts
from xce.model.selection import JobRef
from xce.sim.shell.shell import Shell
from xce.sim.virtual import VirtualCluster

MB, GB = 2**20, 2**30

# Scores of zero offer the hosts in the order of the file.
IN_ORDER = "[score]\nperf = 0\nload = 0\nmem = 0\n"
THREE_HOSTS = f"""{IN_ORDER}
[resources]
bigmem.type = "boolean"
licA.shared = 0
licB.shared = 4
[hosts]
h1 = {{ slots = 8, mem = "16G", type = "X", model = "A" }}
h2 = {{ slots = 8, mem = "64G", type = "X", model = "B", resources.bigmem = true }}
h3 = {{ slots = 4, mem = "8G", type = "X", model = "A", gpus = 2 }}
"""


def hosts(*slots):
    """Hosts h1, h2, ... of these sizes, with 16 GB each."""
    return IN_ORDER + "".join(f'[hosts.h{n}]\nslots = {size}\nmem = "16G"\n' for n, size in enumerate(slots, 1))


def config_of(toml):
    return read_config(toml.encode(), "xce.toml")


class Site:
    def __init__(self, toml=THREE_HOSTS, **options):
        self.toml = toml
        self.cluster = VirtualCluster(config_of(toml), **options)
        self.controller = self.cluster.controller
        self.shell = Shell(self.cluster, read_config=lambda _: config_of(self.toml))
        self.began = self.cluster.now

    def do(self, *lines):
        """Run commands that must succeed, and return the last one's output."""
        for line in lines:
            reply = self.shell.execute(line)
            assert reply.code == 0, f"{line}: {reply.err}{reply.out}"
        return reply.out

    def refusal(self, line):
        reply = self.shell.execute(line)
        assert reply.code != 0, f"{line} was accepted"
        return reply.err + reply.out

    def submit(self, options="", command="work", user="me"):
        return int(re.search(r"<(\d+)>", self.do(f"user {user} bsub {options} {command}"))[1])

    def start(self, options="", command="work", user="me"):
        """Submit and hold a session."""
        job = self.submit(options, command, user)
        self.cluster.session()
        return job

    def reload(self, toml):
        self.toml = toml
        self.do("badmin reconfig")

    def restarted(self, **options):
        """Another site that goes on from this one's stored state."""
        stored = {"snapshot": self.controller.snapshot(), "history": self.cluster.history}
        return Site(self.toml, now=self.cluster.now, **stored, **options)

    def job(self, ref):
        return self.controller.find(JobRef.parse(str(ref)))[0]

    def state(self, ref):
        return self.job(ref).state

    def states(self, *refs):
        return " ".join(self.state(ref) for ref in refs)

    def counts(self, job):
        return dict(self.controller.counts(job))

    def started(self, ref):
        """Seconds from the site's beginning to the job's latest start."""
        return self.job(ref).run.started - self.began

    def buckets(self, ref):
        return self.job(ref).run.allocation.buckets

    def where(self, ref):
        run = self.job(ref).run
        return describe_hosts(run.allocation) if run else None

    def reasons(self, ref):
        return self.controller.reasons(self.job(ref))

    def codes(self, ref):
        return [reason.code for reason in self.reasons(ref)]

    def why(self, ref):
        return "; ".join(reason.text for reason in self.reasons(ref))

    def free(self, host, resource):
        return next(status for status in self.controller.hosts() if status.host.name == host).free[resource]
