"""`xce resreq`: how a requirement is read. No daemon is asked."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from xce.cli.readings import Reading, blaming, load_config, outliner_for, report, requirement_reading
from xce.lsf import values
from xce.resreq import parse
from xce.resreq.outline_text import outline_lines


def resreq(
    string: list[str],
    /,
    *,
    tasks: Annotated[str | None, Parameter(name="-n")] = None,
    config: Path | None = None,
    json: bool = False,
) -> int:
    """Show how each requirement string is read. The exit code is 1 if any is wrong.

    Parameters
    ----------
    string
        What you would give to bsub -R.
    tasks
        Show what this many tasks reserve: N or MIN,MAX.
    config
        A cluster's configuration, to check names against.
    json
        Print a JSON list with an object for each string.
    """
    with blaming(f"-n {tasks}"):
        asked = None if tasks is None else values.tasks(tasks)
    cluster = load_config(config)

    def read(text: str) -> Reading:
        requirement = parse(values.plain(text), cluster.known_resources() if cluster else None)
        outliner = outliner_for(cluster)
        tree = outliner.for_job(requirement, asked) if asked else outliner.written(requirement)
        return requirement_reading(requirement, tree, cluster)

    return report(string, read, _requirement_lines, json=json)


def _requirement_lines(reading: Reading) -> Iterator[str]:
    yield reading["canonical"] or "(empty)"
    yield from outline_lines(reading["tree"])
    yield from (f"Note: {note}" for note in reading["notes"])
