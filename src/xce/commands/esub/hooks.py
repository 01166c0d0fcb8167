"""Chooses the esubs and epsubs of a submission or a bmod, has the client run them, and applies their changes."""

import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from xce.commands.effects import Effect, Err, HookListing, HookResult, ListHooks, RunHooks
from xce.commands.esub.files import as_text, read_assignments, write_assignments
from xce.commands.esub.parameters import (
    ADDITIONAL,
    COMMAND_LINE,
    JOB_NAME,
    Parameters,
    add_changes,
    parameters_of,
    settings_of,
)
from xce.commands.esub.rewriting import SWEEP_SETTINGS, changed_command, with_variables
from xce.commands.parsing import ParsedOption, clip
from xce.commands.submit.modification import parse_new_command, parse_new_name
from xce.commands.submit.options import Settings
from xce.commands.submit.pipeline import Submission
from xce.commands.submit.spec_builder import SpecBuilder
from xce.config.schema import Config
from xce.model.errors import XceError
from xce.model.job import Job
from xce.util.text import one_line

T = TypeVar("T")
HookSteps = Generator[Effect, Any, T]

MAX_NAMED = 32  # esubs for one job

_APPLICATION = re.compile(r"([^\s(]++)(?:\s*+\(([^)]*+)\))?")  # NAME or NAME(ARGUMENT,...)


def find_hooks(config: Config, command: str, conf_dir: str) -> HookSteps["Hooks | None"]:
    """The site's esubs and epsubs on the caller's host. None if it has none, and in the simulator."""
    if not config.server_dir:
        return None
    listing = yield ListHooks(config.server_dir)
    if isinstance(listing, str):
        raise XceError(f"Cannot read the site's server_dir {config.server_dir}: {listing}")
    if listing is None or not (listing.names or config.esub_method):
        return None
    return Hooks(config, listing, command, conf_dir)


@dataclass
class Checked:
    """A request that the esubs have accepted, with what its epsubs need."""

    key: str
    applications: list[tuple[str, ...]]  # each a name and its arguments. The name of the plain `esub` is empty
    parameters: Parameters
    changes: dict[str, dict[str, str | None]] = field(default_factory=dict)  # by the esub's path
    variables: dict[str, str | None] = field(default_factory=dict)  # changes to the job's environment


class Hooks:
    """The esubs and epsubs for one command or request. It adds its warnings to each job's `SpecBuilder`."""

    def __init__(self, config: Config, listing: HookListing, command: str, conf_dir: str) -> None:
        assert config.server_dir
        self._config, self._listing, self._folder = config, listing, config.server_dir
        self._environment = {"LSF_SERVERDIR": self._folder, "LSF_INVOKE_CMD": command}
        if conf_dir:
            self._environment |= {"LSF_ENVDIR": conf_dir, "LSF_CONFDIR": conf_dir}

    def check_submission(self, submission: Submission, builder: SpecBuilder) -> HookSteps[tuple[Submission, Checked]]:
        """Run the esubs on a new job, and return it with their changes. `builder` is the one that made it."""
        settings, spec = settings_of(submission.spec), submission.spec
        more: Parameters = {"LSB_SUB_PTY_SHELL": True} if builder.has("-Is") or builder.has("-ISs") else {}
        checked = yield from self._run_esubs(submission.key or "", settings, builder, more)
        if spec.esubs:  # a sweep that is run again has their changes already
            return submission, Checked(checked.key, checked.applications, checked.parameters)
        for path, changes in checked.changes.items():
            with _naming_esub(path):
                changed = self._checked_changes(path, changes, settings, builder)
                if JOB_NAME in changes:
                    changed.set_option(ParsedOption("-J", changes[JOB_NAME] or ""))
                if COMMAND_LINE in changes:
                    changed.settings |= changed_command(submission, changes[COMMAND_LINE] or "", strict=changed.strict)
                if spec.sweep:
                    _keep_sweep_settings(path, changed, builder)
                builder.settings |= changed.settings
                changed.settings["wait"] = builder.settings.get("wait")
                spec = changed.apply(spec)
        names = (name or "esub" for name, *_ in checked.applications if _file("esub", name) in self._listing.names)
        submission = replace(submission, spec=replace(spec, esubs=tuple(dict.fromkeys(names))))
        return with_variables(submission, checked.variables) if checked.variables else submission, checked

    def check_modification(self, key: str, builder: SpecBuilder) -> HookSteps[Checked]:
        """Run the esubs on bmod's options, and add their changes to `builder`."""
        settings = builder.settings | {"ignored": [f"{each.name} {each.value}" for each in builder.ignored]}
        checked = yield from self._run_esubs(key, settings, builder, {"LSB_SUB_MODIFY": True})
        for path, changes in checked.changes.items():
            with _naming_esub(path):
                changed = self._checked_changes(path, changes, settings, builder)
                if JOB_NAME in changes:
                    changed.settings |= parse_new_name(changes[JOB_NAME] or "")
                if COMMAND_LINE in changes:
                    changed.settings |= parse_new_command(changes[COMMAND_LINE] or "", strict=changed.strict)
            builder.settings |= changed.settings
            builder.ignored += changed.ignored
        return checked

    def report(self, checked: Checked, outcome: Job | XceError, *, is_own_error: bool = True) -> HookSteps[None]:
        """Run the epsubs for a job, or for the error that rejected it. One that fails only causes a warning.

        It first says what the esubs changed in a rejected job, unless the error is that of another in its request.
        """
        if isinstance(outcome, Job):
            facts = {"LSB_SUB_JOB_ID": str(outcome.id), "LSB_SUB_JOB_QUEUE": outcome.spec.request.queue}
        else:
            facts = {"LSB_SUB_JOB_ID": "-1", "LSB_SUB_JOB_ERR": clip(one_line(str(outcome)), 1000)}
            for path, changes in checked.changes.items():
                if changes and is_own_error:  # the user may never have asked for what was rejected
                    listed = ", ".join(f"{name}={clip(one_line(as_text(text)))}" for name, text in changes.items())
                    yield Err(f"{path} changed the request: {clip(listed, 500)}\n")
        variables = {name: value for name, value in checked.variables.items() if value is not None}
        parameters = dict(checked.parameters)
        for changes in checked.changes.values():
            parameters |= {
                name: int(v) if v and re.fullmatch(r"[1-9][0-9]{0,17}", v) else v for name, v in changes.items()
            }
        key = f"{checked.key} {facts['LSB_SUB_JOB_ID']}"
        for result in (yield from self._run("epsub", key, checked.applications, parameters, variables | facts)):
            if result.problem:
                yield Err(f"Warning: {self._folder}/{result.name} {result.problem}.\n")

    def _run_esubs(self, key: str, settings: Settings, builder: SpecBuilder, more: Parameters) -> HookSteps[Checked]:
        parameters = parameters_of(settings, self._config.unit_for_limits) | more
        if additional := builder.settings.get("additional") or "":
            parameters[ADDITIONAL] = additional
        checked = Checked(key, self._applications(additional, builder), parameters)
        for result in (yield from self._run("esub", key, checked.applications, parameters, {})):
            path = f"{self._folder}/{result.name}"
            if result.is_aborted:
                raise XceError("Request aborted by esub")
            if result.problem:
                raise XceError(f"{path} {result.problem}")
            with _naming_esub(path, "LSB_SUB_MODIFY_ENVFILE"):
                checked.variables |= read_assignments(result.variables, parameters)
            with _naming_esub(path):
                written = read_assignments(result.changes, parameters)
            # As in LSF, an empty value is ignored, and the last esub that sets a parameter wins.
            written = {name: value for name, value in written.items() if value != ""}
            for earlier in checked.changes.values():
                for name in written:
                    earlier.pop(name, None)
            checked.changes.setdefault(path, {}).update(
                (name, value)
                for name, value in written.items()
                if name not in parameters or as_text(value) != as_text(parameters[name])
            )
        return checked

    def _applications(self, additional: str, builder: SpecBuilder) -> list[tuple[str, ...]]:
        """The applications whose hooks run, in order. The user can add to those of the site, and drop none."""
        found: dict[tuple[str, ...], None] = dict.fromkeys([("",), *((name,) for name in self._config.esub_method)])
        for name in self._config.esub_method:
            if not self._has(name):
                raise XceError(f"{self._folder}/esub.{name} is missing, and the site's esub_method names it")
        for source, text in (("LSB_ESUB_METHOD", self._listing.method), ("-a", additional)):
            for count, match in enumerate(_APPLICATION.finditer(text)):
                name, arguments = match[1], match[2].split(",") if match[2] else []
                if count == MAX_NAMED:
                    raise XceError(f"{source} may name {MAX_NAMED} esubs")
                if name == "user":
                    raise XceError(f"{source}: The name user is reserved")
                if self._has(name):
                    found[name, *map(str.strip, arguments)] = None
                else:  # in LSF it may be only text for another esub
                    builder.warnings.append(f"{source}: There is no {self._folder}/esub.{clip(name)}")
        return list(found)

    def _has(self, name: str) -> bool:
        return not self._listing.names.isdisjoint((_file("esub", name), _file("epsub", name)))

    def _run(
        self, kind: str, key: str, applications: list[tuple[str, ...]], given: Parameters, variables: Mapping[str, str]
    ) -> HookSteps[list[HookResult]]:
        programs = [(_file(kind, name), *arguments) for name, *arguments in applications]
        if not (programs := [program for program in programs if program[0] in self._listing.names]):
            return []
        environment, timeout = {**variables, **self._environment}, self._config.esub_timeout
        results = yield RunHooks(
            f"{kind} {key}", self._folder, programs, write_assignments(given), environment, timeout
        )
        return list(results)

    def _checked_changes(
        self, path: str, changes: Mapping[str, str | None], settings: Settings, builder: SpecBuilder
    ) -> SpecBuilder:
        """A new builder with one esub's changes, apart from those to the name and the command."""
        config = self._config
        changed = SpecBuilder(builder.now, builder.home, unit=config.unit_for_limits, strict=config.strict_lsf)
        others = {name: text for name, text in changes.items() if name not in (JOB_NAME, COMMAND_LINE)}
        if unknown := add_changes(changed, others, settings | builder.settings):
            builder.warnings.append(f"{path} cannot set {clip(', '.join(unknown), 200)}")
        changed.ignore_unused_features(config)
        return changed


def _file(kind: str, application: str) -> str:
    return f"{kind}.{application}" if application else kind


def _keep_sweep_settings(path: str, changed: SpecBuilder, builder: SpecBuilder) -> None:
    if dropped := [name for name, value in changed.settings.items() if name not in SWEEP_SETTINGS and value]:
        builder.warnings.append(f"{path} set what a sweep does not have: {', '.join(dropped)}")
    changed.settings = {name: value for name, value in changed.settings.items() if name in SWEEP_SETTINGS}


@contextmanager
def _naming_esub(path: str, file: str = "LSB_SUB_MODIFY_FILE") -> Iterator[None]:
    """Name the esub and its file in an error."""
    try:
        yield
    except XceError as error:
        raise XceError(f"{path} wrote a bad {file}: {error}") from None
