"""What `xce resreq` and `xce check` share: each input is read by itself, and shown as text or as JSON."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from xce.model.config import Config
from xce.model.configfile import read_config
from xce.model.configfile.source import MAX_BYTES as MAX_CONFIG_BYTES
from xce.model.errors import XceError
from xce.resreq import Kind, Requirement, ResreqError, canonical, unhonoured
from xce.resreq.demand import primaries
from xce.resreq.names import BUILT_IN
from xce.resreq.outline import Accounting, Outline, Outliner
from xce.text import one_line, to_label

Reading = dict[str, Any]


def report(
    inputs: Sequence[str],
    read: Callable[[str], Reading],
    lines: Callable[[Reading], Iterator[str]],
    *,
    json: bool,
    headed: bool = False,
) -> int:
    readings = []
    for given in inputs:
        try:
            readings.append({"input": to_label(given), "ok": True, **read(given)})
        except (XceError, ResreqError) as error:
            readings.append({"input": to_label(given), "ok": False, "error": to_label(str(error))})
    if json:
        print(msgspec.json.encode(readings).decode())
    for place, reading in enumerate([] if json else readings):
        print("\n" * bool(place), end="", flush=True)
        if not reading["ok"]:
            print(f"{one_line(reading['input'])}: " * headed + reading["error"], file=sys.stderr)
        else:
            print("\n".join(map(one_line, lines(reading))))
    return int(not all(reading["ok"] for reading in readings))


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (XceError, ResreqError) as error:
        raise XceError(f"{place}: {error}") from None


def head(path: str | Path, limit: int) -> bytes:
    """One byte past the limit, so that the reader can tell that there is more."""
    try:
        with open(path, "rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise XceError(error.strerror) from None


def load_config(path: Path | None) -> Config | None:
    if path is None:
        return None
    from xce.worker.probe import probe_host  # slow to import

    with blaming(f"Cannot read the configuration {path}"):
        data = head(path, MAX_CONFIG_BYTES)
    return read_config(data, str(path), probe_host())


def outliner_for(cluster: Config | None) -> Outliner:
    if cluster is None:
        return Outliner()
    known = cluster.known_resources()
    return Outliner(lambda name: Accounting(known[name] is Kind.SHARED, cluster.default_scope(name)))


def requirement_reading(requirement: Requirement, tree: Outline, cluster: Config | None) -> Reading:
    notes = unhonoured(requirement)
    reserved = (usage.resource for part in primaries(requirement) for option in part.rusage for usage in option)
    if cluster is None and (own := [name for name in dict.fromkeys(reserved) if name not in BUILT_IN]):
        notes.append(f"Only --config can tell whether the cluster shares {', '.join(own)}; here each host has its own.")
    return {"canonical": canonical(requirement), "tree": tree, "notes": notes}
