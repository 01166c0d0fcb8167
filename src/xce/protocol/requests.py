"""The table of requests: what a client can ask the daemon for, apart from running a b* command.

On the wire a request is JSON: `{"name": ..., "arguments": {...}}`. Each is declared here once, with its name, its typed
arguments, who may make it, and whether it may be repeated. The handlers are in `xce.server.rpc`. Names and arguments
are fixed, because a client may be of an earlier release; a new argument needs a default.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from xce.model.errors import XceError
from xce.model.selection import Search
from xce.model.sweep import Offer
from xce.protocol.sweeps import SweepSubmission

MAX_PAGE = 1000  # jobs or hosts in one reply
MAX_PERIOD = 32 * 86400  # seconds: as long as the journal keeps the cluster's levels of use


class Access(Enum):
    """Who may make a request."""

    ANYONE = auto()  # it changes nothing, and reveals no job's command, environment or output
    AS_CALLER = auto()  # anyone, but its handler acts and shows only as far as the caller's rights go
    ADMINISTRATORS = auto()


class Retry(Enum):
    """Who sends a request again when the connection is lost before the reply."""

    NEVER = auto()  # it might take effect twice
    CLIENT = auto()  # `xce.api.connection.Connection`
    AGENT = auto()  # that, and also a node's agent after a failover, for the `xce` commands that ask only once


class Request(Struct, frozen=True):
    """The base of all requests. A subclass's fields are the request's arguments."""


@dataclass(frozen=True)
class RequestType:
    """One row of the table of requests."""

    name: str
    arguments: type[Request]
    access: Access
    retry: Retry
    long_poll: str | None  # the argument that says for how many seconds the daemon may hold back the reply

    @cached_property
    def _fields(self) -> tuple[msgspec.structs.FieldInfo, ...]:
        return msgspec.structs.fields(self.arguments)

    def decode(self, arguments: Mapping[str, object]) -> Request:
        """Check and convert a request's JSON arguments. Unknown ones are ignored."""
        values = {}
        for field in self._fields:
            if field.required or field.encode_name in arguments:
                try:
                    values[field.name] = msgspec.convert(arguments.get(field.encode_name), field.type)
                except msgspec.ValidationError as error:
                    raise XceError(f"The argument {field.encode_name!r} is wrong: {error}") from None
        return self.arguments(**values)


REQUESTS: dict[str, RequestType] = {}

R = TypeVar("R", bound=Request)


def _request(name: str, access: Access, retry: Retry, *, long_poll: str | None = None) -> Callable[[type[R]], type[R]]:
    def declare(arguments: type[R]) -> type[R]:
        REQUESTS[name] = RequestType(name, arguments, access, retry, long_poll)
        return arguments

    return declare


# The daemon


@_request("status", Access.ANYONE, Retry.AGENT)
class Status(Request, frozen=True):
    """Get what `xce status` shows."""


@_request("options", Access.ANYONE, Retry.CLIENT)
class StartOptions(Request, frozen=True):
    """Get the flags with which a private cluster's daemon was started."""


@_request("environment", Access.ANYONE, Retry.AGENT)
class Environment(Request, frozen=True):
    """Get the variables with which commands and LSF's clients find this cluster."""


@_request("containers", Access.ANYONE, Retry.AGENT)
class Containers(Request, frozen=True):
    """Get the containers that the configuration names, for `xce doctor`."""


@_request("finds_commands", Access.ANYONE, Retry.AGENT)
class FindsCommands(Request, frozen=True):
    """Ask whether a container, job starter or esub may give a job commands that its submitter lacks."""


@_request("reload", Access.ADMINISTRATORS, Retry.AGENT)
class Reload(Request, frozen=True):
    """Read the configuration file again."""


@_request("down", Access.ADMINISTRATORS, Retry.CLIENT)
class Down(Request, frozen=True):
    """Stop a private cluster's daemon."""

    kill: bool = False  # first kill every unfinished job


# Jobs


class SubmittedJob(Struct, array_like=True, gc=False):
    """One job of a `Submit` request."""

    options: tuple[str, ...]  # bsub's: the call's `extra_args`
    words: list[str]  # the command, or the script's name and arguments
    script: int | None  # an index into the request's scripts
    variables: int | None  # an index into the request's variables, which are added to the caller's environment
    keywords: dict[str, str | int | bool] = {}  # job attributes, by the keywords that `xce.model.spec` declares


@_request("submit", Access.AS_CALLER, Retry.CLIENT)
class Submit(Request, frozen=True):
    """Submit jobs. All are checked before any is submitted. Repeated with the same key, it submits only the rest."""

    key: Annotated[str, Meta(pattern="^[0-9a-f]{1,64}$")]
    jobs: list[SubmittedJob]
    scripts: list[str]
    variables: list[dict[str, str]]
    environment: dict[str, str]
    cwd: str
    umask: int


@_request("submit_jobs", Access.AS_CALLER, Retry.CLIENT)
class SubmitJobs(Submit, frozen=True):
    """`Submit`, for jobs with `keywords`. The first release's daemon would drop those, but rejects this name."""


@_request("modify", Access.AS_CALLER, Retry.NEVER)
class ModifyJobs(Request, frozen=True):
    """Change the attributes of jobs. It tries every job, and fails with the first error."""

    keywords: dict[str, str | int | bool]  # as in `SubmittedJob`
    words: list[str]  # any options of bmod, and the jobs


@_request("act", Access.AS_CALLER, Retry.NEVER)
class ControlJobs(Request, frozen=True):
    """Run a b* command that changes jobs. It tries every job, and fails with the first error."""

    command: Literal["bkill", "bmod", "brequeue", "bresume", "bstop", "btop"]
    words: list[str]


_Limit = Annotated[int, Meta(ge=1, le=2**62)]


@_request("rerun", Access.AS_CALLER, Retry.CLIENT)
class RerunJob(Request, frozen=True):
    """Run a job's failed elements or items again, all or none, and get a `xce.protocol.views.Rerun`.

    Those that were killed at their memory or run limit get a larger one, unless `mem` or `time` gives it.
    """

    job: str  # an id, some elements of an array, or the name of one of the caller's jobs
    key: Annotated[str, Meta(pattern="^[0-9a-f]{1,64}$")]  # repeated with the same key, it reruns nothing more
    mem: _Limit | None = None  # bytes
    time: _Limit | None = None  # seconds


@_request("job", Access.AS_CALLER, Retry.CLIENT)
class GetJob(Request, frozen=True):
    """Get one job, array or range of array elements."""

    job: str


@_request("job_memory", Access.ANYONE, Retry.CLIENT)
class GetJobMemory(Request, frozen=True):
    """Get the memory use over time of a job's latest run, with its reservation and its limit."""

    job: str


_KeyPart = Annotated[int, Meta(ge=0, le=2**62)]


@_request("jobs", Access.AS_CALLER, Retry.CLIENT)
class ListJobs(Request, frozen=True):
    """Get a page of jobs, newest first, and the `before` of the next page, which is None at the end.

    A search text such as `arr[63]` also finds that element of the arrays whose names contain `arr`, and lists it alone.
    """

    search: Search
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = MAX_PAGE
    before: tuple[_KeyPart, _KeyPart] | None = None
    whole_arrays: bool = False  # an array of which any element matches is one row


@_request("wait", Access.AS_CALLER, Retry.CLIENT, long_poll="seconds")
class WaitForJobs(Request, frozen=True):
    """Get the jobs in the given order, as far as they finish within `seconds`."""

    jobs: Annotated[list[str], Meta(max_length=MAX_PAGE)]
    seconds: float


@_request("events", Access.ANYONE, Retry.CLIENT, long_poll="seconds")
class Events(Request, frozen=True):
    """Get the job events after a cursor, waiting up to `seconds` for one, and the next cursor."""

    after: str | None = None  # None: no events, only the cursor of the latest
    user: str | None = None
    seconds: float = 0.0


# Sweeps


@_request("sweep_store", Access.AS_CALLER, Retry.CLIENT)
class StoreSweepItems(Request, frozen=True):
    """Upload parts of a list of items that is too long for one `SubmitSweep`."""

    chunks: list[bytes] = []


@_request("sweep_submit", Access.AS_CALLER, Retry.CLIENT)
class SubmitSweep(Request, frozen=True):
    """Submit a sweep, and get its job id."""

    sweep: SweepSubmission
    key: str = ""  # repeated with the same key, it submits nothing more


class SweepRequest(Request, frozen=True):
    """The base of the requests about an existing sweep."""

    job: int


@_request("sweep_follow", Access.AS_CALLER, Retry.CLIENT, long_poll="wait")
class FollowSweep(SweepRequest, frozen=True):
    """Get a sweep's progress and its results from `cursor` on, waiting up to `wait` seconds for a result or the end."""

    cursor: int = 0
    wait: float = 0.0
    output: bool = True


@_request("sweep_release", Access.AS_CALLER, Retry.CLIENT)
class ReleaseSweep(SweepRequest, frozen=True):
    """Delete a finished sweep's output, which the client has received. Its failures are kept."""


@_request("sweep_kill", Access.AS_CALLER, Retry.CLIENT)
class KillSweep(SweepRequest, frozen=True):
    """Kill a sweep, unless it has finished."""


@_request("sweep_rerun", Access.AS_CALLER, Retry.CLIENT)
class RerunSweep(SweepRequest, frozen=True):
    """Submit a copy of a finished sweep, with the items that failed or never ran, and get its job id."""

    key: str = ""  # as SubmitSweep's


# Explanations


@_request("why", Access.AS_CALLER, Retry.AGENT)
class Why(Request, frozen=True):
    """Get the output of `xce why`."""

    job: str
    hosts: bool = False
    json: bool = False


@_request("why_summary", Access.ANYONE, Retry.CLIENT)
class WhySummary(Request, frozen=True):
    """Get one sentence on why a job has not finished. Unlike `Why`, it simulates nothing, and so is quick."""

    job: str


@_request("trace", Access.AS_CALLER, Retry.AGENT)
class Trace(Request, frozen=True):
    """Run `xce trace`, and get its output."""

    words: list[str]
    level: Literal["summary", "full"] | None = None
    lines: int | None = None
    json: bool = False


@_request("shares", Access.ANYONE, Retry.AGENT)
class Shares(Request, frozen=True):
    """Get the output of `xce shares`."""

    json: bool = False


@_request("export", Access.AS_CALLER, Retry.AGENT)
class Export(Request, frozen=True):
    """Get the cluster's state for the simulator, with the jobs that ended in the last `seconds`."""

    seconds: float


# The dashboard, the metrics and `xce report`


@_request("cluster", Access.ANYONE, Retry.CLIENT)
class ClusterInfo(Request, frozen=True):
    """Get the cluster's name and queues, and the caller's user name."""


@_request("census", Access.ANYONE, Retry.CLIENT)
class Totals(Request, frozen=True):
    """Get the counts of jobs by queue, state and pending reason, of hosts by state, and of resources in use."""


@_request("hosts", Access.ANYONE, Retry.CLIENT)
class ListHosts(Request, frozen=True):
    """Get the hosts whose names contain `text` and that are in `state`: all in brief, and one page in full."""

    text: str = ""
    state: str = ""
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=0, le=MAX_PAGE)] = 0


@_request("levels", Access.ANYONE, Retry.CLIENT)
class Levels(Request, frozen=True):
    """Get the mean slots in use and jobs pending, in equal intervals of the last `seconds`. The last is partial."""

    seconds: Annotated[float, Meta(gt=0, le=MAX_PERIOD)]


_Time = Annotated[float, Meta(ge=-(2**40), le=2**40)]


@_request("usage", Access.AS_CALLER, Retry.CLIENT)
class Usage(Request, frozen=True):
    """Get the resources used in a period, and the `top` jobs that left most of their request unused."""

    search: Search
    by: Literal["user", "project", "queue"]
    since: _Time
    until: _Time
    top: Annotated[int, Meta(ge=0, le=MAX_PAGE)]


_Id = Annotated[int, Meta(ge=0, le=2**62)]


@_request("ended", Access.AS_CALLER, Retry.CLIENT)
class Ended(Request, frozen=True):
    """Get a page of the job records that ended before `until`, in that order. `after` is a time and a record's key."""

    after: tuple[_Time, _Id, _Id]
    until: _Time


# Hosts


@_request("host_status", Access.ANYONE, Retry.CLIENT)
class HostStatuses(Request, frozen=True):
    """Get each host's status and free resources, as rows with the fields of `xce.Host`."""


@_request("owner", Access.AS_CALLER, Retry.AGENT)
class Owner(Request, frozen=True):
    """With `say`, mark hosts as busy or idle, and list them. Without, list every host that has an owner or is busy."""

    say: str = ""
    hosts: list[str] = []  # empty: the caller's
    seconds: float = 0.0  # how long they are busy; 0: until marked idle


@_request("program", Access.AS_CALLER, Retry.CLIENT)
class Program(Request, frozen=True):
    """List the programs that hosts offer to sweeps. With a `name`, first offer that one, or withdraw it."""

    name: str = ""
    hosts: list[str] = []  # empty: the caller's
    offer: Offer | None = None  # None withdraws it


@_request("roster", Access.ANYONE, Retry.AGENT)
class ListNodes(Request, frozen=True):
    """Get a shared cluster's nodes and their health."""

    unless_revision: str = ""  # of an earlier reply: leave the nodes out if none was added or removed since


@_request("add_host", Access.ADMINISTRATORS, Retry.AGENT)
class AddNode(Request, frozen=True):
    """Add a node to a shared cluster."""

    host: str
    token: str
    roles: tuple[Literal["host", "controller", "server"], ...]


@_request("revoke_host", Access.ADMINISTRATORS, Retry.CLIENT)
class RevokeNode(Request, frozen=True):
    """Remove a node from a shared cluster."""

    host: str


@_request("set_servers", Access.ADMINISTRATORS, Retry.AGENT)
class SetServers(Request, frozen=True):
    """Change a shared cluster's NATS servers, and add or revoke their nodes to match."""

    plan: str  # as in plan.json, with the next generation


@_request("create_token", Access.ADMINISTRATORS, Retry.NEVER)
class CreateToken(Request, frozen=True):
    """Make a token with which hosts can join a shared cluster."""

    names: tuple[str, ...]
    seconds: float
    runs_jobs: bool = True


@_request("tokens", Access.ADMINISTRATORS, Retry.AGENT)
class ListTokens(Request, frozen=True):
    """Get the join tokens, without their secrets."""


@_request("revoke_token", Access.ADMINISTRATORS, Retry.AGENT)
class RevokeToken(Request, frozen=True):
    """Let no more hosts join with a token."""

    id: str


@_request("enrol", Access.AS_CALLER, Retry.AGENT)
class Enrol(Request, frozen=True):
    """Add the machine that has shown a server a token's secret, and sign its key. Only a server may ask."""

    secret: bytes
    name: str
    public_key: str
    source: str  # the machine's address
    present: str = ""
