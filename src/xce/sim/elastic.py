"""Simulated providers: each machine joins `boot_time` after its request, and is paid for until it is returned."""

from collections import Counter, defaultdict
from math import inf

from msgspec.structs import replace

from xce.config.schema import Host, Template
from xce.core import ClusterMember, Controller, Factories, try_new_hosts
from xce.protocol.elastic import ElasticState, MachineReport, RequestReport


class VirtualProviders:
    """Drives the controller's policy for elastic hosts, and stands in for both the providers and the members."""

    def __init__(self, controller: Controller, plugins: Factories) -> None:
        self._controller, self._policy, self._plugins = controller, controller.elastic, plugins
        self.started: Counter[str] = Counter()  # machines, by template
        self.seconds: defaultdict[str, float] = defaultdict(float)  # from request to return, by template
        self.slot_seconds = 0.0  # as members of the cluster
        self.peak_slots = 0  # of the whole cluster
        self._booting: dict[str, Template] = {}  # by machine
        self._ready: dict[str, float] = {}
        self._members: dict[str, ClusterMember] = {}
        self._last_check, self._next_check = -inf, inf
        self._policy.start(self, ElasticState())

    @property
    def next_event(self) -> float:
        return min(self._next_check, min(self._ready.values(), default=inf), self._policy.next_review())

    @property
    def has_machines(self) -> bool:
        return bool(self._members or self._ready)

    def usage(self) -> dict[str, dict[str, float]]:
        """For each template, the number of machines that were started and their hours from request to return."""
        seconds = self.seconds.copy()
        for request in self._policy.state.requests.values():
            seconds[request.template.name] += len(request.held) * (self._controller.now - request.time)
        return {
            name: {"hosts": count, "host_hours": round(seconds[name] / 3600, 3)} for name, count in self.started.items()
        }

    def restore_hosts(self) -> None:
        """Add the elastic hosts again that a new configuration has dropped."""
        for name, member in self._members.items():
            if member.machine and name not in self._controller.config.hosts:
                self.set_machine(self._policy.with_template(member.machine))

    def note_change(self) -> None:
        """Call when jobs or hosts have changed, so that the waiting jobs are checked within the providers' interval."""
        if self._next_check == inf and self._policy.may_need_hosts():
            interval = min(provider.interval for provider in self._controller.config.providers.values())
            self._next_check = max(self._controller.now, self._last_check + interval)

    def advance(self) -> None:
        """Let the machines that have booted join, and return those that the policy gives up."""
        now, policy = self._controller.now, self._policy
        for name in [name for name, ready in self._ready.items() if ready <= now]:
            del self._ready[name]
            self._members[name] = ClusterMember(name, now, replace(self._booting.pop(name).host, name=name), True)
        policy.review()
        for request in [each for each in policy.state.requests.values() if each.returning]:
            template, ids = request.template.name, {machine.id for machine in request.returning}
            self.seconds[template] += len(ids) * (now - request.time)
            for id in ids:
                self._ready.pop(id, None)
                self._booting.pop(id, None)
            policy.returned(request, ids)
        self.note_change()

    def check_demand(self) -> None:
        """Request machines, if a check is due. Call it once the scheduler has started what it can."""
        controller, now = self._controller, self._controller.now
        if now < self._next_check:
            return
        self._last_check, self._next_check = now, inf
        if not self._policy.may_need_hosts():
            return
        copy = Controller(
            controller.config, controller.history, now, controller.snapshot(), controller.utc_offset, self._plugins
        )
        copy.start_what_if(controller.history)
        copy.elastic.state = self._policy.state
        for request in self._policy.plan(try_new_hosts(copy).wanted):
            template = request.template
            names = [f"{request.key}-{number}" for number in range(1, request.count + 1)]
            self._policy.accepted(request, request.key)
            self._policy.report(request, RequestReport(tuple(MachineReport(name, name) for name in names), True))
            self._booting |= dict.fromkeys(names, template)
            self._ready |= dict.fromkeys(names, now + template.boot_time)
            self.started[template.name] += request.count

    # The policy's `ClusterMembers`

    def find(self, name: str) -> ClusterMember | None:
        return self._members.get(name)

    def set_machine(self, host: Host) -> None:
        self._controller.add_host(host)
        self.peak_slots = max(self.peak_slots, sum(each.slots for each in self._controller.config.hosts.values()))

    def update_availability(self, name: str) -> None:
        self._controller.set_unavailable(name, self._policy.why_closed(name))

    def remove(self, name: str, why: str) -> None:
        member = self._members.pop(name)
        self.slot_seconds += (member.machine.slots if member.machine else 0) * (self._controller.now - member.added)
        self._controller.remove_host(name)
        self._controller.set_unavailable(name, None)

    def warn(self, text: str) -> None:
        """`badmin rc view` shows what went wrong."""
