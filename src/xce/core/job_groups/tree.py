"""The tree of job groups, with the number of jobs in each. Implicit groups come and go with their jobs."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping

from xce.core.jobs.store import Key
from xce.core.outbox import Outbox
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.job import Job
from xce.model.job_groups import DECLARED, JobGroup, default_group, default_group_owner, group_path, parent_path

CLEAN_PERIOD = 3600  # for how long an empty implicit group stays, unless clean_period is set
_REMOVED_IN_STEP = 2000


class Group:
    """One node of the tree. Its counts include its subgroups' jobs."""

    __slots__ = ("children", "eligible", "lineage", "path", "record", "started", "unfinished")

    def __init__(self, path: str, record: JobGroup, parent: Group | None) -> None:
        self.path, self.record = path, record
        self.lineage: tuple[Group, ...] = (self, *parent.lineage) if parent else (self,)  # innermost first
        self.children: dict[Group, None] = {}
        self.unfinished = 0  # jobs and array elements
        self.started = 0  # running and suspended jobs, elements and chunks: what a limit counts
        self.eligible: dict[Key, Job] = {}  # its own only

    @property
    def is_empty(self) -> bool:
        return not self.unfinished and not self.started

    @property
    def is_full(self) -> bool:
        return self.record.limit is not None and self.started >= self.record.limit

    def subtree(self) -> Iterator[Group]:
        """This group and those below it, parents first."""
        yield self
        for child in self.children:
            yield from child.subtree()


class GroupTree:
    """Holds the groups and counts their jobs. Each change to a group is a change of its own for the journal."""

    def __init__(self, stored: Mapping[str, JobGroup], scheduler: Scheduler, timers: Timers, outbox: Outbox) -> None:
        self._scheduler, self._timers, self._outbox = scheduler, timers, outbox
        self.groups: dict[str, Group] = {}
        # The entries of `[job_groups]`, as they were last applied:
        self.declared = {key.removeprefix(DECLARED): each for key, each in stored.items() if key.startswith(DECLARED)}
        self.owned: Counter[str] = Counter()  # the number of each user's groups
        self.on_limit_change: Callable[[Group], None] = lambda group: None
        self._empty_since: OrderedDict[Group, float] = OrderedDict()  # implicit groups, longest empty first
        self._is_cleaning = False
        for path in sorted(path for path in stored if not path.startswith(DECLARED)):
            self._insert(path, stored[path])
        for group in reversed(self.groups.values()):
            self._note_if_empty(group)

    def stored(self) -> dict[str, JobGroup]:
        """All that the journal has."""
        declared = {DECLARED + path: record for path, record in self.declared.items()}
        return {path: group.record for path, group in self.groups.items()} | declared

    def find(self, label: str) -> Group | None:
        """The group of a job's -g."""
        return self.groups.get(label) or self.groups.get(group_path(label))

    def existing_lineage(self, label: str) -> tuple[Group, ...]:
        """The groups that a job with this -g would be in, as far as they exist."""
        path = group_path(label)
        while path and path not in self.groups:
            path = parent_path(path)
        return self.groups[path].lineage if path else ()

    def is_owner(self, user: str, label: str) -> bool:
        """Whether the user owns this group or one above it."""
        group = self.find(label)
        return group is not None and any(each.record.owner == user for each in group.lineage)

    def new_owner(self, path: str, creator: str) -> str:
        """The owner of a new group. No user may gain control of others' default job group by creating it first."""
        config = self._scheduler.config
        if not config.default_job_group or not creator or creator in config.admins:
            return creator
        owner = default_group_owner(config.default_job_group, path)
        return creator if owner is None else owner

    # Changing groups

    def create(self, path: str, creator: str) -> Group:
        """The group at a valid path. It and its parents are created as implicit ones if they are missing."""
        if path not in self.groups:
            if parent := parent_path(path):
                self.create(parent, creator)
            self._outbox.changes.job_groups[path] = record = JobGroup(self.new_owner(path, creator), is_implicit=True)
            self._note_if_empty(self._insert(path, record))
        return self.groups[path]

    def _insert(self, path: str, record: JobGroup) -> Group:
        parent = self.groups.get(parent_path(path))
        group = self.groups[path] = Group(path, record, parent)
        if parent:
            parent.children[group] = None
        self.owned[record.owner] += 1
        return group

    def update(self, group: Group, record: JobGroup) -> None:
        before = group.record
        self._outbox.changes.job_groups[group.path] = group.record = record
        self.owned[before.owner] -= 1
        self.owned[record.owner] += 1
        self._note_if_empty(group)
        if record.limit != before.limit:
            self.on_limit_change(group)

    def remove(self, group: Group) -> None:
        """Remove an empty group that has no subgroups."""
        self.update(group, JobGroup(group.record.owner))
        del self.groups[group.path]
        self._outbox.changes.job_groups[group.path] = None
        self.owned[group.record.owner] -= 1
        for parent in group.lineage[1:2]:
            del parent.children[group]
            if parent not in self._empty_since:
                self._note_if_empty(parent)

    # Counting jobs

    def count_unfinished(self, job: Job, change: int) -> None:
        """Follow a record into or out of its group."""
        group = self.find(job.spec.job_group) or self._create_for(job)
        for each in group.lineage if group else ():
            each.unfinished += change
            self._note_if_empty(each)

    def count_started(self, job: Job, change: int) -> tuple[Group, ...]:
        """Follow the start or the end of a job or chunk. Returns the groups that count it."""
        group = self.find(job.spec.job_group) or self._create_for(job)
        for each in group.lineage if group else ():
            each.started += change
            self._note_if_empty(each)
        return group.lineage if group else ()

    def _create_for(self, job: Job) -> Group | None:
        """The levels of the site's default group that users share belong to none of them."""
        path, request = group_path(job.spec.job_group), job.spec.request
        pattern = self._scheduler.config.default_job_group or ""
        shared = parent_path(pattern.partition("%u")[0]) if "%u" in pattern else pattern
        shared = group_path(default_group(shared, request.user, request.project))
        if shared and f"{path}/".startswith(f"{shared}/"):
            self.create(shared, "")
        return self.create(path, request.user) if path else None

    # Removing implicit groups

    def _note_if_empty(self, group: Group) -> None:
        self._empty_since.pop(group, None)
        if group.record.is_implicit and group.is_empty:
            self._empty_since[group] = self._timers.now
            self._clean_at(self._timers.now + self._clean_period)

    @property
    def _clean_period(self) -> float:
        return self._scheduler.config.clean_period or CLEAN_PERIOD

    def _clean_at(self, moment: float) -> None:
        if not self._is_cleaning:
            self._is_cleaning = True
            self._timers.at(moment, self._clean)

    def _clean(self) -> None:
        now = self._timers.now
        for _ in range(_REMOVED_IN_STEP):
            if not self._empty_since or next(iter(self._empty_since.values())) + self._clean_period > now:
                break
            group = self._empty_since.popitem(last=False)[0]
            if not group.children:
                self.remove(group)
        self._is_cleaning = False
        if self._empty_since:
            self._clean_at(max(now + 1, next(iter(self._empty_since.values())) + self._clean_period))
