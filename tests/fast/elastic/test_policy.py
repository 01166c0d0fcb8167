"""The policy against a provider that fails, hangs, lies and loses hosts, under a leader that crashes."""

import random
from itertools import count

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from tests.fast.explain.desk import Desk
from xce.config.schema import Host
from xce.core import ClusterMember, Controller, try_new_hosts
from xce.model.job import State
from xce.model.selection import Selection
from xce.protocol.elastic import ElasticState, MachineReport, RequestReport

GB = 2**30
CONFIG = """
[hosts.h1]
slots = 1
mem = "4G"
[queues.normal]
templates = ["a", "b"]
[providers.cloud]
type = "resource_connector"
script_path = "/opt/cloud"
max_hosts = 5
[templates]
a = { provider = "cloud", max_hosts = 4, slots = 2, mem = "8G", idle_time = "1m", boot_timeout = "2m" }
b = { provider = "cloud", max_hosts = 2, slots = 4, mem = "32G", idle_time = "1m", boot_timeout = "2m" }
"""
FAULTS = (
    "refuse",
    "hang",
    "crash",
    "fewer",
    "more",
    "stolen name",
    "small",
    "never joins",
    "silent",
    "reclaim",
    "stuck",
)


class World:
    """A cloud, the cluster's members and a leader that drives the policy. `fault` says whether one happens now."""

    def __init__(self, fault=lambda name: False):
        self.desk, self.fault = Desk(CONFIG), fault
        self.desk.cluster.providers = None
        self.controller, self.policy = self.desk.controller, self.desk.controller.elastic
        self.members = {"h1": ClusterMember("h1", 0, self.controller.config.hosts["h1"], True)}
        self.given, self.running, self.booting, self.reclaimed = {}, set(), {}, set()
        self.numbers, self.warnings, self.asked = count(1), [], []
        self.stored = msgpack.encode(ElasticState())
        self.recover()

    def recover(self):
        self.policy.start(self, msgpack.decode(self.stored, type=ElasticState))

    def commit(self):
        if state := self.policy.take_changes():
            self.stored = msgpack.encode(state)
        assert msgpack.decode(self.stored, type=ElasticState) == self.policy.state, (
            "a change would not have been stored"
        )

    def run(self, seconds):
        for _ in range(seconds // 10):
            self.desk.cluster.advance(10)
            for id, (ready, host) in list(self.booting.items()):
                if ready <= self.controller.now:
                    del self.booting[id]
                    self.members[id] = ClusterMember(id, self.controller.now, host, True)
                    self.controller.add_host(host)  # as it was probed, and the scheduler runs at once
                    self.update_availability(id)
            self.desk.cluster.session()
            self.check()
            self.policy.review()
            self.desk.cluster.session()
            self.commit()
            if not self.ask():
                self.poll()
            self.check()

    def ask(self):
        """Returns whether the leader crashed."""
        controller = self.controller
        if not self.policy.may_need_hosts():
            return False
        copy = Controller(controller.config, controller.history, controller.now, controller.snapshot())
        copy.elastic.state = self.policy.state
        for request in self.policy.plan(try_new_hosts(copy).wanted):
            self.commit()
            assert not self.policy.backoff(request.template.name)
            self.asked.append(controller.now - self.desk.began)
            if self.fault("refuse"):
                self.policy.request_failed(request, "no capacity")
                continue
            self.start_machines(request)
            if self.fault("crash"):
                self.recover()
                return True
            if self.fault("hang"):
                self.policy.request_failed(request, "it did not answer")
            else:
                self.policy.accepted(request, request.key)
        return False

    def start_machines(self, request):
        self.given[request.key] = {}
        for _ in range(request.count - self.fault("fewer") + self.fault("more")):
            id = f"i{next(self.numbers)}"
            self.running.add(id)
            self.given[request.key][id] = name = "h1" if self.fault("stolen name") else id
            if name == id and not self.fault("never joins"):
                self.booting[id] = self.controller.now + 30, Host(id, 64, GB if self.fault("small") else 64 * GB)

    def poll(self):
        self.reclaimed |= {id for id in sorted(self.running) if self.fault("reclaim")}
        for request in list(self.policy.state.requests.values()):
            if self.fault("silent"):
                continue
            if request.provider_id is None:
                self.policy.accepted(request, request.key if request.key in self.given else None)
            if request.provider_id:
                machines = (MachineReport(*each, each[0] in self.reclaimed) for each in self.given[request.key].items())
                self.policy.report(request, RequestReport(tuple(machines), is_complete=True))
            self.commit()
            ids = set() if self.fault("stuck") else {machine.id for machine in request.returning}
            for id in ids:
                assert not any(id in job.run.allocation.tasks_by_host() for job in self.controller.started())
                self.controller.remove_host(id)
                self.running.discard(id)
                self.booting.pop(id, None)
                self.members.pop(id, None)
            self.policy.returned(request, ids)
        self.commit()

    def check(self):
        requests = msgpack.decode(self.stored, type=ElasticState).requests
        known = {id for key, request in requests.items() for id in self.given.get(key, ())}
        assert self.running - self.reclaimed <= known, "a machine has leaked"
        configured = self.controller.config.hosts
        used = {name for job in self.controller.started() for name in job.run.allocation.tasks_by_host()}
        assert all(configured[name].template for name in used - {"h1"}), "a job started before its host was matched"
        hosts = [host.template for name, host in configured.items() if host.template or name == "h1"]
        coming = self.policy.on_the_way()
        assert (hosts.count(""), hosts.count("a") + coming["a"] <= 4, hosts.count("b") + coming["b"] <= 2) == (1, 1, 1)
        assert len(hosts) - 1 + coming.total() <= 5

    # The policy's ClusterMembers

    def find(self, name):
        return self.members.get(name)

    def set_machine(self, host):
        self.controller.add_host(host)

    def update_availability(self, name):
        self.controller.set_unavailable(name, self.policy.why_closed(name))

    def remove(self, name, why):
        assert name != "h1"
        assert not any(name in job.run.allocation.tasks_by_host() for job in self.controller.started())
        del self.members[name]
        self.controller.remove_host(name)

    def warn(self, text):
        self.warnings.append(text)


@pytest.mark.parametrize("seed", range(6))
def test_every_job_runs_and_every_machine_is_returned(seed):
    dice = random.Random(seed)
    odds = {name: dice.choice([0, 0.1, 0.4]) / (10 if name == "reclaim" else 1) for name in FAULTS}
    world = World(lambda name: dice.random() < odds[name])
    for _ in range(8):
        size, tasks, mem = dice.randint(1, 4), dice.choice([1, 1, 2, 6]), dice.choice([1, 6, 20])
        world.desk.do(f"bsub -J a[1-{size}] -n {tasks} -R rusage[mem={mem}G] sleep {dice.randint(5, 90)}")
        world.run(dice.choice([10, 60, 200]))
        if dice.random() < 0.3:
            world.recover()
    odds.update(dict.fromkeys(FAULTS, 0))
    for _ in range(100):
        if world.controller.pending or world.controller.started() or world.policy.state.requests:
            world.run(60)
    assert {job.state for job in world.controller.select(Selection(states=frozenset(State)))} == {State.DONE}
    assert (world.running - world.reclaimed, list(world.controller.config.hosts)) == (set(), ["h1"])
    assert not world.policy.state.requests


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ("never joins", "machine i1 did not join within 2 min"),
        ("small", "machine i1 has 1 GB of memory, and template b says 32 GB"),
        ("stolen name", "provider cloud gave a machine the name of the existing host h1"),
        ("fewer", "provider cloud gave 0 of 1 machine"),
        ("more", "provider cloud gave more machines than the 1 asked for"),
        ("reclaim", "machine i1 ended before it joined"),
        ("silent", "provider cloud has not given 1 machine in 2 min"),
    ],
)
def test_each_fault_has_its_message(faults, message):
    world = World(lambda name: name == faults)
    world.desk.do("bsub -R rusage[mem=20G] sleep 900")
    while not world.warnings:
        world.run(10)
    assert message in world.warnings[0]
    assert message in world.desk.do("badmin rc view")
    if faults != "more":
        assert f"would start it, but {message}" in " ".join(world.desk.why(1)["notes"])


def test_why_names_the_failure_while_unanswered_requests_fill_the_maximum():
    world = World(lambda name: name in ("hang", "silent"))
    world.desk.do("bsub -J a[1-2] -R rusage[mem=20G] sleep 900")
    world.run(10)
    notes = " ".join(world.desk.why(1)["notes"])
    assert "at its maximum of 2 hosts" in notes
    assert "That includes 2 machines that a failed request may have started." in notes
    assert "The latest failure of template b: it did not answer." in notes


def test_the_pause_after_a_failure_doubles_and_the_next_template_is_tried():
    world = World(lambda name: name == "refuse")
    world.desk.do("bsub -R rusage[mem=20G] sleep 900")
    world.run(500)
    assert world.asked == [10, 40, 100, 220, 460]
    world = World(lambda name: name == "refuse" and len(world.asked) == 1)
    world.desk.do("bsub -R rusage[mem=6G] sleep 900")
    world.run(60)
    assert [host.template for host in world.controller.config.hosts.values()] == ["", "b"]


def test_the_hosts_of_a_removed_provider_finish_their_jobs_and_are_returned():
    world = World()
    world.desk.do("bsub -R rusage[mem=20G] sleep 300")
    world.run(60)
    config = world.controller.config
    queues = {"normal": replace(config.queues["normal"], templates=())}
    world.controller.reconfigure(replace(config, templates={}, providers={}, queues=queues))
    world.desk.do("bsub -R rusage[mem=6G] sleep 1")
    world.policy.review()
    world.run(400)
    assert (world.desk.states(1, 2), world.desk.job(1).attempt, world.running) == ("DONE PEND", 1, set())


@pytest.mark.parametrize(
    ("option", "in_queue", "state"), [("", None, "PEND"), ("", False, "PEND"), ("-rn", True, "RUN")]
)
def test_a_host_that_is_taken_back_requeues_its_job_unless_that_was_submitted_with_rn(option, in_queue, state):
    world = World()
    config = world.controller.config
    world.controller.reconfigure(
        replace(config, queues={"normal": replace(config.queues["normal"], rerunnable=in_queue)})
    )
    world.desk.do(f"bsub {option} -R rusage[mem=20G] sleep 900")
    world.run(60)
    assert world.desk.states(1) == "RUN"
    world.reclaimed.add("i1")
    world.run(30)
    assert (world.desk.states(1), "i1" in world.members) == (state, state == "RUN")


def with_allocations(world):
    config = world.controller.config
    world.controller.reconfigure(replace(config, providers={"cloud": replace(config.providers["cloud"], type="slurm")}))
    return world


def test_a_queued_allocation_is_cancelled_once_no_job_waits():
    world = with_allocations(World(lambda name: name == "never joins"))
    world.desk.do("bsub -R rusage[mem=6G] sleep 900")
    world.run(20)
    world.desk.do("bkill 1")
    world.run(40)
    assert world.running == {"i1"}
    world.members["i1"] = ClusterMember("i1", world.controller.now, None, False)
    world.run(30)
    assert (world.running, list(world.members), world.warnings) == (set(), ["h1"], [])


def test_a_host_is_unmatched_from_its_request_until_it_has_its_templates_values():
    policy = (world := with_allocations(World())).policy
    (request,) = policy.plan({"a": 1})
    assert (policy.is_unmatched("a-1-1"), policy.is_unmatched("h1"), policy.is_unmatched("a-2-1")) == (
        True,
        False,
        False,
    )
    policy.report(request, RequestReport((MachineReport("41", "a-1-1"),), is_complete=True))
    for machine in (None, Host("a-1-1", 64, 64 * GB)):
        assert policy.is_unmatched("a-1-1")
        world.members["a-1-1"] = ClusterMember("a-1-1", world.controller.now, machine, True)
        policy.review()
    assert (policy.is_unmatched("a-1-1"), world.controller.config.hosts["a-1-1"].slots) == (False, 2)


@pytest.mark.parametrize("answers", [True, False])
def test_after_a_long_outage_a_new_leader_asks_the_provider_before_it_gives_up(answers):
    world = World(lambda name: name == "never joins" or (name == "silent" and not answers))
    (request,) = world.policy.plan({"a": 1})
    world.start_machines(request)
    world.commit()
    world.recover()
    world.desk.cluster.advance(3600)
    world.run(470)
    assert (world.running, list(world.policy.state.requests)) == ((set(), []) if answers else ({"i1"}, ["a-1"]))
    world.desk.cluster.advance(20)
    world.policy.review()
    assert not world.policy.state.requests
    assert any("never completed" in text for text in world.warnings) != answers


@pytest.mark.parametrize("owner", ["the late machine", "an older host", "a starting machine", "a joined machine"])
def test_a_machine_that_joins_while_it_is_returned_is_removed_unless_the_name_is_anothers(owner):
    policy = (world := World()).policy
    (request,) = policy.plan({"a": 1})
    report = RequestReport((MachineReport("i1", "ip-1"),), is_complete=True)
    policy.report(request, report)
    world.desk.cluster.advance(130)
    policy.review()
    assert request.returning
    added = request.time - 1 if owner == "an older host" else world.controller.now
    world.members["ip-1"] = ClusterMember("ip-1", added, Host("ip-1", 64, 64 * GB), True)
    if owner in ("a starting machine", "a joined machine"):
        policy.report(policy.plan({"b": 1})[0], replace(report, machines=(MachineReport("i2", "ip-1"),)))
    if owner == "a joined machine":
        policy.review()
    policy.returned(request, {"i1"})
    assert ("ip-1" in world.members) == (owner != "the late machine")


def join(world, name, request=None):
    """Add a host, with a request's token or else with an administrator's."""
    world.members[name] = ClusterMember(name, world.controller.now, Host(name, 64, 64 * GB), True)
    if request:
        world.policy.joined(request, name)


def test_a_host_that_joins_with_a_requests_token_under_another_name_takes_no_job_and_is_removed():
    policy = (world := World()).policy
    (request,) = policy.plan({"a": 2})
    policy.report(request, RequestReport((MachineReport("i1", "ip-1"), MachineReport("i2", "ip-2")), is_complete=True))
    world.desk.do("bsub -R rusage[mem=6G] sleep 900")
    join(world, "ip-1", request)
    join(world, "localhost", request)
    join(world, "n1")
    policy.review()
    world.commit()
    world.recover()
    assert [name for name in world.members if policy.why_closed(name)] == ["localhost"]
    world.desk.cluster.advance(130)
    policy.review()
    world.commit()
    assert list(world.members) == ["h1", "ip-1", "n1"]
    assert "ip-2 did not join within 2 min; localhost joined with its token" in world.warnings[0]


@pytest.mark.parametrize("name", ["ip-1", "ip-2"])
def test_a_host_with_the_token_of_an_ended_request_stays_only_if_another_request_names_it(name):
    policy = (world := World()).policy
    first, second = policy.plan({"a": 1, "b": 1})
    join(world, "ip-1", first)
    policy.accepted(first, None)
    policy.review()
    assert (list(policy.state.requests), policy.is_unmatched("ip-1")) == ([second.key], True)
    policy.report(second, RequestReport((MachineReport("i1", name),), is_complete=True))
    world.desk.cluster.advance(130)
    policy.review()
    assert ("ip-1" in world.members) == (name == "ip-1")


def test_a_silent_provider_holds_up_only_the_new_hosts_that_match_its_host_names():
    config = (world := World()).controller.config
    cloud = replace(config.providers["cloud"], host_names=("ip-*", "vm[1-2]"))
    world.controller.reconfigure(replace(config, providers={"cloud": cloud}))
    world.policy.plan({"a": 1})
    for name in ("ip-1", "vm2", "vm3"):
        join(world, name)
    waits = "It waits for provider cloud to name the machines of request a-1"
    assert [world.policy.why_closed(name) for name in ("ip-1", "vm2", "vm3")] == [waits, waits, None]


def test_a_failure_is_reported_while_the_next_host_is_awaited_and_for_a_day():
    world = World(lambda name: name == "never joins")
    world.desk.do("bsub -R rusage[mem=20G] sleep 900")
    while len(world.asked) < 2:
        world.run(10)
    failure = "machine i1 did not join within 2 min"
    assert f"Its latest failure: {failure}." in " ".join(world.desk.why(1)["notes"])
    assert world.policy.problems() == [f"Template b, 1 failure in a row: {failure}"]
    world.desk.cluster.advance(86400)
    assert not world.policy.problems()
