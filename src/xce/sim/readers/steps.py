"""Distinguishes sacct's job steps from its jobs."""

import re
from collections.abc import Callable

from xce.util.text import counted

_STEP = re.compile(r"([0-9]+(?:[_+][0-9]+)?)\.(\S+)")


class Steps:
    """Recognises the step rows of one log.

    `101.0` is either step 0 of job 101, or that id saved as a decimal number.
    """

    def __init__(self) -> None:
        self._plain_ids: set[str] = set()  # the whole numbers among the log's first ids
        self._last_job = ""
        self._taken_for_jobs = self._taken_for_steps = 0  # ambiguous rows

    def preview(self, label: str) -> None:
        if label.isdecimal():
            self._plain_ids.add(label)

    def is_step(self, label: str, has_owner: Callable[[], bool | None]) -> bool:
        """`has_owner` says whether the row names a user or a partition, if the log has such a column."""
        match = _STEP.fullmatch(label)
        if match and (match[2].strip("0") or not match[1].isdecimal() or self._is_step_zero(match[1], has_owner())):
            return True
        self._last_job = label
        return False

    def _is_step_zero(self, job: str, has_owner: bool | None) -> bool:
        if has_owner is False or job == self._last_job or job in self._plain_ids:
            return True
        is_repeated = self._last_job.partition(".")[0] == job
        if is_repeated or (has_owner is None and self._plain_ids):
            self._taken_for_steps += 1
            return True
        self._taken_for_jobs += has_owner is None or bool(self._plain_ids)
        return False

    def notes(self) -> list[str]:
        return [
            f"Ids such as 101.0 can be jobs or steps: {counted(count, 'line')} taken for {kind}. "
            "To be sure, export with sacct -X and keep JobID as text"
            for count, kind in ((self._taken_for_jobs, "jobs"), (self._taken_for_steps, "steps"))
            if count
        ]
