"""Collects a job's settings from options and Python keywords, and applies them to a JobSpec."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from xce.commands import values
from xce.commands.parsing import ParsedOption, clip
from xce.commands.submit.options import ACCUMULATING, JOB_OPTIONS, UNIT_FOR_LIMITS, Settings
from xce.config.schema import Config
from xce.model.attributes import Argument, Attribute
from xce.model.errors import XceError
from xce.model.indices import Indices
from xce.model.spec import ATTRIBUTES, KEYWORDS, JobSpec, Program, Request
from xce.protocol.cluster import Cluster
from xce.resreq import with_memory, with_size_unit
from xce.util.text import one_line, to_label

Keywords = Mapping[str, str | int | bool]  # keyword arguments of the Python API, as it sends them

# No shell expands a #BSUB line, so XCE does: a directory really named ~ is dangerous to remove.
_HOME = re.compile(r"(?:~|\$HOME|\$\{HOME\})(?=/|$)")
_VARIABLE = re.compile(r"\$\{?[A-Za-z_]")

_FIRST_WINS_IN_LSF = frozenset({"-n", "-M", "-W"})
_READ_BY_BSUB = ("pack", "json_file", "yaml_file", "host_file", "pass_limits")


@dataclass
class SpecBuilder:
    """The settings of one job so far, with the option that each came from."""

    now: float
    home: str = ""  # the submitter's home directory, if known
    settings: Settings = field(default_factory=dict)
    ignored: list[ParsedOption] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # printed if stderr is a terminal
    warnings: list[str] = field(default_factory=list)  # always printed
    unit: str = "MB"  # of bare sizes
    strict: bool = False  # strict_lsf
    has_esubs: bool = False  # without them, -a is ignored
    _sources: dict[str, ParsedOption] = field(default_factory=dict)

    def add_options(self, options: Iterable[ParsedOption]) -> None:
        """Parse options into settings. A later option wins, and the command line replaces a script's setting."""
        for option in options:
            if JOB_OPTIONS[option.name].parse is None or (option.name == "-a" and not self.has_esubs):
                self.ignored.append(option)
                continue
            try:
                settings = self.parse_option(option)
            except XceError as error:
                raise XceError(f"{_describe(option)}: {error}") from None
            if first := self._winning_repeat(option, settings):
                self.notes.append(f"{_describe(option)} is ignored: the first {first.name} wins")
                continue
            overridden = [self._set(name, value, option) for name, value in settings.items()]
            if earlier := next(filter(None, overridden), None):
                winner = f"line {option.line}" if option.line else "the command line"
                self.notes.append(f"{_describe(earlier)} is overridden by {winner}")

    def add_keywords(self, keywords: Keywords) -> None:
        """Check the Python API's keyword arguments and add them. They rank as options on the command line."""
        keywords = dict(keywords)
        if "mem" in keywords:  # no attribute of its own: `apply` writes it into the requirement
            self.settings["mem"] = values.memory(str(keywords.pop("mem")), "mem")
        if unknown := keywords.keys() - KEYWORDS.keys():
            raise XceError(f"The daemon has no job option {clip(min(unknown))!a}. If XCE was upgraded, restart it")
        for name in sorted(keywords, key="array".__eq__):  # `array` comes last, because it amends `name`
            attribute, value = KEYWORDS[name], keywords[name]
            source = ParsedOption(option_of(attribute), str(value))
            try:
                settings = self._keyword_settings(attribute, source, keywords.get("name", ""))
            except XceError as error:
                assert attribute.keyword
                is_like_bsub = attribute.keyword.type not in (Argument.SECONDS, Argument.INDICES)
                written = _describe(source) if is_like_bsub else clip(f"{name}={value!r}")
                raise XceError(f"{written}: {error}") from None
            for setting, checked in settings.items():
                self._set(setting, checked, source)

    def _keyword_settings(self, attribute: Attribute, source: ParsedOption, job_name: object) -> Settings:
        assert attribute.keyword
        match attribute.keyword.type:
            case Argument.FLAG:
                return {attribute.name: source.value == "True"}
            case Argument.SECONDS:
                return {attribute.name: values.seconds(source.value)}
            case Argument.GPU_COUNT:
                return {attribute.name: values.ascii_punctuation(f"num={source.value}")}
            case Argument.INDICES:
                if {"[", "]"} & set(str(job_name)):
                    raise XceError("Bad job name. The name of an array cannot hold brackets")
                indices = Indices.parse(values.ascii_punctuation(source.value))
                return {"name": values.label(str(job_name)), "array": indices, "array_limit": None}
        return self.parse_option(source)

    def parse_option(self, option: ParsedOption) -> Settings:
        """Check one option, and return its settings without adding them."""
        parse = JOB_OPTIONS[option.name].parse
        assert parse
        return parse(self._normalized(option), self.now)

    def set_option(self, option: ParsedOption) -> None:
        """Add the settings of one option. Unlike `add_options`, it leaves the option out of an error's message."""
        for name, value in self.parse_option(option).items():
            self._set(name, value, option)

    def ignore_unused_features(self, config: Config) -> None:
        """Treat -app as an ignored option while the cluster has no application profile."""
        if not config.applications and (source := self._sources.pop("application", None)):
            del self.settings["application"]
            self.ignored.append(source)

    def ignore_unused_reservation(self, cluster: Cluster) -> None:
        """Treat -U as an ignored option while the cluster has no advance reservation."""
        if "advance_reservation" in self._sources and not cluster.advance_reservations:
            del self.settings["advance_reservation"]
            self.ignored.append(self._sources.pop("advance_reservation"))

    def has(self, name: str) -> bool:
        """Whether the option `name` is the source of any setting."""
        return any(option.name == name for option in self._sources.values())

    def _winning_repeat(self, option: ParsedOption, settings: Settings) -> ParsedOption | None:
        """Under strict_lsf, an earlier -n, -M or -W from the same source: the command line, or the script."""
        if not (self.strict and option.name in _FIRST_WINS_IN_LSF):
            return None
        earlier = self._sources.get(next(iter(settings)))
        return earlier if earlier and bool(earlier.line) == bool(option.line) else None

    def _normalized(self, option: ParsedOption) -> str:
        """The option's value, with the unit added to bare sizes and the home directory expanded in a path."""
        if option.name in ("-R", "-gpu"):
            text = values.requirement(option.value)
            return text if self.unit == "MB" else with_size_unit(text, self.unit, is_gpu=option.name == "-gpu")
        if option.name in UNIT_FOR_LIMITS and self.unit != "MB":
            return values.with_unit(option.value, self.unit)
        if JOB_OPTIONS[option.name].value not in ("FILE", "DIR"):
            return option.value
        start = _HOME.match(option.value)
        rest = option.value[start.end() :] if start else option.value
        if option.line and _VARIABLE.search(rest):
            self.notes.append(f"{_describe(option)} is taken as written: only $HOME, %J and %I are replaced in a path")
        return self.home + rest if start and self.home else option.value

    def _set(self, name: str, value: Any, option: ParsedOption) -> ParsedOption | None:
        """Store one setting, and return the #BSUB directive that it overrides, if any."""
        earlier = self._sources.get(name)
        self._sources[name] = option
        if earlier and name in ACCUMULATING and (name == "notify" or bool(earlier.line) == bool(option.line)):
            self.settings[name] += value
            return None
        changed = self.settings.get(name) != value
        self.settings[name] = value
        return earlier if earlier and earlier.line and changed else None

    def apply(self, spec: JobSpec) -> JobSpec:
        """`spec` with the settings applied: a new job's bare spec, or for bmod an existing job's."""
        settings: Settings = self.settings | {"warning": self._run_limit_warning(spec)}
        # These files are still unread if the option was on a #BSUB line or in the Python API's `extra_args`.
        unread = [self._sources[name] for name in _READ_BY_BSUB if settings.get(name)]
        self.ignored += [option for option in unread if option not in self.ignored]
        if "mem" in settings:
            requirements = settings.get("requirements", spec.request.requirements)
            settings["requirements"] = with_memory(requirements, settings["mem"])
        if "env" in settings:  # -env says what to pass on, even with -L
            settings["login_environment"] = False
        if "notify" in settings:
            settings["notify"] = tuple(dict.fromkeys(settings["notify"]))
        if self.ignored:
            written = [to_label(clip(f"{option.name} {option.value}".strip(), 200)) for option in self.ignored]
            settings["ignored"] = tuple(dict.fromkeys([*spec.ignored, *written]))

        fields: dict[type, Settings] = {Request: {}, Program: {}, JobSpec: {}}
        for name, value in settings.items():
            if attribute := ATTRIBUTES.get(name):
                fields[attribute.struct][name] = value
        request, program = replace(spec.request, **fields[Request]), replace(spec.program, **fields[Program])
        spec = replace(spec, request=request, program=program, **fields[JobSpec])
        if spec.program.interactive and (spec.array or settings.get("wait")):
            raise XceError("An interactive job can be neither an array nor submitted with -K")
        if spec.begin and spec.deadline and spec.deadline <= spec.begin:
            raise XceError("The time to end the job (-t) is not after the time to begin it (-b)")
        return spec

    def _run_limit_warning(self, spec: JobSpec) -> tuple[int, int] | None:
        """The one field that -wa and -wt make together. Either is ignored without the other."""
        signal, seconds = spec.program.warning or (None, None)
        signal, seconds = self.settings.get("warning_signal", signal), self.settings.get("warning_time", seconds)
        if signal is not None and seconds is not None:
            return signal, seconds
        alone = self._sources.get("warning_signal") or self._sources.get("warning_time")
        if alone and alone not in self.ignored:
            self.ignored.append(alone)
            self.notes.append(f"{_describe(alone)} needs both -wa and -wt")
        return None

    def warning_text(self) -> str:
        return "".join(f"Warning: {one_line(warning)}.\n" for warning in self.warnings)

    def all_notes(self) -> list[str]:
        """The notes, and one more for each ignored option."""
        return [*self.notes, *(f"{_describe(option)} is ignored" for option in self.ignored)]


def option_of(attribute: Attribute) -> str:
    """The name of the bsub option that an attribute's keyword is equivalent to."""
    assert attribute.keyword
    return attribute.option.name if attribute.option else attribute.keyword.like


def _describe(option: ParsedOption) -> str:
    written = clip(f"{option.name} {option.value}".strip())
    return f"Line {option.line}: {written}" if option.line else written
