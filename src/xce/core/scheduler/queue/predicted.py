"""The `predicted` picker, and the predictions of the request classes that it orders."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from operator import attrgetter

from xce.config.schema import Config
from xce.core.prediction.predictor import Predictor
from xce.core.prediction.similarity import Keys, keys_of
from xce.core.scheduler.queue.pickers import UNKNOWN_LENGTH, JobSequence, Key, merge
from xce.core.scheduler.queue.request_classes import RequestClass
from xce.core.scheduler.request.compiled import expected_length
from xce.model.job import Job
from xce.util.text import counted, duration

# `benchmarks/picker.py` measures the effect of these three.
_LONGEST_WAIT = 3.5  # in starvation ages: when the narrowest job goes first
_WIDTH_DISCOUNT = 0.75  # the part of that wait which a job as wide as the cluster is spared
_OVERDUE_SCORE = 1800  # the highest score of a job that has waited half as long

UPDATES_PER_JOB = 32  # the request classes that are predicted again for each job that ends

_FIRST_KEY = attrgetter("first_key")


class Predicted:
    """The `predicted` picker: by priority, then by the least score, which is predicted run time x sqrt(tasks).

    That is the order of Smith's rule for the least mean slowdown, in which a job's weight is 1 / run time.

    Waiting promotes a job twice. First its score is capped, so that it can get the reservation but short jobs still
    pass it. Later it goes before all. A wide job is promoted sooner, since it must then wait for the cluster to drain.
    """

    def __init__(self, config: Config) -> None:
        self._longest_wait = _LONGEST_WAIT * config.starvation_age
        self.set_cluster_slots(sum(host.slots for host in config.hosts.values()))

    def set_cluster_slots(self, slots: int) -> None:
        self._slots_root = math.sqrt(max(1, slots))

    def _standing(self, request_class: RequestClass, index: int) -> tuple[float, float, float]:
        """A job's score, the time from which that is capped, and the time from which it goes first."""
        width = math.sqrt(request_class.compiled.min_tasks) if request_class.compiled else 1
        wait = self._longest_wait * (1 - _WIDTH_DISCOUNT * min(1, width / self._slots_root))
        since = request_class.entries[index].since
        return _run_time(request_class) * width, since + wait / 2, since + wait

    def _key_until(self, request_class: RequestClass, index: int, now: float) -> tuple[Key, float]:
        """A job's key, and when waiting next changes it."""
        score, capped_at, first_at = self._standing(request_class, index)
        order = request_class.order_at(index)
        if now >= first_at:
            return (0, 0, 0, 0, *order), math.inf
        if now >= capped_at:
            return (1, *request_class.precedence, min(score, _OVERDUE_SCORE), *order), first_at
        return (1, *request_class.precedence, score, *order), capped_at

    def key(self, request_class: RequestClass, index: int, now: float) -> Key:
        if index:
            return self._key_until(request_class, index, now)[0]
        if request_class.first_key_until <= now:
            request_class.first_key, request_class.first_key_until = self._key_until(request_class, 0, now)
        return request_class.first_key

    def key_changes_at(self, request_class: RequestClass, now: float) -> float:
        self.key(request_class, 0, now)
        return request_class.first_key_until

    def order(self, classes: list[RequestClass], now: float) -> JobSequence:
        for request_class in classes:
            if request_class.first_key_until <= now:
                self.key(request_class, 0, now)
        return merge(sorted(classes, key=_FIRST_KEY), lambda each, index: self.key(each, index, now))

    def describe(self, request_class: RequestClass, index: int, now: float) -> str:
        score, capped_at, first_at = self._standing(request_class, index)
        if now >= first_at:
            return "it has waited long enough to go first"
        asked = "assumed" if expected_length(request_class.request) is None else "asked for"
        text = f"project priority {-request_class.precedence[0]}, job priority {request_class.request.priority}, "
        text += f"then shortest first: {duration(_run_time(request_class))} "
        text += "predicted" if request_class.predicted else asked
        if request_class.compiled and (tasks := request_class.compiled.min_tasks) > 1:
            text += f", which counts as {duration(score)} for {counted(tasks, 'task')}"
        if now >= capped_at and score > _OVERDUE_SCORE:
            text += f", but as {duration(_OVERDUE_SCORE)} after its long wait"
        return f"{text}; it goes first in {duration(first_at - now)}"


def _run_time(request_class: RequestClass) -> int:
    return request_class.predicted or expected_length(request_class.request) or UNKNOWN_LENGTH


class ClassPredictions:
    """Keeps the predicted run times of request classes up to date. All the jobs of such a class are similar.

    The end of a job can change the prediction of any of its user's classes. So that this costs a bounded time, it
    updates only its own class and the `UPDATES_PER_JOB` that have gone longest without an update.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._by_user: dict[str, OrderedDict[RequestClass, Keys]] = {}  # the next to update comes first
        self.due: dict[str, int] = {}  # by user, how many classes to update

    def add(self, request_class: RequestClass, job: Job) -> None:
        self._predict(request_class, job, keys := keys_of(job))
        if (own := self._by_user.get(user := request_class.request.user)) is None:
            own = self._by_user[user] = OrderedDict()
        own[request_class] = keys

    def remove(self, request_class: RequestClass) -> None:
        own = self._by_user[user := request_class.request.user]
        del own[request_class]
        if not own:
            del self._by_user[user]

    def job_ended(self, user: str, its_class: RequestClass | None) -> None:
        if own := self._by_user.get(user):
            self.due[user] = self.due.get(user, 0) + UPDATES_PER_JOB
            if its_class and its_class in own:
                own.move_to_end(its_class, last=False)

    def update(self) -> Iterator[None]:
        """Update the classes that are due, one for each step. The caller may leave the rest for another call."""
        for user, count in list(self.due.items()):
            own = self._by_user.get(user) or OrderedDict()
            for left in reversed(range(min(count, len(own)))):
                request_class, keys = next(iter(own.items()))
                own.move_to_end(request_class)
                self._predict(request_class, request_class.entries[0].job, keys)
                self.due[user] = left
                yield
            del self.due[user]

    def _predict(self, request_class: RequestClass, job: Job, keys: Keys) -> None:
        estimate, tier = self._predictor.run_time(job, keys), request_class.tier
        before, request_class.predicted = request_class.predicted, estimate.value if estimate else None
        if before != request_class.predicted:
            request_class.first_key_until = -math.inf
            if tier and tier.changed is not None:
                tier.changed[request_class] = None
