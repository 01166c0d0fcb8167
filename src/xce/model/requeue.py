"""Requeue rules that the controller and the worker share: -Q's exit codes and -E's retries."""

import re
from functools import lru_cache
from typing import NamedTuple

from xce.model.errors import XceError
from xce.model.job import Job, Outcome, Term

MAX_PRE_EXEC_TRIES = 5
PRE_EXEC_ABORT_CODE = 99
MAX_LIST_LENGTH = 4094

_EXCLUDE = re.compile(r"EXCLUDE\s*\(([^()]*)\)", re.IGNORECASE)
_CODE = re.compile(r"~?[0-9]{1,3}")


class RequeueCodes(NamedTuple):
    """A parsed list of requeue exit values."""

    codes: frozenset[int]
    excluding: frozenset[int]  # those of `codes` after which the job must run on another host


@lru_cache(maxsize=256)
def parse_requeue_codes(text: str) -> RequeueCodes:
    """Read LSF's list of requeue exit values, such as `all ~1 ~2 EXCLUDE(9)`. `all` stands for 1 to 255."""
    if len(text) > MAX_LIST_LENGTH:
        raise XceError(f"A list of exit codes may have {MAX_LIST_LENGTH:,} characters")
    if not text.strip():
        raise XceError("Expected exit codes, such as 'all ~1 EXCLUDE(9)'")
    plain, negated = _read_codes(_EXCLUDE.sub(" ", text))
    excluding, not_excluding = _read_codes(" ".join(_EXCLUDE.findall(text)))
    excluding -= not_excluding | negated
    return RequeueCodes(frozenset((plain - negated) | excluding), frozenset(excluding))


def _read_codes(text: str) -> tuple[set[int], set[int]]:
    """The codes that are listed, and those that `~` takes out."""
    listed: set[int] = set()
    negated: set[int] = set()
    for word in text.split():
        if word.lower() == "all":
            listed.update(range(1, 256))
        elif _CODE.fullmatch(word) and (code := int(word.removeprefix("~"))) <= 255:
            (negated if word.startswith("~") else listed).add(code)
        else:
            raise XceError(f"{word[:40]}: Bad requeue exit value; expected 0 to 255, all, ~CODE or EXCLUDE(CODES)")
    return listed, negated


def has_pre_exec_tries_left(job: Job) -> bool:
    """Whether the pre-execution command may be retried. An interactive job gets one try, which consumes its input."""
    return job.pre_exec_failures + 1 < MAX_PRE_EXEC_TRIES and not job.spec.program.interactive


def is_requeue_code(job: Job, outcome: Outcome) -> bool:
    """Whether the job has exited with a code that sends it back to its queue."""
    run = job.run
    if not (run and run.requeue_exit_values) or run.is_last_try or outcome.term or outcome.signal:
        return False
    return not job.spec.program.interactive and outcome.exit_code in parse_requeue_codes(run.requeue_exit_values).codes


def retries_pre_exec(job: Job, outcome: Outcome) -> bool:
    """Whether this outcome is a failed pre-execution command that sends the job back to PEND."""
    is_failure = outcome.term is Term.PRE_EXEC_FAIL and outcome.exit_code != PRE_EXEC_ABORT_CODE
    return is_failure and has_pre_exec_tries_left(job)
