"""Submitting and changing jobs, with the code of the b* commands and so with their messages."""

from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache
from typing import TypeVar, cast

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
from xce.protocol import requests
from xce.protocol.cluster import Cluster
from xce.server.clients.command_runner import ClusterView, check_storable
from xce.server.pacing import TimeSlice, batches
from xce.server.rpc.context import Context

T = TypeVar("T")

MAX_JOBS = 100_000

_JOBS_IN_COMMIT = 500


class _Preparer:
    """Thousands of jobs share a few scripts and environments, each of which is read once."""

    def __init__(self, context: Context, request: requests.Submit) -> None:
        self.contents: dict[bytes, bytes] = {}
        self._scripts = request.scripts
        self._script = lru_cache(64)(self._read_script)
        self._variables = request.variables
        self._environment = lru_cache(64)(self._make_environment)
        self._now = context.service.engine.current().now
        self._config = context.service.engine.controller.config
        self._call = Call(
            "bsub",
            [],
            context.user,
            context.caller.host,
            unpack_text(request.cwd),
            _unpacked(request.environment),
            request.umask & 0o777,
        )

    def spec(self, job: requests.SubmittedJob) -> JobSpec:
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


async def submit(context: Context, request: requests.Submit) -> object:
    engine, time_slice, key = context.service.engine, TimeSlice(), request.key
    jobs = request.jobs
    if len(jobs) > MAX_JOBS:
        raise XceError(f"One call may submit {MAX_JOBS:,} jobs; this one has {len(jobs):,}. An array may have more")
    preparer, specs, ids = _Preparer(context, request), list[JobSpec](), list[int]()
    is_repeated = engine.journal.submitted_as(f"{context.user}:{key}:0") is not None
    durable = 0
    try:
        for job in jobs:
            spec = preparer.spec(job)
            if not is_repeated:  # or a queue that has closed since would hide the jobs that it took
                engine.controller.check(spec)
            specs.append(spec)
            await time_slice.yield_if_due()
        for batch in batches(specs, _JOBS_IN_COMMIT):
            controller = engine.current()
            try:
                for spec in batch:
                    name = f"{context.user}:{key}:{len(ids)}"
                    ids.append(controller.submit(spec, preparer.contents_of(spec), name).id)
            finally:
                await context.commit()
                durable = len(ids)
    except XceError as error:
        place = len(specs) if len(specs) < len(jobs) else durable
        return {"ids": ids[:durable], "place": place, "refusal": encode_error(error)}
    return {"ids": ids}


async def act(context: Context, request: requests.ControlJobs) -> None:
    engine = context.service.engine
    command, words = request.command, request.words
    call = Call(command, words, context.user, context.caller.host, from_api=True)
    first: XceError | None = None
    engine.current()
    with closing(registry.run(call, cast(Cluster, ClusterView(engine)))) as steps:
        for effect in steps:
            if isinstance(effect, Err) and effect.cause and not first:
                first = type(effect.cause)(effect.text.rstrip("\n"))
            await context.commit()
            engine.current()
    if first:
        raise first
