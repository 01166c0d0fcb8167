"""Handlers for the Python API's requests to submit and control jobs. They share the b* commands' code and errors."""

from contextlib import closing
from itertools import chain
from typing import TypeVar, cast

from xce.client.wire import unpack_text
from xce.commands import registry, values
from xce.commands.effects import Call, Effect, Err, Steps
from xce.commands.esub.hooks import Checked, find_hooks
from xce.commands.lsf.bsub import BSUB
from xce.commands.parsing import clip, parse_argv
from xce.commands.submit.pipeline import Submission, admit, build_spec, prepare
from xce.commands.submit.script import Script, read_script
from xce.commands.submit.spec_builder import Keywords, SpecBuilder
from xce.model.errors import XceError, encode_error
from xce.model.job import Job
from xce.model.spec import digest
from xce.protocol import requests
from xce.protocol.cluster import Cluster
from xce.server.clients.command_runner import ClusterView
from xce.server.pacing import TimeSlice, batches
from xce.server.rpc.context import Context

T = TypeVar("T")

MAX_JOBS = 100_000

_JOBS_IN_COMMIT = 500


class _RequestParser:
    """Parses the jobs of one request into submissions. The scripts and environments that they share are read once."""

    def __init__(self, context: Context, request: requests.Submit, *, has_esubs: bool) -> None:
        self._has_esubs = has_esubs
        self._environments: dict[bytes, bytes] = {}  # by digest
        self._scripts = request.scripts
        self._read_scripts: dict[int, Script] = {}
        self._variables = request.variables
        self._digests: dict[tuple[tuple[str, ...], int | None], bytes] = {}  # by -env and the index of the variables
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

    def parse(self, job: requests.SubmittedJob, key: str) -> tuple[Submission, SpecBuilder]:
        """`extra_args` win over the keywords, and those over a script's #BSUB lines."""
        options, operands = parse_argv(list(map(unpack_text, job.options)), BSUB.table, mixed=False)
        script = None if job.script is None else self._script(job.script)
        if operands or any(option.name in ("-h", "-V") for option in options):
            raise XceError(f"{clip((operands or ['-h, -V'])[0])}: Not an option of a job")
        if any("\0" in word for word in job.words):
            raise XceError("A command cannot hold a NUL character")
        builder = SpecBuilder(self._now, self._call.environment.get("HOME", ""), has_esubs=self._has_esubs)
        if script:  # #BSUB lines mean the same as to bsub; the API's own options are the same on every cluster
            builder.unit, builder.strict = self._config.unit_for_limits, self._config.strict_lsf
            builder.add_options(script.options)
            builder.unit, builder.strict = "MB", False
        builder.add_keywords(_unpacked_keywords(job.keywords))
        builder.add_options(options)
        environment = self._environment(tuple(builder.settings.get("env", ["all"])), job.variables)
        spec = build_spec(self._call, builder, list(map(unpack_text, job.words)), script, environment)
        if spec.program.interactive:
            raise XceError("An interactive job needs bsub")
        contents = {environment: self._environments[environment]}
        if script:
            contents[script.digest] = script.content
        return Submission(spec, contents, key), builder

    def _script(self, index: int) -> Script:
        if index not in self._read_scripts:
            content = _at(self._scripts, index).encode("latin-1", "replace")
            self._read_scripts[index] = read_script(content, strict=self._config.strict_lsf)
        return self._read_scripts[index]

    def _environment(self, items: tuple[str, ...], index: int | None) -> bytes:
        if (items, index) in self._digests:
            return self._digests[items, index]
        added = {} if index is None else _unpacked(_at(self._variables, index))
        for name, value in added.items():
            if not name or "=" in name or "\0" in name + value:
                raise XceError(f"{clip(name)!a} cannot be a variable's name, or its value holds a NUL character")
        content = values.environment([*items, *added], {**self._call.environment, **added})
        self._environments.setdefault(key := digest(content), content)
        self._digests[items, index] = key
        return key


def _at(shared: list[T], index: int) -> T:
    if not 0 <= index < len(shared):
        raise XceError("The job names a script or variables that the request does not hold")
    return shared[index]


def _unpacked(variables: dict[str, str]) -> dict[str, str]:
    if all(map(str.isascii, chain(variables, variables.values()))):
        return variables
    return {unpack_text(name): unpack_text(value) for name, value in variables.items()}


def _unpacked_keywords(keywords: Keywords) -> Keywords:
    return {name: unpack_text(value) if isinstance(value, str) else value for name, value in keywords.items()}


async def submit_jobs(context: Context, request: requests.SubmitJobs) -> object:
    return await submit(context, request)


async def submit(context: Context, request: requests.Submit) -> object:
    engine, time_slice, key = context.service.engine, TimeSlice(), request.key
    jobs = request.jobs
    if len(jobs) > MAX_JOBS:
        raise XceError(f"One call may submit {MAX_JOBS:,} jobs; this one has {len(jobs):,}. An array may have more")
    hooks = await context.run_hooks(find_hooks(engine.controller.config, "bsub", context.caller.conf_dir))
    parser = _RequestParser(context, request, has_esubs=bool(hooks))
    prepared, checks, admitted = list[Submission](), list[Checked](), list[int]()
    with_esubs: list[Job] = []  # only for their report, since a job that is held here cannot be packed
    # Several jobs are all checked before any is admitted. A retry must return the earlier ids, even if their queue has
    # closed since.
    checks_first = len(jobs) > 1 and engine.journal.submitted_as(f"{context.user}:{key}:0") is None
    durable, refusal = 0, None
    try:
        for index, job in enumerate(jobs):
            submission, builder = parser.parse(job, f"{context.user}:{key}:{index}")
            if hooks:
                submission, checked = await context.run_hooks(hooks.check_submission(submission, builder))
                checks.append(checked)
                await context.perform(Err(builder.warning_text()))
            prepare(submission)
            if checks_first:
                engine.controller.check(submission.spec)
            prepared.append(submission)
            await time_slice.yield_if_due()
        for batch in batches(prepared, _JOBS_IN_COMMIT):
            controller = engine.current()
            try:
                for submission in batch:
                    admitted.append((accepted := admit(controller, submission)).id)
                    if hooks:
                        with_esubs.append(accepted)
            finally:
                await context.commit()
                durable = len(admitted)
    except XceError as error:
        refusal = await engine.committed() or error  # its cause, such as a closed queue, must be durable too
    failed_index = len(prepared) if len(prepared) < len(jobs) else durable
    if hooks:
        for index, checked in enumerate(checks):  # a job that an esub has accepted shares the fate of its request
            outcome = with_esubs[index] if index < durable else refusal
            assert outcome
            await context.run_hooks(hooks.report(checked, outcome, is_own_error=index == failed_index))
    ids = admitted[:durable]
    return {"ids": ids, "place": failed_index, "refusal": encode_error(refusal)} if refusal else {"ids": ids}


async def act(context: Context, request: requests.ControlJobs) -> None:
    await _run(context, request.command, request.words, {})


async def modify(context: Context, request: requests.ModifyJobs) -> None:
    await _run(context, "bmod", request.words, _unpacked_keywords(request.keywords))


async def _run(context: Context, command: str, words: list[str], keywords: Keywords) -> None:
    """Run a command for all of its jobs, and then raise its first error."""
    engine, caller = context.service.engine, context.caller
    call = Call(command, words, caller.user, caller.host, conf_dir=caller.conf_dir, from_api=True, keywords=keywords)
    first: XceError | None = None
    engine.current()
    with closing(registry.run(call, cast(Cluster, ClusterView(engine)))) as steps:
        answer = None
        while effect := _next_effect(steps, answer):
            if isinstance(effect, Err) and effect.cause and not first:
                first = type(effect.cause)(effect.text.rstrip("\n"))
            await context.commit()
            # Until there is an error, whatever a command prints on stderr is a warning.
            answer = await context.perform(effect) if not (first and isinstance(effect, Err)) else None
            engine.current()
    if first:
        raise first


def _next_effect(steps: Steps, answer: object) -> Effect | None:
    try:
        return steps.send(answer)
    except StopIteration:
        return None
