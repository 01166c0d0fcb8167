"""Records which limits the kernel enforces on this host. The launcher saves it, and `xce doctor` reads it."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, json

from xce.worker.os import cgroups
from xce.worker.os.linux import read
from xce.worker.spool import LauncherFiles


class Enforcement(Struct, frozen=True):
    """The cgroup controllers that a launcher can use."""

    pid: int  # of the launcher
    tracking: str | None = None  # the version of cgroups
    memory: bool = False
    cpu: bool = False
    devices: bool = False
    confine_jobs: bool = False  # the setting
    has_gpus: bool = False  # known only with that setting

    @classmethod
    def of(cls, hierarchy: cgroups.Hierarchy | None) -> "Enforcement":
        if hierarchy is None:
            return cls(os.getpid())
        title = hierarchy.version.title
        return cls(os.getpid(), title, hierarchy.has_memory, hierarchy.cpu is not None, hierarchy.devices is not None)

    def save(self, layout: LauncherFiles) -> None:
        draft = _path(layout).with_suffix(".new")
        with suppress(OSError):  # a full disk must not stop the launcher
            draft.write_bytes(json.encode(self))
            draft.replace(_path(layout))


def of_running_launcher(home: Path) -> Enforcement | None:
    try:
        saved = json.decode(_path(LauncherFiles(home)).read_bytes(), type=Enforcement)
        return saved if read(f"/proc/{saved.pid}/comm") == b"xce-launcher\n" else None
    except (OSError, DecodeError):
        return None


def _path(layout: LauncherFiles) -> Path:
    return layout.folder / "enforcement.json"


if __name__ == "__main__":  # `xce doctor` runs this in a trial scope
    print(json.encode(Enforcement.of(cgroups.detect(f"doctor-{os.getpid()}", {os.getpid()}))).decode())
