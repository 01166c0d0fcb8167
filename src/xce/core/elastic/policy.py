"""The life of requests for machines: what may be asked for, what providers' reports mean, and what to return.

A machine is starting, then joined, perhaps draining, then returning until its provider confirms that it has ended. The
caller stores `take_changes` before each call to a provider, so that a successor knows of every machine.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from math import inf
from typing import NamedTuple, Protocol

from xce.config.hosts import matches_any
from xce.config.schema import ALLOCATION_TYPES, Config, Host, Template
from xce.core.elastic.hosts import as_template, shortfall
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.protocol.elastic import (
    ElasticState,
    HostRequest,
    Machine,
    MachineReport,
    MachineState,
    RequestReport,
    TemplateFailure,
)
from xce.util.text import counted, duration, listed

FIRST_BACKOFF, LONGEST_BACKOFF = 3, 180  # in the provider's intervals
GIVE_UP = 4  # boot timeouts, after which a request that the provider never completes is dropped
FAILURE_SHOWN = 86400  # seconds after its backoff for which a failure counts as a problem


class ClusterMember(NamedTuple):
    """A node that has the name of a provider's machine."""

    name: str
    added: float  # 0 for a node that cannot be an elastic host
    machine: Host | None  # None until it has connected
    is_reachable: bool


class ClusterMembers(Protocol):
    """The cluster's nodes, as the leader or the simulator keeps them."""

    def find(self, name: str) -> ClusterMember | None: ...

    def set_machine(self, host: Host) -> None:
        """Replace what was probed of a host."""

    def update_availability(self, name: str) -> None:
        """Ask `ElasticPolicy.why_closed` about a host again, and tell the scheduler."""

    def remove(self, name: str, why: str) -> None:
        """Take a host out of the cluster. No job starts there after this call."""

    def warn(self, text: str) -> None: ...


class ElasticPolicy:
    """Keeps the requests and their machines. It decides, and its caller calls the providers."""

    def __init__(self, scheduler: Scheduler, timers: Timers, evict: Callable[[str, str], None]) -> None:
        self._scheduler, self._timers, self._evict = scheduler, timers, evict
        self.state = ElasticState()
        self.closed: dict[str, str] = {}  # draining hosts, with the reason
        self._members: ClusterMembers
        self._by_host: dict[str, tuple[HostRequest, Machine]] = {}
        self._unmatched: set[str] = set()  # hosts that are closed until it is known whether they are elastic
        self._has_changed = False
        self._last_wanted: dict[str, float] = {}  # by request: when a job last waited in a queue of its template
        # Earlier leaders' requests that the provider has not reported on in this term, with their first review's time.
        self._unreported: dict[str, float | None] = {}

    def start(self, members: ClusterMembers, stored: ElasticState) -> None:
        """Continue from what was stored. Until then, only the questions may be used."""
        self._members, self.state = members, stored
        self._unreported = dict.fromkeys(stored.requests)
        self._by_host = {machine.host: (request, machine) for request, machine in self._machines() if machine.host}
        self.closed = {host: machine.note for host, (_, machine) in self._by_host.items() if machine.note}

    def take_changes(self) -> ElasticState | None:
        """The state to store, if it has changed since the last call."""
        has_changed, self._has_changed = self._has_changed, False
        return self.state if has_changed else None

    # Questions

    @property
    def _config(self) -> Config:
        return self._scheduler.config

    def _machines(self) -> Iterator[tuple[HostRequest, Machine]]:
        return ((request, machine) for request in self.state.requests.values() for machine in request.held)

    def on_the_way(self) -> Counter[str]:
        """How many machines of each template are expected to join."""
        counts: Counter[str] = Counter()
        for request in self.state.requests.values():
            counts[request.template.name] += request.expected
        return +counts

    def room(self, template: Template, planned: Mapping[str, int] | None = None) -> int:
        """How many more machines its own and its provider's maximum allow, beside those `planned` by template."""
        of_template = (planned or {}).get(template.name, 0)
        templates = self._config.templates
        of_provider = sum(n for name, n in (planned or {}).items() if templates[name].provider == template.provider)
        for request in self.state.requests.values():
            size = len(request.held) + request.unnamed
            of_template += size * (request.template.name == template.name)
            of_provider += size * (request.provider.name == template.provider)
        room, most = template.max_hosts - of_template, self._config.providers[template.provider].max_hosts
        return max(0, room if most is None else min(room, most - of_provider))

    def backoff(self, template: str) -> TemplateFailure | None:
        """The failure after which no machine of this template may be asked for yet."""
        failure = self.state.failures.get(template)
        return failure if failure and failure.retry_at > self._timers.now else None

    def problems(self) -> list[str]:
        """The recent failures of the templates that have got no host since."""
        return [
            f"Template {name}, {counted(failure.count, 'failure')} in a row: {failure.why}"
            for name, failure in self.state.failures.items()
            if name in self._config.templates and self._timers.now < failure.retry_at + FAILURE_SHOWN
        ]

    def may_need_hosts(self) -> bool:
        """Whether jobs are eligible in a queue that has a template of which machines may be asked for."""
        templates = self._config.templates
        usable = {name for name, template in templates.items() if not self.backoff(name) and self.room(template)}
        queues = {name for name, queue in self._config.queues.items() if usable.intersection(queue.templates)}
        return bool(queues) and any(each.request.queue in queues for each in self._scheduler.pending.classes.values())

    def why_closed(self, name: str) -> str | None:
        """Why a host may start no job: it is draining, or may be an elastic host that lacks its template yet."""
        if name in self.closed:
            return f"It is being returned: {self.closed[name]}"
        if not self.is_unmatched(name):
            return None
        self._unmatched.add(name)
        if request := self._possible_request(name):
            return f"It waits for provider {request.provider.name} to name the machines of request {request.key}"
        if request := next((each for each in self.state.requests.values() if name in each.joined), None):
            return f"It joined with the token of request {request.key}, and has not been matched to one of its machines"
        return "It is being matched to a request for elastic hosts"

    def is_unmatched(self, host: str) -> bool:
        """Whether a host may be a request's, and has yet to get its template's values and its end time.

        It is if it is named after the request, as KEY-NUMBER, has joined with its token, or has joined since and could
        be one of its machines.
        """
        if host in self._by_host:
            return self._by_host[host][1].state == "starting"
        named = self.state.requests.get(host.rpartition("-")[0])
        if named and (named.unnamed or any(each.name == host for each in named.held)):
            return True
        member = self._members.find(host) if self.state.requests else None
        return member is not None and any(self._may_be_of(each, member) for each in self.state.requests.values())

    def _possible_request(self, host: str) -> HostRequest | None:
        """A request whose provider may yet name a host."""
        member = None if host in self._by_host else self._members.find(host)
        waiting = (each for each in self.state.requests.values() if each.lacks_names)
        return member and next((each for each in waiting if self._may_be_of(each, member)), None)

    def _may_be_of(self, request: HostRequest, member: ClusterMember) -> bool:
        if member.name in request.joined:
            return True
        if member.added < request.time:
            return False
        if request.lacks_names and matches_any(member.name, request.token_names):
            return True
        return self._is_named_by(request, member)

    def _is_named_by(self, request: HostRequest, member: ClusterMember) -> bool:
        return any(machine.name and self._members.find(machine.name) == member for machine in request.held)

    def request_with_token(self, token_id: str) -> HostRequest | None:
        return next((each for each in self.state.requests.values() if each.token_id == token_id), None)

    def with_template(self, probed: Host) -> Host:
        """A host as the scheduler sees it: an elastic one has its template's slots, memory and resources."""
        request, machine = self._by_host.get(probed.name, (None, None))
        if request is None or machine is None or machine.state == "starting":
            return probed
        return as_template(probed, request.template, machine.end)

    def next_review(self) -> float:
        """When time alone next gives `review` or `may_need_hosts` another result."""
        times = [failure.retry_at for failure in self.state.failures.values()]
        for request, machine in self._machines():
            if machine.state == "joined":
                times += [machine.end or inf, self._idle_deadline(request, machine)]
        times += [request.deadline for request in self.state.requests.values() if request.expected]
        return min((time for time in times if time > self._timers.now), default=inf)

    # Requests

    def plan(self, wanted: Mapping[str, int], leader: str = "") -> list[HostRequest]:
        """Record a request for each template, cut to what is allowed now. Store them before calling a provider."""
        planned = []
        for name, template in self._config.templates.items():
            if (count := min(wanted.get(name, 0), self.room(template))) and not self.backoff(name):
                self.state.last_number += 1
                key, provider = f"{name}-{self.state.last_number}", self._config.providers[template.provider]
                self.state.requests[key] = HostRequest(key, template, provider, count, self._timers.now, leader=leader)
                planned.append(self.state.requests[key])
                self._has_changed = True
        return planned

    def set_token(self, request: HostRequest, token_id: str) -> None:
        request.token_id, self._has_changed = token_id, True

    def joined(self, request: HostRequest, host: str) -> None:
        """Record that a host has joined with a request's token. It stays only as a provider's machine."""
        request.joined.append(host)
        self._has_changed = True

    def accepted(self, request: HostRequest, provider_id: str | None) -> None:
        """Record the provider's id of a request or, with None, that the provider is known not to have it."""
        request.provider_id, request.is_complete, self._has_changed = provider_id, provider_id is None, True
        if provider_id is not None:
            request.note, request.has_failed = "", False

    def request_failed(self, request: HostRequest, why: str) -> None:
        """Record that asking failed. The provider may have started machines all the same, so the request stays."""
        request.has_failed = True
        self._fail(request, why)

    def note(self, request: HostRequest, problem: str) -> None:
        """Record a problem that changes no plan, such as a status that could not be read. "" clears it."""
        if problem != request.note:
            request.note, self._has_changed = problem, True
            if problem:
                self._members.warn(f"Request {request.key}: {problem}")

    def report(self, request: HostRequest, report: RequestReport) -> None:
        """Apply what a provider says about a request."""
        self._unreported.pop(request.key, None)
        is_new = any(each.id not in request.machines for each in report.machines)
        others = self._machines() if is_new else ()
        taken = {machine.id for other, machine in others if other.provider.name == request.provider.name}
        for each in report.machines:
            if each.id in request.machines or each.id not in taken:
                self._report_machine(request, each)
            elif not request.is_complete:
                self._fail(request, f"provider {request.provider.name} named machine {each.id} of another request")
        if request.is_complete:
            return
        if report.message != request.note and not request.is_cancelled:
            request.note, self._has_changed = report.message, True
        if report.is_complete:
            if request.unnamed:
                given = f"{len(request.machines):,} of {counted(request.count, 'machine')}"
                self._fail(request, f"provider {request.provider.name} gave {given}{_quoted(report.message)}")
            request.is_complete = self._has_changed = True

    def _report_machine(self, request: HostRequest, report: MachineReport) -> None:
        provider, machine = request.provider.name, request.machines.get(report.id)
        if machine is None:
            machine = request.machines[report.id] = Machine(report.id, since=self._timers.now)
            self._has_changed = True
            if len(request.machines) > request.count:
                self._reject(
                    request, machine, f"provider {provider} gave more machines than the {request.count:,} asked for"
                )
            elif request.is_cancelled:
                self._return(machine, "it came too late")
        if report.name not in ("", machine.name) and not machine.host:
            machine.name, self._has_changed = report.name, True
        if report.end not in (None, machine.end) and machine.state in ("starting", "joined"):
            machine.end, self._has_changed = report.end, True
            if machine.state == "joined" and (member := self._members.find(machine.host)) and member.machine:
                self._members.set_machine(self.with_template(member.machine))
        if report.is_gone and not machine.is_gone:
            machine.is_gone = self._has_changed = True
            if machine.state == "starting":
                self._reject(
                    request, machine, f"machine {machine.label} ended before it joined{_quoted(report.message)}"
                )
            elif machine.host:
                self._drain(machine, f"provider {provider} has taken it back{_quoted(report.message)}", evict=True)

    def returned(self, request: HostRequest, ids: set[str]) -> None:
        """Record the provider's confirmation that machines have ended."""
        for machine in request.returning:
            if machine.id in ids:
                self._set_returned(request, machine)

    # The passing of time

    def review(self) -> None:
        """Match new hosts to their machines, and give up the machines that are late, idle or at their end."""
        now = self._timers.now
        for request in list(self.state.requests.values()):
            for machine in request.held:
                if machine.state == "starting":
                    self._review_starting(request, machine)
            if request.expected and request.provider.type in ALLOCATION_TYPES:
                self._review_queued(request)
            is_partial = request.expected > 0
            for machine in request.held:
                if machine.state in ("joined", "draining"):
                    self._review_host(request, machine, is_partial)
                elif machine.is_gone and now >= machine.since + request.template.boot_timeout:
                    self._set_returned(request, machine)  # a provider may refuse to end what has ended
            self._review_request(request)
        unmatched, self._unmatched = self._unmatched, set()
        for name in sorted(unmatched):
            self._members.update_availability(name)

    def _review_queued(self, request: HostRequest) -> None:
        """Cancel allocations that have not joined, once no job has waited for `idle_time`. They may queue for hours."""
        now, template = self._timers.now, self._config.templates.get(request.template.name, request.template)
        queues = {name for name, queue in self._config.queues.items() if template.name in queue.templates}
        if any(each.request.queue in queues for each in self._scheduler.pending.classes.values()):
            self._last_wanted[request.key] = now
        elif now >= self._last_wanted.setdefault(request.key, now) + max(template.idle_time, request.provider.interval):
            for machine in request.held:
                if machine.state == "starting":
                    self._return(machine, "no job waits for it")

    def _review_request(self, request: HostRequest) -> None:
        now, provider, timeout = self._timers.now, request.provider.name, request.template.boot_timeout
        if request.unnamed and not request.is_cancelled and now >= request.deadline:
            missing = counted(request.unnamed, "machine")
            self._fail(
                request, f"provider {provider} has not given {missing} in {duration(timeout)}{_quoted(request.note)}"
            )
            request.is_cancelled = True
        if (asked_since := self._unreported.get(request.key, request.time)) is None:
            asked_since = self._unreported[request.key] = now
        if request.unnamed and now >= asked_since + GIVE_UP * timeout:
            self._fail(request, f"provider {provider} never completed it. Check there whether it left machines running")
            request.is_complete = True
        self._review_joined(request)
        if not request.unnamed and not request.held:
            del self.state.requests[request.key]
            self._last_wanted.pop(request.key, None)
            self._unreported.pop(request.key, None)
            self._has_changed = True

    def _review_joined(self, request: HostRequest) -> None:
        """Remove the hosts that joined with a request's token, once no provider can still name them."""
        is_open = request.unnamed or any(machine.state == "starting" for machine in request.held)
        kept = []
        for name in request.joined:
            if name in self._by_host or (member := self._members.find(name)) is None:
                continue
            others = (each for each in self.state.requests.values() if each is not request)
            if is_open or self._is_named_by(request, member):
                kept.append(name)
            elif other := next((each for each in others if self._may_be_of(each, member)), None):
                other.joined.append(name)
            else:
                self._members.remove(name, f"provider {request.provider.name} did not name it in request {request.key}")
        if kept != request.joined:
            request.joined, self._has_changed = kept, True

    def _review_starting(self, request: HostRequest, machine: Machine) -> None:
        now, template = self._timers.now, request.template
        member = self._members.find(machine.host or machine.name) if machine.name else None
        if member and not machine.host:
            if member.added < request.time or member.name in self._by_host:
                why = f"provider {request.provider.name} gave a machine the name of the existing host {member.name}"
                self._reject(request, machine, why)
                return
            machine.host, self._by_host[member.name], self._has_changed = member.name, (request, machine), True
        if member and member.machine:
            if lacks := shortfall(member.machine, template):
                self._reject(request, machine, f"machine {machine.label} has {lacks}")
                return
            if machine.end is None and template.lifetime:
                machine.end = now + template.lifetime
            self._set_state(machine, "joined")
            self._members.set_machine(self.with_template(member.machine))
            if not self.backoff(template.name):
                self.state.failures.pop(template.name, None)
        elif now >= request.deadline:
            late = f"machine {machine.label} did not join within {duration(template.boot_timeout)}"
            if misnamed := [name for name in request.joined if name not in self._by_host]:
                late += f"; {listed(misnamed[:3])} joined with its token, but must join under the provider's name"
            self._reject(request, machine, late)

    def _review_host(self, request: HostRequest, machine: Machine, is_partial: bool) -> None:
        """While its request `is_partial`, an idle host is kept: a parallel job may be waiting for the others."""
        now, member = self._timers.now, self._members.find(machine.host)
        if member is None:
            self._return(machine, machine.note or "its host was revoked")
            return
        if machine.end is not None and now >= machine.end:
            self._drain(machine, "its time is over", evict=True)
        elif machine.state == "joined" and request.template.name not in self._config.templates:
            self._drain(machine, "its template was removed", evict=False)
        if machine.state == "draining":
            has_ended = machine.is_gone or now >= (machine.end or inf)
            if not self._scheduler.host_use().jobs[machine.host] or (has_ended and not member.is_reachable):
                self._return(machine, machine.note)
        elif now >= self._idle_deadline(request, machine) and not is_partial:
            self._return(machine, "it was idle")

    def _idle_deadline(self, request: HostRequest, machine: Machine) -> float:
        use, template = self._scheduler.host_use(), self._config.templates.get(request.template.name, request.template)
        if use.jobs[machine.host]:
            return inf
        since = max(machine.since, use.last_end.get(machine.host, use.since))
        return since + max(template.idle_time, request.provider.interval)

    # Changes of state

    def _set_state(self, machine: Machine, state: MachineState) -> None:
        machine.state, machine.since, self._has_changed = state, self._timers.now, True

    def _drain(self, machine: Machine, why: str, *, evict: bool) -> None:
        if machine.state == "joined":
            self._set_state(machine, "draining")
            machine.note = self.closed[machine.host] = why
            self._members.update_availability(machine.host)
        if evict and self._scheduler.host_use().jobs[machine.host]:
            self._evict(machine.host, f"Host {machine.host} is being returned: {why}.")

    def _return(self, machine: Machine, why: str) -> None:
        host, machine.host, machine.note = machine.host, "", why
        self._set_state(machine, "returning")
        if host:
            del self._by_host[host]
            self.closed.pop(host, None)
            self._scheduler.host_use().last_end.pop(host, None)
            self._members.remove(host, why)

    def _set_returned(self, request: HostRequest, machine: Machine) -> None:
        """Record that a machine has ended, and remove its host if that joined while it was being returned."""
        self._set_state(machine, "returned")
        late = self._members.find(machine.name) if machine.name else None
        if late is None or late.added < request.time or late.name in self._by_host:
            return
        starting = (each for _, each in self._machines() if each.state == "starting" and each.name)
        if all(self._members.find(each.name) != late for each in starting):
            self._members.remove(late.name, machine.note)

    def _reject(self, request: HostRequest, machine: Machine, why: str) -> None:
        self._return(machine, why)
        self._fail(request, why)

    def _fail(self, request: HostRequest, why: str) -> None:
        """Back off from the template. Failures during one backoff count once."""
        name, now = request.template.name, self._timers.now
        earlier = self.state.failures.get(name) or TemplateFailure(0, now, "")
        count, retry_at = earlier.count, earlier.retry_at
        if retry_at <= now:
            intervals = min(FIRST_BACKOFF * 2 ** min(count, 20), LONGEST_BACKOFF)
            count, retry_at = count + 1, now + intervals * request.provider.interval
        self.state.failures[name], self._has_changed = TemplateFailure(count, retry_at, why), True
        self.note(request, why)


def _quoted(message: str) -> str:
    return f' ("{message}")' if message else ""
