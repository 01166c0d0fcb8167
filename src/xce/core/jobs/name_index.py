"""An index of job ids by user and job name."""

from bisect import bisect_left
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import takewhile

from xce.model.job import Job
from xce.model.selection import as_glob, job_name

_Key = tuple[str, str]  # user and job name


class NameIndex:
    """Finds job ids by name or pattern. A renamed job also stays under its former name."""

    def __init__(self) -> None:
        # Most names have one job, and a set would take 216 bytes.
        self._ids: dict[_Key, tuple[int] | set[int]] = {}
        self._sorted_keys: list[_Key] | None = None  # with some former ones; built for the first pattern

    def add(self, job: Job) -> None:
        key, keys = (job.spec.request.user, job_name(job)), self._sorted_keys
        if keys is not None and key not in self._ids:
            place = bisect_left(keys, key)
            if key not in keys[place : place + 1]:
                keys.insert(place, key)
        ids = self._ids.get(key)
        if isinstance(ids, set):
            ids.add(job.id)
        else:
            self._ids[key] = {*ids, job.id} if ids and job.id not in ids else (job.id,)

    def remove(self, job: Job) -> None:
        key = (job.spec.request.user, job_name(job))
        ids = self._ids.get(key)
        if isinstance(ids, set):
            ids.discard(job.id)
        if not ids or ids == (job.id,):
            self._ids.pop(key, None)
        if self._sorted_keys and len(self._sorted_keys) > 2 * len(self._ids):
            self._sorted_keys = None

    def matching(self, user: str, pattern: str) -> Iterator[tuple[int, str]]:
        """The id and the name of each of a user's jobs that matches."""
        for name in self._names_matching(user, pattern) if "*" in pattern else [pattern]:
            for job_id in self._ids.get((user, name), ()):
                yield job_id, name

    def _names_matching(self, user: str, pattern: str) -> Iterator[str]:
        if self._sorted_keys is None:
            self._sorted_keys = sorted(self._ids)
        keys, prefix, glob = self._sorted_keys, pattern.partition("*")[0], as_glob(pattern)
        onwards = map(keys.__getitem__, range(bisect_left(keys, (user, prefix)), len(keys)))
        prefixed = takewhile(lambda key: key[0] == user and key[1].startswith(prefix), onwards)
        return (name for _, name in prefixed if fnmatchcase(name, glob))
