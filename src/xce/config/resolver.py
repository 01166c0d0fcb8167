"""Resolves a job's settings: its own options override its application profile's, which override its queue's.

What the scheduler reads is filled in at admission, and again for waiting jobs when the configuration changes. What
only the execution host reads is filled in when the job starts, so waiting jobs do not carry it. `JobSpec.inherited`
lists whatever was filled in, and `JobSpec.as_submitted` takes it out again.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from xce.config.schema import Application, Config, Queue, queue_exit_values
from xce.model.container import Container
from xce.model.errors import XceError
from xce.model.hooks import CONTROL_TIME_LIMIT, EXEC_TIME_LIMIT, Hook, HookName
from xce.model.job import Run
from xce.model.spec import ATTRIBUTES, JobSpec, Program, Request, inherited_entry

# Job attributes with the keys `default_NAME` and `max_NAME`.
LIMITS = ("run_limit", "mem_limit", "cpu_limit", "stack_limit", "core_limit")
# Job attributes with a key of the same name, which is None where it is not set. Add a new one here.
_PLAIN = ("run_estimate", "rerunnable", "container")
_REQUEST_KEYS = (
    *(f"{kind}_{name}" for kind in ("default", "max") for name in ("run_limit", "mem_limit", "tasks")),
    *("min_tasks", "run_estimate"),
)

_CACHED_REQUESTS = 16_384

Level = Application | Queue


class Setting(NamedTuple):
    """A value of a queue or a profile, and which of them gave it."""

    value: Any
    source: str  # "queue short" or "application profile sim"


class JobPolicy:
    """The merged settings for the jobs of one queue and one profile."""

    def __init__(self, queue: Queue, application: Application | None = None) -> None:
        levels: list[Level] = [application, queue] if application else [queue]
        self.maxima = {name: min(found) for name in (*LIMITS, "tasks") if (found := _settings(levels, f"max_{name}"))}
        self.min_tasks = max(_settings(levels, "min_tasks"), default=None)
        self.max_requeues: int = _settings(levels, "max_requeues")[0].value
        codes = (Setting(queue_exit_values(level), source_of(level)) for level in levels)
        self.requeue_codes = next((setting for setting in codes if setting.value), None)
        self.hooks = tuple(_hooks(levels))
        # As in LSF, only a queue's maxima are hard limits.
        hard = {"CORE": queue.max_core_limit, "STACK": queue.max_stack_limit}
        self._hard_limits = tuple((name, most) for name, most in hard.items() if most is not None)
        self._profile = source_of(application) if application else ""
        defaults = {name: found[0] for name in _PLAIN if (found := _settings(levels, name))}
        for name in LIMITS:
            if default := next(iter(_settings(levels, f"default_{name}")), self.maxima.get(name)):
                defaults[name] = self._capped(name, default)
        if tasks := [*_settings(levels, "default_tasks")[:1], *filter(None, [self.min_tasks])]:
            count, source = self._capped("tasks", max(tasks))
            defaults["tasks"] = Setting((count, count), source)
        self._for_request = {name: each for name, each in defaults.items() if ATTRIBUTES[name].struct is Request}
        self.start_defaults = {name: each for name, each in defaults.items() if name not in self._for_request}
        self.container = defaults.get("container")
        self.program_maxima = [name for name in self.maxima if ATTRIBUTES[name].struct is not Request]
        self.changes_start = bool(self.start_defaults)

    def _capped(self, name: str, default: Setting) -> Setting:
        most = self.maxima.get(name)
        return most if most and most.value < default.value else default

    def filled_in(self, request: Request) -> tuple[Request, tuple[str, ...]]:
        """The request with the defaults that it lacks, and their entries for `JobSpec.inherited`."""
        if not self._for_request:
            return request, ()
        missing = {name: each for name, each in self._for_request.items() if getattr(request, name) is None}
        if "tasks" in missing and (request.host_count or any("{" in text for text in request.requirements)):
            del missing["tasks"]  # -nnodes or a compound requirement gives the size
        if not missing:
            return request, ()
        entries = tuple(inherited_entry(name, each.source) for name, each in missing.items())
        return replace(request, **{name: each.value for name, each in missing.items()}), entries

    def at_start(self, spec: JobSpec) -> JobSpec:
        """The spec with the defaults that its execution host needs."""
        program = spec.program
        missing = {name: each for name, each in self.start_defaults.items() if spec.value_of(name) is None}
        if program.interactive:  # its client cannot follow it to another run
            missing.pop("rerunnable", None)
        if container := missing.get("container"):
            with suppress(XceError):  # the configuration has changed since admission: the job's host says what is wrong
                missing["container"] = container._replace(value=container.value.with_users_image(program.chosen_image))
        entries = tuple(inherited_entry(name, each.source) for name, each in missing.items())
        return spec.with_values(inherited=spec.inherited + entries, **{n: each.value for n, each in missing.items()})

    def completed_run(self, run: Run, program: Program) -> Run:
        """A new run with its hooks and hard limits."""
        if not (self.hooks or self._hard_limits):
            return run
        return replace(run, hooks=self.hooks_for(program), hard_limits=self._hard_limits)

    def hooks_for(self, program: Program) -> tuple[Hook, ...]:
        """The hooks that run for a job. Its -E and -Ep replace the profile's pre_exec and post_exec."""
        own = [name for name in ("pre_exec", "post_exec") if getattr(program, name) is not None]
        return tuple(h for h in self.hooks if h.name not in own or h.source != self._profile) if own else self.hooks


class Resolver:
    """Finds and caches the policy for each job under one configuration."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._policies: dict[tuple[str, str], JobPolicy] = {}
        self._requests: dict[tuple[Request, tuple[str, ...]], tuple[Request, tuple[str, ...]]] = {}

    def policy(self, request: Request) -> JobPolicy | None:
        """The policy for an admitted request. None if its queue or its profile has left the configuration."""
        key = (request.queue, request.application)
        policy = self._policies.get(key)
        if policy is None:
            queue, application = self._config.queues.get(key[0]), self._config.applications.get(key[1])
            if queue and (application or not request.application):
                policy = self._policies[key] = JobPolicy(queue, application)
        return policy

    @cached_property
    def request_defaults(self) -> list[tuple[str, str, Any]]:
        """Each key that fills in or caps an attribute of a request, with its table and value."""
        levels: list[Level] = [*self._config.applications.values(), *self._config.queues.values()]
        return [(key, source, value) for key in _REQUEST_KEYS for value, source in _settings(levels, key)]

    def at_start(self, spec: JobSpec) -> JobSpec:
        """The spec with which a waiting job would start now."""
        policy = self.policy(spec.request)
        return policy.at_start(spec) if policy and policy.changes_start else spec

    def hooks(self, spec: JobSpec) -> tuple[Hook, ...]:
        """The hooks with which a waiting job would start now."""
        policy = self.policy(spec.request)
        return policy.hooks_for(spec.program) if policy else ()

    def waiting(self, spec: JobSpec) -> JobSpec:
        """The spec of a waiting job under this configuration, whatever an earlier one or an earlier start gave it."""
        key = (spec.request, spec.inherited)
        resolved = self._requests.get(key)
        if resolved is None:
            submitted, policy = spec.as_submitted().request, self.policy(spec.request)
            if len(self._requests) >= _CACHED_REQUESTS:
                self._requests.clear()
            kept = tuple(entry for entry in spec.inherited if entry.partition(":")[0] in Request.__struct_fields__)
            resolved = self._requests[key] = policy.filled_in(submitted) if policy else (spec.request, kept)
        if resolved == key:
            return spec
        return replace(spec.as_submitted(), request=resolved[0], inherited=resolved[1])

    def requeue_codes(self, spec: JobSpec) -> Setting | None:
        """The exit codes after which the job runs again. The source of its own -Q is empty."""
        if spec.requeue_exit_values:
            return Setting(spec.requeue_exit_values, "")
        policy = self.policy(spec.request)
        return policy.requeue_codes if policy else None


def source_of(level: Level) -> str:
    return f"{'queue' if isinstance(level, Queue) else 'application profile'} {level.name}"


def containers_of(config: Config) -> dict[str, Container]:
    """The containers that the configuration names, by source."""
    levels: list[Level] = [*config.applications.values(), *config.queues.values()]
    return {source: container for container, source in _settings(levels, "container")}


def _settings(levels: list[Level], key: str) -> list[Setting]:
    """The values that the levels give to a key, the profile's first."""
    return [Setting(value, source_of(level)) for level in levels if (value := getattr(level, key, None)) is not None]


def _hooks(levels: list[Level]) -> Iterator[Hook]:
    """The hooks in the order in which they run. The queue's pre_exec and post_exec enclose the profile's."""
    for name in get_args(HookName):
        having = [level for level in levels if getattr(level, name)]
        for level in having[::-1] if name == "pre_exec" else having if name == "post_exec" else having[:1]:
            limit = level.hook_time_limit or (EXEC_TIME_LIMIT if name.endswith("exec") else CONTROL_TIME_LIMIT)
            yield Hook(name, getattr(level, name), source_of(level), 0 if name == "job_starter" else limit)
