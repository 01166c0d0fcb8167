"""`xce import-lsf`: converts an LSF site's configuration."""

import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from xce import import_lsf as migrate
from xce.commands.parsing import clip
from xce.util.text import one_line

_LISTED_SINGLY = 3  # more notes than this with one cause share an entry


def import_lsf(
    folder: Path,
    /,
    *,
    cluster: str | None = None,
    lshosts: Path | None = None,
    brsvs: Path | None = None,
    json: bool = False,
) -> None:
    """Print an xce.toml made from an LSF site's files. What could not be carried over is listed on stderr.

    Parameters
    ----------
    folder
        LSF's conf folder, or one with copies of its files.
    cluster
        The cluster to import, if the folder has several.
    lshosts
        A file with the output of lshosts -w, for the hosts' processors and memory.
    brsvs
        A file with the output of brsvs -l -w, for the advance reservations.
    json
        Print one JSON object with the configuration and the list.
    """
    imported = migrate.import_lsf(folder, cluster, lshosts, brsvs)
    if json:
        print(msgspec.json.encode(imported).decode())
        return
    sys.stdout.buffer.write(imported.toml.encode())
    sys.stdout.flush()
    for line in _report(imported):
        print(one_line(line), file=sys.stderr)


def _report(imported: migrate.Imported) -> Iterator[str]:
    if imported.missing:
        yield f"Not found: {', '.join(imported.missing)}"
    if not imported.notes:
        found = " in the other files" if imported.missing else ""
        but = f", except those of LSF's own installation and daemons: {', '.join(imported.ignored)}"
        yield f"Every setting{found} was carried over{but if imported.ignored else ''}."
    for carried, title in ((False, "Not carried over"), (True, "Carried over with a difference")):
        causes: dict[tuple[str, str, str], list[migrate.Note]] = {}
        for note in imported.notes:
            if note.carried == carried:
                causes.setdefault((note.file, note.setting, note.reason), []).append(note)
        if causes:
            yield f"{title} ({sum(map(len, causes.values()))}):"
        for (file, setting, reason), notes in causes.items():
            if len(notes) > _LISTED_SINGLY:
                yield f"  {file}:{_line_ranges(notes)}: {setting}: {reason}"
            else:
                yield from (f"  {file}:{note.line}: {_written(note)}: {reason}" for note in notes)


def _written(note: migrate.Note) -> str:
    return f"{note.setting} = {clip(note.value)}" if note.value else note.setting


def _line_ranges(notes: list[migrate.Note]) -> str:
    lines = {note.line for note in notes}
    firsts, lasts = (sorted(line for line in lines if line + step not in lines) for step in (-1, 1))
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
