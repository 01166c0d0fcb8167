"""The predictor: keeps statistics for each group of a user's similar jobs, and asks the estimators about a job."""

from collections.abc import Callable, Iterable
from heapq import heapify, heapreplace

from msgspec import Struct, field, msgpack

from xce.core.prediction import memory, run_time
from xce.core.prediction.observation import observe
from xce.core.prediction.similarity import Keys, array_key, keys_of, name_pattern, program_name
from xce.model.job import Job, Outcome, Usage
from xce.model.prediction import Estimate, Prediction, Similarity, StoredGroup

MAX_USER_GROUPS = 2000  # of groups with one job, and as many again of those with more
MAX_GROUPS = 100_000
_EVICTED_AT_ONCE = 500  # when the whole table is full


class Group(Struct, array_like=True, gc=False):
    """The statistics of one group of similar jobs. It is stored by position: add fields last, with defaults."""

    updated: int = 0  # rises with each update of any group
    is_repeated: bool = False  # it has had more than one job
    run_times: run_time.RunTimes = field(default_factory=run_time.RunTimes)
    peaks: memory.Peaks = field(default_factory=memory.Peaks)


_encode, _decode = msgpack.Encoder().encode, msgpack.Decoder(Group).decode


class _UserGroups:
    """One user's groups by key, least recently updated first. Names that never recur evict only one another."""

    __slots__ = ("repeated", "single")

    def __init__(self) -> None:
        self.single: dict[int, Group] = {}
        self.repeated: dict[int, Group] = {}

    def __len__(self) -> int:
        return len(self.single) + len(self.repeated)


class Predictor:
    """Learns from each attempt that ends, and predicts for any job. Asking changes nothing."""

    def __init__(self, stored: Iterable[StoredGroup] = ()) -> None:
        self.learns = True  # false in a simulation that makes up its jobs' ends, or uses no prediction
        self.on_learn: Callable[[Job], None] = lambda job: None  # told of each job that it has learned from
        self._users: dict[str, _UserGroups] = {}
        self._changed: dict[tuple[str, int], Group | None] = {}  # since the last drain
        self._count = self._updates = 0
        groups = [(_decode(each.statistics), each) for each in stored if each.statistics]
        for group, each in sorted(groups, key=lambda pair: pair[0].updated):
            own = self._groups_of(each.user)
            (own.repeated if group.is_repeated else own.single)[each.key] = group
            self._count, self._updates = self._count + 1, group.updated

    @property
    def is_empty(self) -> bool:
        return not self._count

    # Predicting

    def similar(self, job: Job, keys: Keys = ()) -> list[tuple[Similarity, Group]]:
        """The job's groups that have any history, most specific first. A caller that has its `keys` saves time."""
        own = self._users.get(job.spec.request.user)
        if own is None or job.spec.sweep:
            return []
        repeated, single = own.repeated, own.single
        keys = keys or keys_of(job)
        return [(level, group) for level, key in keys if (group := repeated.get(key) or single.get(key))]

    def run_time(self, job: Job, keys: Keys = ()) -> Estimate | None:
        groups = [(level, group.run_times) for level, group in self.similar(job, keys)]
        return run_time.estimate(groups, job.spec.request)

    def memory(self, job: Job) -> Estimate | None:
        return memory.estimate([(level, group.peaks) for level, group in self.similar(job)], job.spec.request)

    def predict(self, job: Job) -> Prediction:
        name = name_pattern(job.spec.name)
        program = "" if name else program_name(job.spec.program.command)
        return Prediction(self.run_time(job), self.memory(job), name, program)

    # Learning

    def learn(self, job: Job, outcome: Outcome, usage: Usage | None) -> None:
        """Learn from an attempt that has just ended. A sweep's chunks teach nothing, since their sizes vary."""
        if not self.learns or job.chunk or job.spec.sweep or (observation := observe(job, outcome, usage)) is None:
            return
        user = job.spec.request.user
        own = self._groups_of(user)
        for _, key in keys_of(job):
            if group := own.repeated.pop(key, None) or own.single.pop(key, None):
                group.is_repeated, table = True, own.repeated
            else:
                group, table = Group(), own.single
                self._count += 1
            group.updated = self._updates = self._updates + 1
            group.run_times.learn(observation)
            group.peaks.learn(observation)
            table[key] = self._changed[user, key] = group
            if len(table) > MAX_USER_GROUPS:
                self._evict(user, table, next(iter(table)))
        if self._count > MAX_GROUPS:
            self._evict_from_largest_users()
        self.on_learn(job)

    def learn_from(self, finished: Iterable[Job]) -> None:
        """Learn from the records of finished jobs, in the order in which they ended."""
        for job in sorted(finished, key=lambda job: job.outcome.ended if job.outcome else 0):
            if job.outcome:
                self.learn(job, job.outcome, job.usage)

    def learn_peak(self, job: Job, peak: int) -> None:
        """Learn from a running job that needs more memory than was predicted."""
        user = job.spec.request.user
        own = self._groups_of(user)
        for _, key in keys_of(job):
            if group := own.repeated.get(key) or own.single.get(key):
                group.peaks.raise_to(peak)
                self._changed[user, key] = group

    def array_ended(self, job: Job) -> None:
        """Drop the group of an array that has no element left to run."""
        user, key = job.spec.request.user, array_key(job.id)
        if own := self._users.get(user):
            for table in (own.single, own.repeated):
                if key in table:
                    self._evict(user, table, key)

    def _groups_of(self, user: str) -> _UserGroups:
        if (own := self._users.get(user)) is None:
            own = self._users[user] = _UserGroups()
        return own

    def _evict(self, user: str, table: dict[int, Group], key: int) -> None:
        del table[key]
        self._changed[user, key] = None
        self._count -= 1

    def _evict_from_largest_users(self) -> None:
        sizes = [(-len(own), user) for user, own in self._users.items()]
        heapify(sizes)
        while self._count > MAX_GROUPS - _EVICTED_AT_ONCE:
            own = self._users[user := sizes[0][1]]
            table = own.single or own.repeated
            self._evict(user, table, next(iter(table)))
            heapreplace(sizes, (-len(own), user))
            if not own:
                del self._users[user]

    # Storing

    def drain(self) -> list[StoredGroup]:
        """Take the groups that have changed."""
        if not self._changed:
            return []
        changed, self._changed = self._changed, {}
        return [StoredGroup(user, key, _encode(group) if group else None) for (user, key), group in changed.items()]

    def everything(self) -> list[StoredGroup]:
        return [
            StoredGroup(user, key, _encode(group))
            for user, own in self._users.items()
            for table in (own.single, own.repeated)
            for key, group in table.items()
        ]
