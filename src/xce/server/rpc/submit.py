"""Submitting and changing jobs, with the code of the b* commands and so with their messages."""

from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, cast

from msgspec import Meta, Struct

from xce.client.wire import unpack_text
from xce.commands import registry, values
from xce.commands.effects import Call, Err
from xce.commands.lsf.bsub import BSUB
from xce.commands.parsing import clip, parse_argv
from xce.commands.submit.job_builder import job_spec
from xce.commands.submit.script import Script, read_script
from xce.commands.submit.spec_builder import SpecBuilder
from xce.model.errors import XceError, encode_error
from xce.model.spec import JobSpec, digest
from xce.protocol.cluster import Cluster
from xce.server.clients.command_runner import ClusterView, check_storable
from xce.server.pacing import Pace, batches

if TYPE_CHECKING:
    from xce.server.rpc.requests import Request

T = TypeVar("T")

MAX_JOBS = 100_000

_JOBS_IN_COMMIT = 500
_KEY: Any = Annotated[str, Meta(pattern="^[0-9a-f]{1,64}$")]
_COMMAND: Any = Literal["bkill", "bmod", "brequeue", "bresume", "bstop"]


class Submission(Struct, array_like=True, gc=False):
    options: tuple[str, ...]  # bsub's
    words: list[str]  # the command, or the script's name and arguments
    script: int | None  # its place among the request's scripts
    variables: int | None  # the place of those that it adds to the caller's environment


class _Preparer:
    """Thousands of jobs share a few scripts and environments, each of which is read once."""

    def __init__(self, request: "Request") -> None:
        self.contents: dict[bytes, bytes] = {}
        self._scripts = request.argument("scripts", list[str])
        self._script = lru_cache(64)(self._read_script)
        self._variables = request.argument("variables", list[dict[str, str]])
        self._environment = lru_cache(64)(self._make_environment)
        self._now = request.service.engine.current().now
        self._config = request.service.engine.controller.config
        self._call = Call(
            "bsub",
            [],
            request.user,
            request.caller.host,
            unpack_text(request.argument("cwd", str)),
            _unpacked(request.argument("environment", dict[str, str])),
            request.argument("umask", int) & 0o777,
        )

    def spec(self, job: Submission) -> JobSpec:
        given, operands = parse_argv(list(map(unpack_text, job.options)), BSUB.table, mixed=False)
        script, stored = (None, None) if job.script is None else self._script(job.script)
        if operands or any(option.name in ("-h", "-V") for option in given):
            raise XceError(f"{clip((operands or ['-h, -V'])[0])}: Not an option of a job")
        if any("\0" in word for word in job.words):
            raise XceError("A command cannot hold a NUL character")
        draft = SpecBuilder(self._now, self._call.environment.get("HOME", ""))
        if script:  # #BSUB lines mean the same as to bsub; the API's own options are the same on every cluster
            draft.unit, draft.strict = self._config.unit_for_limits, self._config.strict_lsf
            draft.take(script.options)
            draft.unit, draft.strict = "MB", False
        draft.take(given)
        environment = self._environment(tuple(draft.settings.get("env", ["all"])), job.variables)
        spec = job_spec(self._call, draft, list(map(unpack_text, job.words)), script, stored, environment)
        if spec.program.interactive:
            raise XceError("An interactive job needs bsub")
        check_storable(spec)
        return spec

    def contents_of(self, spec: JobSpec) -> Mapping[bytes, bytes]:
        return {name: self.contents[name] for name in (spec.program.environment, spec.program.script) if name}

    def _read_script(self, place: int) -> tuple[Script, bytes]:
        script = read_script(_at(self._scripts, place).encode("latin-1", "replace"), strict=self._config.strict_lsf)
        return script, self._keep(script.content)

    def _make_environment(self, items: tuple[str, ...], place: int | None) -> bytes:
        added = {} if place is None else _unpacked(_at(self._variables, place))
        for name, value in added.items():
            if not name or "=" in name or "\0" in name + value:
                raise XceError(f"{clip(name)!a} cannot be a variable's name, or its value holds a NUL character")
        return self._keep(values.environment([*items, *added], {**self._call.environment, **added}))

    def _keep(self, content: bytes) -> bytes:
        name = digest(content)
        self.contents[name] = content
        return name


def _at(shared: list[T], place: int) -> T:
    if not 0 <= place < len(shared):
        raise XceError("The job names a script or variables that the request does not hold")
    return shared[place]


def _unpacked(variables: dict[str, str]) -> dict[str, str]:
    return {unpack_text(name): unpack_text(value) for name, value in variables.items()}


async def submit(request: "Request") -> object:
    """Every job is checked before any is submitted. With the same key, a repeated request submits only the rest."""
    engine, pace, key = request.service.engine, Pace(), request.argument("key", _KEY)
    jobs: list[Submission] = request.argument("jobs", list[Submission])
    if len(jobs) > MAX_JOBS:
        raise XceError(f"One call may submit {MAX_JOBS:,} jobs; this one has {len(jobs):,}. An array may have more")
    preparer, specs, ids = _Preparer(request), list[JobSpec](), list[int]()
    is_repeated = engine.journal.submitted_as(f"{request.user}:{key}:0") is not None
    durable = 0
    try:
        for job in jobs:
            spec = preparer.spec(job)
            if not is_repeated:  # or a queue that has closed since would hide the jobs that it took
                engine.controller.check(spec)
            specs.append(spec)
            await pace.rest()
        for batch in batches(specs, _JOBS_IN_COMMIT):
            controller = engine.current()
            try:
                for spec in batch:
                    name = f"{request.user}:{key}:{len(ids)}"
                    ids.append(controller.submit(spec, preparer.contents_of(spec), name).id)
            finally:
                await request.settle()
                durable = len(ids)
    except XceError as error:
        place = len(specs) if len(specs) < len(jobs) else durable
        return {"ids": ids[:durable], "place": place, "refusal": encode_error(error)}
    return {"ids": ids}


async def act(request: "Request") -> None:
    """Run a command that changes jobs. It tries them all, and its first refusal is the request's."""
    engine = request.service.engine
    command, words = request.argument("command", _COMMAND), request.argument("words", list[str])
    call = Call(command, words, request.user, request.caller.host, from_api=True)
    first: XceError | None = None
    engine.current()
    with closing(registry.run(call, cast(Cluster, ClusterView(engine)))) as steps:
        for effect in steps:
            if isinstance(effect, Err) and effect.cause and not first:
                first = type(effect.cause)(effect.text.rstrip("\n"))
            await request.settle()
            engine.current()
    if first:
        raise first
