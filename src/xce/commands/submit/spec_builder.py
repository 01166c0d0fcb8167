"""From options to a JobSpec."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from xce.commands import values
from xce.commands.parsing import ParsedOption, clip
from xce.commands.submit.options import ACCUMULATING, JOB_OPTIONS, Settings
from xce.model.errors import XceError
from xce.model.spec import JobSpec
from xce.resreq import with_size_unit
from xce.util.text import one_line, to_label

# No shell reads a #BSUB line, and a folder that is really called ~ is a trap for whoever removes it.
_HOME = re.compile(r"(?:~|\$HOME|\$\{HOME\})(?=/|$)")
_VARIABLE = re.compile(r"\$\{?[A-Za-z_]")

# The limits whose bare sizes follow `unit_for_limits`, as in LSF. Their readers take a bare size as MB.
UNIT_FOR_LIMITS = frozenset({"-M", "-v", "-C", "-S"})
_FIRST_WINS_IN_LSF = frozenset({"-n", "-M", "-W"})
_READ_BY_BSUB = ("pack", "json_file", "yaml_file", "host_file", "pass_limits")


@dataclass
class SpecBuilder:
    """What the options have said so far."""

    now: float
    home: str = ""  # the submitter's, where it is known
    settings: Settings = field(default_factory=dict)
    ignored: list[ParsedOption] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # printed even when stderr is no terminal
    unit: str = "MB"  # of bare sizes
    strict: bool = False  # strict_lsf
    _sources: dict[str, ParsedOption] = field(default_factory=dict)

    def take(self, options: Iterable[ParsedOption]) -> None:
        """Later options win, and those on the command line replace all that a script has said of their setting."""
        for given in options:
            read = JOB_OPTIONS[given.name].read
            if read is None:
                self.ignored.append(given)
                continue
            try:
                settings = read(self._value(given), self.now)
            except XceError as error:
                raise XceError(f"{describe(given)}: {error}") from None
            if first := self._winning_repeat(given, settings):
                self.notes.append(f"{describe(given)} is ignored: the first {first.name} wins")
                continue
            overridden = [self._set(name, value, given) for name, value in settings.items()]
            if earlier := next(filter(None, overridden), None):
                winner = f"line {given.line}" if given.line else "the command line"
                self.notes.append(f"{describe(earlier)} is overridden by {winner}")

    def has(self, option: str) -> bool:
        return any(given.name == option for given in self._sources.values())

    def _winning_repeat(self, given: ParsedOption, settings: Settings) -> ParsedOption | None:
        """Under strict_lsf, an earlier -n, -M or -W from the same source: the command line, or the script."""
        if not (self.strict and given.name in _FIRST_WINS_IN_LSF):
            return None
        earlier = self._sources.get(next(iter(settings)))
        return earlier if earlier and bool(earlier.line) == bool(given.line) else None

    def _value(self, given: ParsedOption) -> str:
        if given.name in ("-R", "-gpu"):
            text = values.requirement(given.value)
            return text if self.unit == "MB" else with_size_unit(text, self.unit, is_gpu=given.name == "-gpu")
        if given.name in UNIT_FOR_LIMITS and self.unit != "MB":
            return values.with_unit(given.value, self.unit)
        if JOB_OPTIONS[given.name].value not in ("FILE", "DIR"):
            return given.value
        start = _HOME.match(given.value)
        rest = given.value[start.end() :] if start else given.value
        if given.line and _VARIABLE.search(rest):
            self.notes.append(f"{describe(given)} is taken as written: only $HOME, %J and %I are replaced in a path")
        return self.home + rest if start and self.home else given.value

    def _set(self, name: str, value: Any, given: ParsedOption) -> ParsedOption | None:
        """Returns the directive that this one overrides."""
        earlier = self._sources.get(name)
        self._sources[name] = given
        if earlier and name in ACCUMULATING and (name == "notify" or bool(earlier.line) == bool(given.line)):
            self.settings[name] += value
            return None
        changed = self.settings.get(name) != value
        self.settings[name] = value
        return earlier if earlier and earlier.line and changed else None

    def apply(self, spec: JobSpec) -> JobSpec:
        settings = self.settings | self._warning(spec)
        # Files that nobody has read: -pack, -json or -yaml on a #BSUB line, or any of these from the Python API.
        unread = (self._sources[name] for name in _READ_BY_BSUB if settings.get(name))
        self.ignored += [given for given in unread if given not in self.ignored]
        if "env" in settings:  # it says what to pass on, also with -L
            settings["login_environment"] = False
        if "notify" in settings:
            settings["notify"] = tuple(dict.fromkeys(settings["notify"]))
        if self.ignored:
            written = [to_label(clip(f"{given.name} {given.value}".strip(), 200)) for given in self.ignored]
            settings["ignored"] = tuple(dict.fromkeys([*spec.ignored, *written]))

        def fields_of(part: Any) -> Settings:
            return {name: value for name, value in settings.items() if name in part.__struct_fields__}

        request, program = (replace(part, **fields_of(part)) for part in (spec.request, spec.program))
        spec = replace(spec, request=request, program=program, **fields_of(spec))
        if spec.program.interactive and (spec.array or settings.get("wait")):
            raise XceError("An interactive job can be neither an array nor submitted with -K")
        if spec.begin and spec.deadline and spec.deadline <= spec.begin:
            raise XceError("The time to end the job (-t) is not after the time to begin it (-b)")
        return spec

    def _warning(self, spec: JobSpec) -> Settings:
        """-wa and -wt make one field, and neither means anything alone."""
        names = ("warning_signal", "warning_time")
        before = spec.program.warning or (None, None)
        parts = tuple(self.settings.get(name, old) for name, old in zip(names, before, strict=True))
        if None not in parts:
            return {"warning": parts}
        alone = next(filter(None, map(self._sources.get, names)), None)
        if alone and alone not in self.ignored:
            self.ignored.append(alone)
            self.notes.append(f"{describe(alone)} needs both -wa and -wt")
        return {"warning": None}

    def warning_text(self) -> str:
        return "".join(f"Warning: {one_line(warning)}.\n" for warning in self.warnings)

    def notices(self) -> list[str]:
        return [*self.notes, *(f"{describe(given)} is ignored" for given in self.ignored)]


def describe(given: ParsedOption) -> str:
    written = clip(f"{given.name} {given.value}".strip())
    return f"Line {given.line}: {written}" if given.line else written
