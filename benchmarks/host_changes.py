"""The cost of adding, changing and removing one host, in a cluster that runs ten jobs on each host.

A change goes through the leader's own code: its members, the configuration, the scheduler, and the encoding of what it
stores. There is no disk and no network. A tenth as many jobs wait, nearly all with a request of their own. Times are
CPU times, and each size runs in a process of its own.
"""

import argparse
import gc
import random
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace
from scale import milliseconds, submit

from xce.cluster.leader.hosts import HostManager
from xce.cluster.leader.membership import Members
from xce.config.schema import Host
from xce.core import Controller
from xce.journal import Journal
from xce.model.spec import Request
from xce.sim.history import MemoryHistory

SLOTS, CHANGES, HOUR = 10, 30, 3600
TOML = """
[hosts."n[00001-{hosts:05}]"]
[host_groups]
half = ["n[00001-{half:05}]"]
[queues.normal]
[queues.half]
hosts = ["half"]
[limits.each]
per = ["user", "host"]
hosts = ["half"]
slots = 10
"""
REQUIREMENTS = ("rusage[mem={}]", "select[model==generic] rusage[mem={}]", "span[hosts=1] rusage[mem={}]")


class Leader:
    """A leader whose hosts are all connected and available."""

    def __init__(self, hosts, folder):
        self.members = Members(Journal(Path(folder, "journal.db")), "benchmark")
        self.members.set_text(TOML.format(hosts=hosts, half=hosts // 2).encode())
        for number in range(1, hosts + 1):
            self.join(f"n{number:05}")
        self.controller = Controller(self.members.config("boss"), MemoryHistory(), now=0)
        channel = SimpleNamespace(is_stopping=False, config_error="", is_reconciled=True, known=(), state=None)
        node = SimpleNamespace(channel=channel, is_silent=False, is_full=False, lease_is_over=False)
        heartbeats = SimpleNamespace(channel=lambda name: None, of=lambda member: node)
        self.members.take_changed_hosts()
        self.manager = HostManager(self.controller, self.members, heartbeats, self.rebuild, "n00001")
        self.store()

    def rebuild(self):
        self.controller.reconfigure(self.members.config("boss"))

    def join(self, name):
        self.members.add(name, name, ["host"])
        self.change(name, machine=Host(name, SLOTS, 2**38))

    def change(self, name, **values):
        self.members.update(replace(self.members.by_name[name], **values))

    def store(self):
        return self.manager.take_facts(), self.controller.drain()

    def turn(self, event):
        event()
        self.manager.note_members_changed()
        self.manager.apply_reports(self.controller, is_degraded=False)
        self.store()


def fill(controller, jobs, dice, *, all_differ):
    for number in range(jobs):
        requirement = dice.choice(REQUIREMENTS).format(1000 + (number if all_differ else number % 30))
        queue, limit = "half" if all_differ and number % 2 else "normal", HOUR * dice.randint(1, 24)
        submit(controller, Request(f"user{number % 10}", queue=queue, requirements=(requirement,), run_limit=limit))
    controller.drain()


def placement(hosts, ending, folder):
    """The time for each job that starts on an idle cluster, of whose hosts `ending` have an end time."""
    leader, dice = Leader(hosts, folder), random.Random(1)
    for name in dice.sample(list(leader.members.by_name), ending):
        leader.change(name, machine=Host(name, SLOTS, 2**38, ends_at=dice.uniform(HOUR, 24 * HOUR)))
    leader.rebuild()
    fill(leader.controller, hosts * SLOTS // 2, dice, all_differ=False)
    return 1000 * milliseconds(leader.controller.schedule) / leader.controller.started_count


def measure(hosts):
    with tempfile.TemporaryDirectory() as folder:
        figures = {
            "a placement (us)": placement(hosts, 0, folder),
            "a placement, if a tenth of the hosts have end times (us)": placement(hosts, hosts // 10, folder),
        }
        leader, dice = Leader(hosts, folder), random.Random(1)
    controller = leader.controller
    fill(controller, hosts * SLOTS, dice, all_differ=False)
    controller.schedule()
    fill(controller, hosts, dice, all_differ=True)
    controller.schedule()
    leader.store()
    assert controller.started_count == hosts * SLOTS
    gc.freeze()
    times = {"a host joins": [], "a busy host's hardware changes": [], "a busy host is revoked": []}
    sessions = []
    for number, name in enumerate(dice.sample(list(leader.members.by_name), CHANGES)):
        events = (
            partial(leader.join, f"cloud{number}"),
            partial(leader.change, name, machine=Host(name, SLOTS, 2**39)),
            partial(leader.change, name, revoked=True),
        )
        for each, event in zip(times.values(), events, strict=True):
            each.append(milliseconds(partial(leader.turn, event)))
            sessions.append(milliseconds(controller.schedule))
            leader.store()
    assert controller.started_count == (hosts + CHANGES) * SLOTS
    for name, each in (times | {"the next session": sessions}).items():
        figures |= {f"{name}, median (ms)": statistics.median(each), f"{name}, longest (ms)": max(each)}
    figures["a rebuild (ms)"] = milliseconds(leader.rebuild)
    figures["the session after a rebuild (ms)"] = milliseconds(controller.schedule)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1000, 10_000])
    sizes = parser.parse_args().hosts
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        results = list(pool.map(measure, sizes))
    print(f"{'hosts':<58}" + "".join(f"{size:>10,}" for size in sizes))
    for name in results[0]:
        print(f"{name:<58}" + "".join(f"{figures[name]:>10,.1f}" for figures in results))


if __name__ == "__main__":
    main()
