"""Imports the CONTAINER key of a queue or an application profile."""

import re
import shlex

from xce.config import values as v
from xce.config.values import Table
from xce.import_lsf.settings import Record, Setting
from xce.resreq.errors import quote

_RUNTIMES = {"docker": "podman", "nvidia-docker": "podman"} | {
    name: name for name in ("podman", "singularity", "apptainer")
}
_WHOLE = re.compile(r"([\w-]+)\s*\[(.*)\]", re.DOTALL)
_PART = re.compile(r"""\s*(\w+)\s*\(((?:[^()"']|"[^"]*"|'[^']*'|\([^()]*\))*+)\)\s*""")
# Docker's options that take a value, and that XCE sets itself or that rootless Podman cannot follow.
_REPLACED = ("--user", "-u", "--name", "--cgroup-parent", "--gpus", "--runtime", "--pid", "--userns")


def read_container(record: Record, table: Table) -> None:
    if not (setting := record.take("CONTAINER")):
        return
    with setting.reading():
        try:
            table["container"] = _container(setting)
        except (ValueError, v.Invalid) as error:
            raise ValueError(f"{str(error).rstrip('.')}; its jobs would run outside any container") from None
    if "container" in table and (driver := record.take("EXEC_DRIVER")):
        driver.drop("XCE starts the container itself, as the job's user")


def _container(setting: Setting) -> Table:
    whole = _WHOLE.fullmatch(setting.text)
    if not whole or _PART.sub("", whole[2]).strip():
        raise ValueError("expected RUNTIME[image(NAME) options(...)]")
    kind, parts = whole[1].lower(), {name.lower(): text.strip() for name, text in _PART.findall(whole[2])}
    if kind not in _RUNTIMES:
        raise ValueError(f"XCE runs containers with Apptainer, Singularity or Podman, not {quote(whole[1])}")
    if len(image := shlex.split(parts.pop("image", ""))) != 1:
        raise ValueError("expected one image(NAME)")
    container: Table = {"runtime": _RUNTIMES[kind], "image": image[0]}
    options = shlex.split(parts.pop("options", ""))
    if container["runtime"] == "podman":
        options = _without_replaced(setting, options)
    container |= {"options": options} if options else {}
    v.container(container)
    if kind.endswith("docker"):
        setting.note_difference("its jobs run in rootless Podman, which must be installed on their hosts")
    for name in parts:
        setting.note_difference(f"{name}() is left out")
    return container


def _without_replaced(setting: Setting, options: list[str]) -> list[str]:
    kept, rest = [], iter(options)
    for option in rest:
        name, sign, _ = option.partition("=")
        if name in _REPLACED:
            setting.note_difference(f"{name} is left out: XCE decides that for each job")
            if not sign:
                next(rest, None)
        elif name != "--rm":
            kept.append(option)
    return kept
