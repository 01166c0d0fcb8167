"""Job scripts and their #BSUB lines."""

import codecs
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from xce.commands.effects import Effect, Read
from xce.commands.parsing import DASHES, ParsedOption, clip, is_option, parse_option
from xce.commands.submit.options import JOB_OPTIONS
from xce.commands.submit.spec_builder import SpecBuilder
from xce.commands.values import DOUBLE_QUOTES, SINGLE_QUOTES
from xce.config.schema import Config
from xce.model.errors import XceError
from xce.model.spec import MAX_SCRIPT_BYTES, JobSpec, Program, Request, digest
from xce.util.encoding import UTF8, declared_encoding, decode
from xce.util.text import to_label

MAX_DIRECTIVES = 10_000
MAX_DIRECTIVE_TEXT = 2**17  # characters in all of them
MAX_HERE_DOCUMENTS = 1000  # later ones are read as ordinary lines
SUMMARY_BYTES = 512

_BLANK = r"[ \t\xa0\u200b\ufeff\udca0]"
_DIRECTIVE = re.compile(rf"#({_BLANK}*+)((?i:BSUB))(?!\w)((?:[^\n]*\\\n)*+[^\n]*)")
_INDENT = re.compile(f"{_BLANK}*")
_CONTINUATION = re.compile(r"\\\n[ \t]*(?:#[ \t]*BSUB)?")
_HERE_DOCUMENT = re.compile(r"""<<(?<!<<<)-?[ \t]*+['"\\]?([A-Za-z_]\w{0,99})[^\n]*""")
_COMMAND_LINE = re.compile(rb"^[ \t]*+([^#\s][^\n]*)", re.MULTILINE)
_SPACES = str.maketrans({"\udca0": " ", "\u200b": None, "\ufeff": None})

_DOUBLE, _SINGLE = '"' + DOUBLE_QUOTES, "'" + SINGLE_QUOTES
_QUOTES = _DOUBLE + _SINGLE
_QUOTED = rf'[{_DOUBLE}](?:\\"|[^{_DOUBLE}])*+[{_DOUBLE}]|[{_SINGLE}][^{_SINGLE}]*+[{_SINGLE}]'
# Quotes count only at the start of a value: `span[ptile='!']` keeps its own.
_WORD = re.compile(rf"([-{DASHES}][A-Za-z]+)?(?=[{_QUOTES}])((?:{_QUOTED})(?:{_QUOTED}|[^\s#{_QUOTES}])*+)?|\S+")


@dataclass(frozen=True)
class Script:
    """A job script, with the options from its #BSUB lines."""

    content: bytes  # as it will run
    options: list[ParsedOption]
    notes: list[str]
    is_converted: bool = False  # its encoding or line ends differ from the file's

    @cached_property
    def digest(self) -> bytes:
        return digest(self.content)

    def summary(self) -> bytes:
        """The script's first commands on one line, which listings show as its command."""
        lines: list[bytes] = []
        size = 0
        for match in _COMMAND_LINE.finditer(self.content):
            lines.append(match[1].rstrip())
            if (size := size + len(lines[-1]) + 1) > SUMMARY_BYTES:
                return b";".join(lines)[:SUMMARY_BYTES].replace(b"\0", b"") + b"..."
        return b";".join(lines).replace(b"\0", b"")


@dataclass(frozen=True)
class Directive:
    """One option on a #BSUB line."""

    line: int
    option: str
    value: str
    honoured: bool


@dataclass(frozen=True)
class Checked:
    """The result of `check_script`."""

    spec: JobSpec
    directives: list[Directive]
    notes: list[str]


def check_script(data: bytes, *, user: str = "", now: float = 0.0, config: Config | None = None) -> Checked:
    """Parse a script as `bsub < SCRIPT` does. Queues, hosts, -R, -gpu and -w need a cluster, and are not checked."""
    unit, strict = (config.unit_for_limits, config.strict_lsf) if config else ("MB", False)
    script = read_script(data, strict=strict)
    builder = SpecBuilder(now, unit=unit, strict=strict, has_esubs=bool(config and config.server_dir))
    builder.add_options(script.options)
    if config:
        builder.ignore_unused_features(config)
    builder.settings.pop("host_file", None)  # bsub reads it, from the directory in which it is run
    builder.settings.pop("pass_limits", None)  # and its own limits
    if queues := builder.settings.get("queue"):
        builder.settings["queue"] = queues.split()[0]
    spec = builder.apply(JobSpec(Request(user), Program(script.summary(), script=script.digest)))
    ignored = set(builder.ignored)
    directives = [Directive(o.line, o.name, to_label(o.value), o not in ignored) for o in script.options]
    notes = [*script.notes, *builder.notes, *([] if spec.program.command else ["The script has no commands"])]
    return Checked(spec, directives, [to_label(note) for note in notes])


def is_text(head: bytes) -> bool:
    return declared_encoding(head) != UTF8 or b"\0" not in head[:128]


def has_directives(data: bytes) -> bool:
    return b"BSUB" in (content := _as_unix_text(data, [])) and any(_directive_lines(_decoded(content), []))


def needs_converting(data: bytes) -> bool:
    return _as_unix_text(data, []) != data


def read_text_file(path: str, limit: int) -> Generator[Effect, Any, str]:
    """Have the client read a file of at most `limit` bytes, and convert it like a script."""
    data = yield Read(path, limit + 1)
    if isinstance(data, str):
        raise XceError(f"{clip(path)}: {data}")
    if len(data) > limit:
        most = f"{limit // 2**20} MB" if limit >= 2**20 else f"{limit // 1024} KB"
        raise XceError(f"{clip(path)}: The file may have {most}; this one is larger")
    content = _as_unix_text(data, [])
    if b"\0" in content:
        raise XceError(f"{clip(path)}: The file is not text")
    return _decoded(content)


def read_script(data: bytes, *, strict: bool = False) -> Script:
    """Parse a job script. With `strict`, #BSUB lines count in here-documents too, as they do in LSF."""
    if len(data) > MAX_SCRIPT_BYTES:
        raise XceError(f"A job script may have {MAX_SCRIPT_BYTES // 2**20} MB; this one is larger")
    if not is_text(data):
        raise XceError("The job script is not text")
    notes: list[str] = []
    content = _as_unix_text(data, notes)
    options: list[ParsedOption] = []
    for line, text in _directive_lines(_decoded(content), notes, strict=strict):
        try:
            options += _read_directive(line, text, notes)
        except XceError as error:
            raise XceError(f"Line {line}: {error}") from None
    return Script(content, options, notes, content != data)


def _decoded(content: bytes) -> str:
    return content.decode(errors="surrogateescape")


def _as_unix_text(data: bytes, notes: list[str]) -> bytes:
    """Convert a Windows file to UTF-8 with LF line ends. A few CRs in a Unix file are deliberate, and stay."""
    if (encoding := declared_encoding(data)) != UTF8:
        data = decode(data).encode()
        notes.append(f"The script was saved as {encoding.upper()}, and runs as UTF-8")
    if data.startswith(codecs.BOM_UTF8):
        data = data.removeprefix(codecs.BOM_UTF8)
        notes.append("The script's byte order mark is removed")
    if b"\r" not in data or b"\0" in data:
        return data
    if b"\n" not in data.rstrip(b"\n"):
        notes.append("The script's CR line ends are changed to LF")
        return data.replace(b"\r", b"\n")
    if 2 * data.count(b"\r\n") >= data.count(b"\n") or re.search(rb"(?m)^#[^\n]*\r$", data):
        notes.append("The script's Windows line ends (CRLF) are changed to LF")
        return data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n")
    return data


def _line_before(text: str, position: int) -> str:
    return text[text.rfind("\n", 0, position) + 1 : position]


def _here_documents(text: str) -> Iterator[range]:
    position = 0
    for _ in range(MAX_HERE_DOCUMENTS):
        start = _HERE_DOCUMENT.search(text, position)
        if start is None:
            return
        position = start.end()
        if "#" not in _line_before(text, start.start()):
            end = re.compile(rf"\n\t*+{start[1]}(?![^\n])").search(text, position)
            if end is None:
                return
            yield range(position, position := end.end())


def _directive_lines(text: str, notes: list[str], *, strict: bool = False) -> Iterator[tuple[int, str]]:
    """The line number of each #BSUB directive, and the text after the keyword."""
    documents = _here_documents("" if strict else text)
    document: range | None = range(0)
    line, counted, size = 1, 0, 0
    for seen, match in enumerate(_DIRECTIVE.finditer(text)):
        line += text.count("\n", counted, match.start())
        counted = match.start()
        gap, keyword, rest = match.groups()
        size += len(rest)
        if seen == MAX_DIRECTIVES or size > MAX_DIRECTIVE_TEXT:
            limits = f"{MAX_DIRECTIVES:,} #BSUB lines, with {MAX_DIRECTIVE_TEXT:,} characters in all"
            raise XceError(f"Line {line}: A script may have {limits}")
        if not _INDENT.fullmatch(_line_before(text, counted)):
            continue
        rest = _CONTINUATION.sub(" ", rest).translate(_SPACES).strip()
        while document is not None and document.stop <= counted:
            document = next(documents, None)
        if (gap or keyword != "BSUB") and not is_option(rest):
            continue  # prose that happens to start with the word
        if keyword != "BSUB":
            notes.append(f"Line {line}: #{keyword} is a comment; a directive is written #BSUB")
        elif document is not None and counted in document:
            notes.append(f"Line {line}: #BSUB in a here-document is text, not a directive for this job")
        elif rest and rest[0] != "#" and not is_option(rest.lstrip(_QUOTES)):
            notes.append(f"Line {line}: '#BSUB {clip(rest)}' is a comment; a directive starts with an option")
        else:
            yield line, rest


def _read_directive(line: int, text: str, notes: list[str]) -> list[ParsedOption]:
    words = list(_split(text))
    if words and not is_option(words[0]):
        raise XceError(f"Expected an option such as -n after #BSUB, not {clip(words[0])}")
    options: list[ParsedOption] = []
    stray: list[str] = []
    position = 0
    while position < len(words):
        word = words[position]
        if is_option(word):
            found, position = parse_option(words, position, JOB_OPTIONS)
            options += [given._replace(line=line) for given in found]
            continue
        position += 1
        continues = JOB_OPTIONS[options[-1].name].continues
        if continues and re.fullmatch(continues, word):
            options[-1] = options[-1]._replace(value=f"{options[-1].value} {word}")
        else:
            stray.append(word)
    if stray:
        notes.append(f"Line {line}: '{clip(' '.join(stray))}' is ignored; put a value with spaces in quotes")
    return options


def _split(text: str) -> Iterator[str]:
    for match in _WORD.finditer(text):
        option, quoted = match.groups()
        if match[0].startswith("#"):
            return
        if quoted is None and (option or not match[0]):
            raise XceError(f"The quote in {clip(text[match.start() :])} is never closed")
        if option:
            yield option
        yield re.sub(_QUOTED, _unquoted, quoted) if quoted else match[0]


def _unquoted(match: re.Match[str]) -> str:
    return match[0][1:-1].replace('\\"', '"') if match[0][0] == '"' else match[0][1:-1]
