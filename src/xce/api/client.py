"""`xce.Client`: the Python API for submitting, watching and controlling jobs."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from math import inf
from typing import Any, Literal, Self, Unpack, overload

from msgspec import convert

from xce.api import submitting
from xce.api.connection import Connection, Unreachable
from xce.api.keywords import Changes, JobArguments, Options
from xce.api.options import (
    Command,
    JobLike,
    Jobs,
    PathLike,
    Seconds,
    SweepOptions,
    check_names,
    encode_keywords,
    extra_args,
    id_of,
    is_one,
    label_of,
    labels_of,
    seconds_in,
)
from xce.api.output import read_output, read_results
from xce.explain.explanation import Explanation
from xce.model.errors import WrongState, XceError
from xce.model.job import State
from xce.protocol.views import Event, Host, Job, Queue, SweepItem
from xce.util.system import user_name

_PAGE = 1000
_RECONNECT_TIMEOUT = 60
_POLL = 20.0  # seconds for which one request waits at the daemon
_REQUEUE_OPTIONS = {"RUN": "-r", "DONE": "-d", "EXIT": "-e"}


class Client:
    """A client of the cluster that bsub would use.

    That is XCE_SERVER's, the machine's, or else your private cluster, which is started if need be.
    Threads and forked processes may share a client. It keeps its connection to a private cluster between calls, and
    needs no closing. A call that is under way when the daemon stops waits `reconnect_timeout` seconds for another. By
    default that is 60, and a wait for jobs outlasts any outage of a shared cluster.
    """

    def __init__(self, *, reconnect_timeout: Seconds | None = None) -> None:
        self._connection = Connection(
            _RECONNECT_TIMEOUT if reconnect_timeout is None else seconds_in(reconnect_timeout),
            outlasts_outages=reconnect_timeout is None,
            keep_alive=True,
        )

    def close(self) -> None:
        """Close the connection now, as the end of a `with` block does. A later call opens another."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self, command: Command | None = None, *, script: PathLike | None = None, **options: Unpack[Options]
    ) -> int:
        """Submit shell text, a list of a program and its arguments, or a script with #BSUB lines. Returns the id."""
        return submitting.submit(self._connection, [{**options, "command": command, "script": script}])[0]

    def submit_many(self, jobs: Iterable[Command | JobArguments], **options: Unpack[Options]) -> list[int]:
        """Submit up to 100,000 jobs: each a command, or a dict of `submit`'s arguments that amends `options`."""
        if isinstance(jobs, str):
            raise TypeError("submit_many takes a list of commands")
        rows = ({**options, **job} if isinstance(job, Mapping) else {**options, "command": job} for job in jobs)
        return submitting.submit(self._connection, rows)

    def submit_sweep(
        self, command: Sequence[PathLike], items: Iterable[object], **options: Unpack[SweepOptions]
    ) -> int:
        """Submit one job that runs the command for each item, as `xce map` does. The item replaces "{}"."""
        return submitting.submit_sweep(self._connection, command, items, options)

    def sweep_results(self, sweep: JobLike) -> list[SweepItem]:
        """Wait for a sweep, and return each item's outcome, in order. The cluster then deletes the output."""
        return read_results(self._connection, id_of(sweep))

    def job(self, job: JobLike) -> Job:
        """A job, an element such as "7[3]", or a whole array with its `elements` counted by state."""
        return convert(self._connection.ask("job", job=label_of(job)), Job)

    def jobs(
        self,
        *,
        id: JobLike | None = None,
        user: str | None = None,
        state: str | Iterable[str] | None = None,
        queue: str | None = None,
        project: str | None = None,
        host: str | None = None,
        search: str = "",
    ) -> Iterator[Job]:
        """Your jobs, or those of `user` or of "all", newest first. With `id`, the elements of that array."""
        filters = {"queue": queue, "project": project, "host": host, "text": search, "states": _states(state)}
        whose = {"user": _user(user)} if id is None else {"id": id_of(id), "user": _user(user or "all")}
        before = None
        while True:
            page = self._connection.ask("jobs", search={**filters, **whose}, before=before, limit=_PAGE)
            yield from convert(page["jobs"], list[Job])
            if (before := page["before"]) is None:
                return

    @overload
    def wait(self, jobs: JobLike, *, timeout: Seconds | None = None) -> Job: ...  # type: ignore[overload-overlap]
    @overload
    def wait(self, jobs: Iterable[JobLike], *, timeout: Seconds | None = None) -> list[Job]: ...
    def wait(self, jobs: Jobs, *, timeout: Seconds | None = None) -> Job | list[Job]:
        """Wait until the jobs are DONE or EXIT, and return them.

        After `timeout` seconds it raises TimeoutError, which says why the first unfinished job has not finished.
        """
        labels, finished = labels_of(jobs), list[Job]()
        deadline = _deadline(timeout)
        is_waiting = False
        while rest := labels[len(finished) : len(finished) + _PAGE]:
            seconds = max(0, min(_POLL, deadline - time.monotonic()))
            try:
                more = self._connection.wait("wait", deadline, is_waiting=is_waiting, jobs=rest, seconds=seconds)
            except Unreachable as error:
                if time.monotonic() < deadline or timeout == 0:
                    raise
                raise TimeoutError(f"Job <{rest[0]}> was not seen to finish in time. {error}") from None
            finished += convert(more, list[Job])
            if len(more) < len(rest) and time.monotonic() >= deadline:
                raise self._timeout_error(labels[len(finished)])
            is_waiting = True
        return finished[0] if is_one(jobs) else finished

    def _timeout_error(self, label: str) -> TimeoutError:
        message = f"Job <{label}> has not finished in time"
        with suppress(XceError):  # the caller expects a TimeoutError, with or without the reason
            if reason := self._connection.ask("why_summary", is_waiting=True, job=label):
                message += f". {reason}"
        return TimeoutError(message)

    def output(self, job: JobLike, *, stream: Literal["stdout", "stderr"] = "stdout", last: int | None = None) -> str:
        """What a started job has written so far, or its `last` bytes. Errors with no file of their own join stdout."""
        if stream not in ("stdout", "stderr"):
            raise ValueError(f"stream is 'stdout' or 'stderr', not {stream!r}")
        if last is not None and last < 1:
            raise ValueError(f"last is a number of bytes, 1 or more, not {last!r}")
        found = self.job(job)
        if sum(found.elements.values()) > 1:  # bpeek would take one of them, and not say which
            raise WrongState(f"Job <{found.label}> has several elements; name one, as in '{found.id}[1]'")
        return read_output(self._connection, found.label, last).get(stream, b"").decode(errors="replace")

    def why(self, job: JobLike) -> Explanation:
        """What `xce why` says: `summary`, `reasons`, `advice`, `start_estimate` and the rest of its JSON's keys."""
        return convert(json.loads(self._connection.ask("why", job=label_of(job), json=True)), Explanation)

    def modify(self, jobs: Jobs, **changes: Unpack[Changes]) -> None:
        """Change the attributes of jobs, as bmod does."""
        check_names(changes, Changes.__optional_keys__)
        self._control("modify", jobs, extra_args(changes), keywords=encode_keywords(changes))

    def kill(self, jobs: Jobs, *, signal: int | str | None = None) -> None:
        """End jobs, or only send them a signal."""
        self._control("act", jobs, [] if signal is None else ["-s", str(signal)], command="bkill")

    def suspend(self, jobs: Jobs) -> None:
        """Suspend running jobs, and hold waiting ones."""
        self._control("act", jobs, [], command="bstop")

    def resume(self, jobs: Jobs) -> None:
        """Undo `suspend`, or release jobs that were submitted on hold."""
        self._control("act", jobs, [], command="bresume")

    def requeue(self, jobs: Jobs, *, state: Literal["RUN", "DONE", "EXIT"] | None = None, hold: bool = False) -> None:
        """Run started or finished jobs again under the same ids, as brequeue does. A started job is killed first.

        With `state`, only the jobs or array elements in it are requeued. "RUN" includes suspended ones.
        """
        if state is not None and str(state).upper() not in _REQUEUE_OPTIONS:
            raise ValueError(f"state is 'RUN', 'DONE', 'EXIT' or None, not {state!r}")
        which = "-a" if state is None else _REQUEUE_OPTIONS[state.upper()]
        self._control("act", jobs, [which, "-H"] if hold else [which], command="brequeue")

    def _control(self, request: str, jobs: Jobs, options: list[str], **arguments: Any) -> None:
        """Send the request for all of the jobs, a page at a time, and then raise the first error."""
        rest, errors = iter(labels_of(jobs)), []
        while labels := list(islice(rest, _PAGE)):
            try:
                self._connection.ask(request, words=[*options, "--", *labels], **arguments)
            except XceError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def hosts(self) -> list[Host]:
        """The cluster's hosts, in the configuration's order."""
        rows = self._connection.ask("host_status")
        return [Host(**dict(zip(Host.__struct_fields__, row, strict=False))) for row in rows]

    def queues(self) -> list[Queue]:
        """The cluster's queues, highest priority first."""
        return convert(self._connection.ask("census")["queues"], list[Queue])

    def events(
        self, *, after: str | None = None, user: str | None = None, timeout: Seconds | None = None
    ) -> "EventStream":
        """Each change of state of your jobs, or those of `user` or of "all": from now on, or after a cursor.

        The stream ends when `timeout` seconds have passed without an event, and otherwise never.
        """
        start = self._connection.ask("events")["after"] if after is None else after
        return EventStream(self._connection, start, _user(user), timeout)


class EventStream(Iterator[Event]):
    """An iterator over job events. `cursor` is the position after the last event; pass it to `events` to resume."""

    def __init__(self, connection: Connection, cursor: str, user: str | None, timeout: Seconds | None) -> None:
        self.cursor = self._fetched = cursor
        self._connection, self._user, self._timeout = connection, user, timeout
        self._ready: list[Event] = []
        self._is_waiting = False

    def __next__(self) -> Event:
        deadline = _deadline(self._timeout)
        while not self._ready:
            self.cursor = self._fetched
            seconds = max(0, min(_POLL, deadline - time.monotonic()))
            page: dict[str, Any] = self._connection.wait(
                "events",
                deadline + _RECONNECT_TIMEOUT,
                is_waiting=self._is_waiting,
                after=self.cursor,
                user=self._user,
                seconds=seconds,
            )
            self._ready, self._fetched = convert(page["events"], list[Event])[::-1], page["after"]
            self._is_waiting = True
            if not self._ready and not page["more"] and time.monotonic() >= deadline:
                self.cursor = self._fetched
                raise StopIteration
        self.cursor = self._ready[-1].cursor
        return self._ready.pop()


def _deadline(timeout: Seconds | None) -> float:
    return inf if timeout is None else time.monotonic() + seconds_in(timeout)


def _user(user: str | None) -> str | None:
    if user is not None:
        return None if user == "all" else user
    return user_name(os.geteuid())


def _states(state: str | Iterable[str] | None) -> list[str]:
    known = [each.value for each in State]
    names = known if state is None else [name.upper() for name in ([state] if isinstance(state, str) else state)]
    if wrong := set(names) - set(known):
        raise XceError(f"{min(wrong)} is not a state; there are {', '.join(known)}")
    return names
