"""Reads a job log into a workload, and recognises its format: SWF, lsb.acct, sacct or CSV."""

import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import cast

from xce.model.errors import XceError
from xce.sim.readers import lsbacct, swf, table
from xce.sim.readers.values import BadLine, skip_or_raise
from xce.sim.workload import Arrival, Progress, Workload
from xce.util.encoding import text_reader
from xce.util.text import counted

MAX_LINE = 2**24  # characters; a line of lsb.acct names a host for each task
HEAD_LINES = 2000  # lines read to recognise the format, and the order of day and month

_PROGRESS_EVERY = 1024  # lines


def read_workload(path: Path, *, skip_bad_lines: bool = False, progress: Progress | None = None) -> Workload:
    """Read a whole log, so that errors are found before a replay begins. `-` is standard input."""
    workload = Workload(path.name.encode(errors="replace").decode(), skips_bad_lines=skip_bad_lines)
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(open(path.expanduser(), "rb"))
            workload.arrivals.extend(_arrivals(_lines(cast(io.BufferedReader, file), workload, progress), workload))
    except BadLine as error:
        raise XceError(f"{path}{f':{error.line}' if error.line else ''}: {error}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise XceError(f"{path}: the compressed file is damaged or truncated ({error})") from None
    except OSError as error:
        raise XceError(f"Cannot read {path}: {error.strerror or error}") from None
    skipped = [f"{counted(workload.bad_lines, 'line')} could not be read"] if workload.bad_lines else []
    if not len(workload.arrivals):
        causes = ", ".join([*(f"{count:,} {why}" for why, count in workload.dropped.items()), *skipped])
        problem = f"{path}: there is no job to replay{f' ({causes})' if causes else ''}"
        raise XceError("\n".join([problem, *(workload.notes if skipped else ())]))
    workload.notes[:0] = skipped
    return workload


def _lines(file: io.BufferedReader, workload: Workload, progress: Progress | None) -> Iterator[str]:
    size = os.fstat(file.fileno()).st_size if progress and file.seekable() else 0
    is_gzip = file.peek(2).startswith(b"\x1f\x8b")
    text = text_reader(cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if is_gzip else file)
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE), ""), 1):
        if progress and size and not number % _PROGRESS_EVERY:
            progress(file.tell() / size)
        if len(line) == MAX_LINE or "\0" in line:
            cause = "this is not a text file" if "\0" in line else f"a line may have {MAX_LINE:,} characters"
            skip_or_raise(workload, BadLine(number, cause))
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(MAX_LINE)
            yield "\n"  # so that the later lines keep their numbers
        else:
            yield line


def _arrivals(lines: Iterator[str], workload: Workload) -> Iterator[Arrival]:
    head = list(islice(lines, HEAD_LINES))
    lines = chain(head, lines)
    for line in head:
        if lsbacct.is_record(line):
            return lsbacct.read(lines, workload)
        if table.is_header(line):
            return table.read(lines, head, workload)
        if swf.is_record(line):
            return swf.read(lines, workload)
    if not any(line.strip() and not line.startswith((";", "#")) for line in head):
        return iter(())
    raise BadLine(
        0,
        "the log's format is unknown. XCE reads the Standard Workload Format, lsb.acct, 'sacct -P' with its header "
        "line, and CSV whose header has the columns submit, and run or both start and end",
    )
