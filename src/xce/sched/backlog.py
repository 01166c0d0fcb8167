"""The jobs that are eligible to start, in lines, and the lines in tiers."""

from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.reasons import Code, Reason
from xce.model.spec import Request
from xce.sched.compiler import PluginError
from xce.sched.lines import Entry, Line, Tier, Waits
from xce.sched.machinery import Machinery


def invalid(error: XceError) -> Reason:
    """Why a request that no longer compiles waits: the first line of the refusal."""
    return Reason(Code.INVALID, str(error).partition("\n")[0].rstrip("."))


class Backlog:
    """A line that a gate holds back is in no tier, so sessions spend nothing on it."""

    def __init__(self, machinery: Machinery) -> None:
        self.lines: dict[Request, Line] = {}
        self.unseen: dict[Line, None] = {}  # lines whose cause of waiting no session has found yet
        self.refit(machinery, {}, 0.0)

    def refit(self, machinery: Machinery, gates: dict[str, Reason], now: float) -> None:
        """Follow a change in the configuration, in the closed hosts, or in the queues that start no jobs."""
        self._machinery, self._gates, config = machinery, gates, machinery.config
        tiers: dict[tuple[int, str], Tier] = {}
        self._tier_of: dict[str, Tier] = {}
        for queue in sorted(config.queues.values(), key=lambda queue: -queue.priority):
            picker = (queue.picker or config.picker).removeprefix("builtin_")
            tier = Tier(queue.priority, queue.picker or config.picker)
            self._tier_of[queue.name] = tiers.setdefault((queue.priority, picker), tier)
        self.tiers = list(tiers.values())
        for line in self.lines.values():
            self._fit(line, now)
            if line.tier:
                line.tier.refile(line)

    def _fit(self, line: Line, now: float) -> None:
        request, machinery = line.request, self._machinery
        try:
            line.demand, line.gate = machinery.compiler.demand(request), self._gates.get(request.queue)
        except XceError as error:
            line.demand, line.gate = None, invalid(error)
        except PluginError as error:
            line.demand, line.gate = None, Reason(Code.ERROR, str(error))
        if line.gate:
            line.tier = None
            line.blame(line.gate.code, now)
            self.unseen.pop(line, None)
        else:
            project = machinery.config.projects.get(request.project)
            line.precedence = (-project.priority if project else 0, -request.priority)
            line.tier = self._tier_of[request.queue]
            self.unseen[line] = None

    def add(self, job: Job, since: float, cause: str = Code.NEW) -> None:
        request = job.spec.request
        line = self.lines.get(request)
        if line is None:
            line = self.lines[request] = Line(request, since, cause)
            self._fit(line, since)
        line.add(job, since)
        if line.tier and line.entries[0][3] is job:
            line.tier.refile(line)

    def locate(self, job: Job) -> tuple[Line, Entry] | None:
        line = self.lines.get(job.spec.request)
        at = line.find(job) if line else None
        return None if line is None or at is None else (line, line.entries[at])

    def remove(self, job: Job, now: float) -> Waits:
        line = self.lines[job.spec.request]
        at = line.find(job)
        assert at is not None
        waits = line.waits(line.entries[at], now)
        self.remove_at(line, at)
        return waits

    def remove_at(self, line: Line, at: int) -> None:
        del line.entries[at]
        if line.tier and not at:
            line.tier.refile(line)
        if not line.entries:
            del self.lines[line.request]
            self.unseen.pop(line, None)
