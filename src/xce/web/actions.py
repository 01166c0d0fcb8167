"""What the dashboard may do to its user's own jobs: kill, stop, resume, rerun, and the commands of `xce why`.

A page holds only each action's id. To run one, the server lists the job's actions again and looks for that id, so
the browser supplies no command, and an action that no longer applies is refused.
"""

import hmac
import json
import secrets
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from xce.model.errors import NotPermitted, WrongState
from xce.protocol.views import Job
from xce.util.text import counted, size
from xce.web.connection import TimeoutConnection

# Not bgmod: a job group may hold other users' jobs.
_JOB_COMMANDS = ("bkill", "bmod", "bresume", "bstop", "btop")
_RERUN = ["xce", "rerun"]


class Action(NamedTuple):
    """A button on a job's page, and the question that confirms it."""

    id: str  # a keyed hash, which only this server can make
    button: str
    question: str
    command: str


class Actions:
    """Lists and runs the actions of one user."""

    def __init__(self, connection: TimeoutConnection, user: str) -> None:
        self._connection, self._user, self._key = connection, user, secrets.token_bytes(32)

    def controls(self, job: Job) -> list[Action]:
        """The actions that suit the job's state."""
        if job.user != self._user:
            return []
        return [
            self._action(job, button, question, shlex.join([*command, job.label]))
            for button, question, command in _controls(job)
        ]

    def advice(self, job: Job, why: Mapping[str, Any]) -> dict[str, Action]:
        """The advice of `xce why --json` that can be applied here, by command."""
        offered = [(each["text"], each["command"]) for each in (*why["advice"], why.get("next_step")) if each]
        if (memory := why.get("better_memory")) and memory["command"]:
            better, asked = size(memory["better"], 1), size(memory["asked"], 1)
            offered.append((f"Ask for {better} of memory instead of {asked}", memory["command"]))
        return {
            command: self._action(job, "Apply", f"{text}?", command)
            for text, command in offered
            if job.user == self._user and self._may_run(shlex.split(command))
        }

    def run(self, job: Job, action_id: str) -> str:
        """Run one of the job's actions, and say what was done."""
        if job.user != self._user:
            raise NotPermitted(f"Job {job.label} belongs to {job.user}. The dashboard changes only your own jobs")
        wanted = action_id.encode(errors="replace")
        action = next((each for each in self._all(job) if hmac.compare_digest(each.id.encode(), wanted)), None)
        if action is None:
            raise WrongState("The job or its advice has changed since the page showed this, so nothing was done")
        words = shlex.split(action.command)
        if words[:2] == _RERUN:
            results = [self._connection.ask("rerun", job=label, key=secrets.token_hex(16)) for label in words[2:]]
            return " ".join(text for result in results for text in (result["summary"], *result["notes"]))
        self._connection.ask("act", command=words[0], words=words[1:])
        return f"Ran {action.command}"

    def _all(self, job: Job) -> Iterator[Action]:
        yield from self.controls(job)
        yield from self.advice(job, json.loads(self._connection.ask("why", job=job.label, json=True))).values()

    def _action(self, job: Job, button: str, question: str, command: str) -> Action:
        # With the submission time, it does not fit another job that gets this id in a new cluster. Advice for an
        # array's waiting elements stays the same while some of them start.
        *words, target = shlex.split(command)
        target = target.partition("[")[0] if words[0] == "bmod" else target
        signed = json.dumps([job.label, job.submitted, *words, target]).encode()
        return Action(hmac.digest(self._key, signed, "sha256").hex(), button, question, command)

    def _may_run(self, words: list[str]) -> bool:
        """Advice may be about other jobs, such as dependencies, which an administrator need not own."""
        labels = words[2:] if words[:2] == _RERUN else words[-1:] if words[0] in _JOB_COMMANDS else []
        return bool(labels) and all(self._connection.ask("job", job=label)["user"] == self._user for label in labels)


def _controls(job: Job) -> Iterator[tuple[str, str, list[str]]]:
    states = job.elements or {job.state: 1}

    def count(*wanted: str) -> int:
        return sum(states.get(state, 0) for state in wanted)

    def subject(number: int, adjective: str) -> str:
        is_array = sum(states.values()) > 1
        return f"{counted(number, f'{adjective} element')} of job {job.label}" if is_array else f"job {job.label}"

    if active := count("PEND", "RUN", "SSUSP"):
        yield "Stop", f"Stop {subject(active, 'active')}? Resume lets it go on.", ["bstop"]
    if stopped := count("PSUSP", "USUSP"):
        yield "Resume", f"Resume {subject(stopped, 'stopped')}?", ["bresume"]
    if job.items and job.finished and job.items["done"] < job.items["total"]:
        left = counted(job.items["total"] - job.items["done"], "item")
        yield "Rerun", f"Rerun the {left} of job {job.label} that did not succeed?", _RERUN
    elif failed := count("EXIT"):
        yield "Rerun", f"Rerun {subject(failed, 'failed')}? A memory or run limit that killed it is raised.", _RERUN
    if active or stopped:
        yield "Kill", f"Kill {subject(active + stopped, 'unfinished')}? Work in progress is lost.", ["bkill"]
