"""bsub -pack: submit a job for each line of a file."""

import re
from collections.abc import Generator
from operator import itemgetter
from typing import Any, NamedTuple

from xce.commands.command import FAILURE, CommandContext, error_message
from xce.commands.effects import Effect, Err, Out, Steps
from xce.commands.esub.hooks import Checked, find_hooks
from xce.commands.parsing import ParsedOption, clip, parse_argv
from xce.commands.submit.bsub_parser import BsubParser, submitted_message
from xce.commands.submit.option_file import expand_option_file
from xce.commands.submit.options import JOB_OPTIONS
from xce.commands.submit.pipeline import admit, prepare
from xce.commands.submit.script import Script, read_text_file
from xce.commands.submit.spec_builder import SpecBuilder
from xce.model.errors import XceError
from xce.model.job import Job

MAX_BYTES = 16 * 2**20
MAX_JOBS = 100_000
MAX_LINE = 2**18  # characters
# Lines between two commits, after each of which the daemon serves other clients. The number is fixed, because a client
# that reconnects recognizes the output that it has already printed only if it comes in the same pieces.
LINES_IN_COMMIT = 100

_QUOTED = re.compile(r"""\\(.)|'([^']*+)'|"((?:[^"\\]++|\\.)*+)\"""")
_WORD = re.compile(r"""(#.*)|((?:[^\s'"\\]++|\\.|'[^']*+'|"(?:[^"\\]++|\\.)*+")++)|(\S)""")
_ESCAPE_IN_DOUBLE_QUOTES = re.compile(r'\\([$`"\\])')
_JOB_LINE = re.compile(r"^[^\S\n]*+[^\s#](?:[^\n]*\\\n)*+[^\n]*", re.MULTILINE)


class _ParsedLine(NamedTuple):
    builder: SpecBuilder
    argv: list[str]
    script: Script | None


def submit_pack(context: CommandContext) -> Steps:
    """Submit the pack. Each line has its own submission key, so a client's retry submits only the remaining lines."""
    call, path = context.call, context.values["-pack"]
    if context.operands or len(context.options) > 1:
        raise XceError("-pack takes no command and no other option; write them on the file's lines")
    lines = _job_lines(path, (yield from read_text_file(path, MAX_BYTES)))
    hooks = yield from find_hooks(context.cluster.config, "bsub", call.conf_dir)
    # No shell has read these lines, so the job's shell reads their words as it does in LSF.
    parser = BsubParser(call, context.cluster, strict_words=True, has_esubs=bool(hooks))
    skips_errors = call.environment.get("LSB_PACK_SKIP_ERROR", "").upper() == "Y"
    report = Err if "BSUB_STDERR" in call.environment else Out
    is_quiet = "BSUB_QUIET" in call.environment
    only_checks = "BSUB_CHK_RESREQ" in call.environment
    submitted = failed = 0
    size = 1 if hooks else LINES_IN_COMMIT  # an esub may be slow, so each job is reported before the next one's runs
    for start in range(0, len(lines), size):
        messages, errors, warnings = [], [], []
        batch = lines[start : start + size]
        checked: Checked | None = None
        outcome: Job | XceError | None = None
        for number, parsed in (yield from _parse_lines(parser, batch, context.cluster.now)):
            try:
                if isinstance(parsed, XceError):
                    raise parsed
                if only_checks:
                    parser.check_requirement(parsed.builder)
                    continue
                submission = yield from parser.submission(*parsed, call.key and f"{call.key}:{number}")
                if hooks:
                    submission, checked = yield from hooks.check_submission(submission, parsed.builder)
                outcome = job = admit(context.cluster, prepare(submission))
                messages.append(submitted_message(parsed.builder, job))
                if parsed.builder.warnings:
                    warnings.append(f"Line#{number} {parsed.builder.warning_text()}")
            except XceError as error:
                outcome = error
                errors.append(f"Line#{number} {error_message(str(error), 'Job not submitted.')}\n")
                if not skips_errors:
                    break
        submitted, failed = submitted + len(messages), failed + len(errors)
        yield report("" if is_quiet else "".join(messages))
        if warnings:
            yield Err("".join(warnings))
        if hooks and checked and outcome:
            yield from hooks.report(checked, outcome)
        if errors:
            yield Err("".join(errors))
            if not skips_errors:
                break
    if not (is_quiet or only_checks):
        yield report(f"{submitted + failed} lines parsed, {submitted} jobs submitted, {failed} errors found.\n")
    return FAILURE if failed else 0


def _job_lines(path: str, text: str) -> list[tuple[int, str]]:
    """The number and text of each line that is not blank or a comment. A final backslash continues a line."""
    lines: list[tuple[int, str]] = []
    number, counted = 1, 0
    for match in _JOB_LINE.finditer(text):
        if len(lines) == MAX_JOBS:
            raise XceError(f"{clip(path)}: A pack may have {MAX_JOBS:,} jobs")
        number += text.count("\n", counted, match.start())
        counted = match.start()
        lines.append((number, match[0].replace("\\\n", "")))
    if not lines:
        raise XceError(f"{clip(path)}: The file has no jobs")
    return lines


def _parse_lines(
    parser: BsubParser, lines: list[tuple[int, str]], now: float
) -> Generator[Effect, Any, list[tuple[int, _ParsedLine | XceError]]]:
    """Parse a batch of lines before any is submitted, because a file read between two jobs would cost a commit."""
    parsed: list[tuple[int, _ParsedLine | XceError]] = []
    commands: list[tuple[int, list[ParsedOption], list[str]]] = []
    for number, line in lines:
        try:
            options, words = parse_argv(_split(line), JOB_OPTIONS, mixed=False)
            commands.append((number, *(yield from expand_option_file(options, words, now))))
        except XceError as error:
            parsed.append((number, error))
    yield from parser.read_ahead([words[0] for _, _, words in commands if words])
    for number, options, words in commands:
        try:
            script = (yield from parser.find_script(words[0], options)) if words else None
            builder = yield from parser.parse_options(options, script)
            if builder.settings.keys() & {"interactive", "wait", "pack"}:
                raise XceError("-I, -K and -pack cannot be used in a pack")
            parsed.append((number, _ParsedLine(builder, words, script)))
        except XceError as error:
            parsed.append((number, error))
    return sorted(parsed, key=itemgetter(0))


def _split(line: str) -> list[str]:
    """Split a line into words as sh would. `shlex.split` would take longer than the rest of the submission."""
    if len(line) > MAX_LINE:
        raise XceError(f"A line may have {MAX_LINE:,} characters")
    words = []
    for _, word, stray in _WORD.findall(line):
        if stray:
            raise XceError("The line ends with a backslash" if stray == "\\" else f"A quote ({stray}) is not closed")
        if word:
            words.append(_QUOTED.sub(_unquote, word))
    return words


def _unquote(match: re.Match[str]) -> str:
    return match[1] or match[2] or _ESCAPE_IN_DOUBLE_QUOTES.sub(r"\1", match[3] or "")
