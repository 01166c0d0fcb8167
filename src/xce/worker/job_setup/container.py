"""Builds the command line that starts a job's container, and the environment of the job's processes in it."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from xce.model.container import RUNTIME_FAILED, Container
from xce.worker.job_setup.failures import CannotStart
from xce.worker.job_setup.shell import find_program

COMMANDS_FOLDER = b"/.xce/bin"  # in the container

_SYSTEM_PATH = b"/usr/local/bin:/usr/bin:/bin"
# The image's own, which a folder of the host must not hide.
_SYSTEM_FOLDER = re.compile(rb"/|/(?:dev|opt|run|var|usr|usr/local)|(?:/usr(?:/local)?)?/(?:s?bin|lib\w*|etc)")
_VARIABLE = re.compile(rb"\$(?:(\w+)|\{(\w+)\})")
_SCHEDULER_VARIABLES = (b"LS_", b"LSB_", b"LSF", b"XCE_", b"CUDA_VISIBLE_DEVICES", b"OMPI_MCA_", b"PRTE_MCA_")
# What the runtime says about its own process. A job's job would apply the bind lists again.
_NOT_FROM_IMAGE = frozenset(b"PWD OLDPWD SHLVL TERM _ APPTAINER_BIND SINGULARITY_BIND".split())
_KEPT_WHEN_CLEAN = frozenset(b"PWD TERM USER LOGNAME".split())
# Apptainer's options that give a container its own process ids, and what else they stand for.
_WITHOUT_PID = dict.fromkeys((b"-p", b"--pid"), b"") | dict.fromkeys((b"-C", b"--containall"), b"--contain --ipc")
_WITHOUT_PID[b"--compat"] = b"--contain --ipc --no-eval --writable-tmpfs"
_APPTAINER_CLEAN_OPTIONS = frozenset(b"-e --cleanenv -C --containall --compat".split())


class Mount(NamedTuple):
    """A folder of the host, and where the container has it."""

    source: bytes
    target: bytes
    is_read_only: bool = False

    def as_option(self) -> bytes:
        fields = [b"type=bind", b"source=" + self.source, b"destination=" + self.target, *[b"ro"] * self.is_read_only]
        return b"--mount=" + b",".join(b'"%s"' % field.replace(b'"', b'""') for field in fields)  # it is CSV


def find_runtime(container: Container, variables: Mapping[bytes, bytes]) -> bytes:
    """The runtime's path. Apptainer and Singularity stand in for each other. Call it as the job's user."""
    search_path = _SYSTEM_PATH + b":" + variables[b"PATH"]
    names = [container.runtime]
    if "/" not in container.runtime and not container.is_podman:
        names += ["apptainer", "singularity"]
    for name in names:
        if path := find_program(os.fsencode(name), search_path):
            return path
    raise CannotStart(
        f"The container runtime {container.runtime} is not installed on this host.", exit_code=RUNTIME_FAILED
    )


def expand(option: str, variables: Mapping[bytes, bytes]) -> bytes:
    """Fill in an option's $NAME and ${NAME}. It stays one word, whatever the values hold."""
    return _VARIABLE.sub(lambda found: variables.get(found[1] or found[2], b""), os.fsencode(option))


def shared_folders(folders: Iterable[bytes]) -> list[bytes]:
    """The fewest folders that a container must share to reach these, also through links. Call it as the job's user."""
    paths = {
        form(folder) for folder in folders if os.path.isabs(folder) for form in (os.path.abspath, os.path.realpath)
    }
    shared: list[bytes] = []
    for path in sorted(paths):
        if os.path.isdir(path) and not _SYSTEM_FOLDER.fullmatch(path) and not is_below(path, shared):
            shared.append(path)
    return shared


def is_below(path: bytes, folders: Iterable[bytes]) -> bool:
    return any(path.startswith(folder + b"/") for folder in folders)


def runtime_argv(
    container: Container, name: str, options: Sequence[bytes], mounts: Iterable[Mount], gpus: bytes, uid: int
) -> list[bytes]:
    """The runtime's arguments up to the image. `options` are the site's, and `gpus` the job's ids, with commas.

    The container shares the host's process ids, and the runtime makes no cgroup, so that the shepherd tracks, limits
    and signals the job as it does any other.
    """
    binds = [mount.as_option() for mount in mounts if not _has_mount_at(mount.target, options)]
    if not container.is_podman:
        words = [b"exec", b"--cleanenv", *binds, *[b"--nv"] * bool(gpus), *[b"--userns"] * (uid != 0)]
        for option in options:
            words += _WITHOUT_PID[option].split() if option in _WITHOUT_PID else [option]
        return [*words, b"--", os.fsencode(container.image)]
    words = [b"--cgroup-manager=cgroupfs", b"run", b"--entrypoint=", b"--security-opt=label=disable", *binds]
    words += [b"--network=host"] * _option_names(options).isdisjoint((b"--net", b"--network"))
    words += [b"--device=nvidia.com/gpu=" + gpu for gpu in gpus.split(b",") if gpu]
    words += [*options, *[b"--userns=keep-id"] * (uid != 0)]
    words += [b"--env=NVIDIA_VISIBLE_DEVICES=void"]  # CUDA's images say `all`, which NVIDIA's older hook would obey
    words += b"--rm --interactive --tty=false --detach=false --pid=host --log-driver=none".split()
    return [*words, b"--name=" + name.encode(), b"--", os.fsencode(container.image)]


def runtime_environment(runtime: bytes, variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """The runtime's own environment: the job's, without the login session in which it was submitted."""
    # With a session bus Podman would move itself to a systemd scope, outside the job's cgroup.
    environment = {**variables, b"DBUS_SESSION_BUS_ADDRESS": b"disabled:"}
    environment[b"PATH"] += b":" + os.path.dirname(runtime)  # where conda puts the programs that Apptainer calls
    if not os.access(environment.get(b"XDG_RUNTIME_DIR", b""), os.W_OK, effective_ids=True):
        environment.pop(b"XDG_RUNTIME_DIR", None)
    return environment


def cleans_environment(container: Container, options: Sequence[bytes]) -> bool:
    """Whether the site's options keep the submitter's variables out."""
    return not container.is_podman and bool(_option_names(options) & _APPTAINER_CLEAN_OPTIONS)


def merged_environment(job: Mapping[bytes, bytes], image: Mapping[bytes, bytes], *, clean: bool) -> dict[bytes, bytes]:
    """The job's environment in its container. The image's variables win, except over the scheduler's."""
    own = {name: value for name, value in job.items() if name.startswith(_SCHEDULER_VARIABLES)}
    kept = {name: value for name, value in job.items() if not clean or name in _KEPT_WHEN_CLEAN}
    merged = kept | {name: value for name, value in image.items() if name not in _NOT_FROM_IMAGE} | own
    if image.get(b"LANG") == b"C" and b"LANG" in kept:  # Apptainer's default
        merged[b"LANG"] = kept[b"LANG"]
    for name, between in ((b"PATH", COMMANDS_FOLDER), (b"LD_LIBRARY_PATH", b"")):
        if parts := list(filter(None, (image.get(name), between, kept.get(name)))):
            merged[name] = b":".join(parts)
    return merged


def _option_names(options: Iterable[bytes]) -> set[bytes]:
    return {option.partition(b"=")[0] for option in options}


def _has_mount_at(target: bytes, options: Iterable[bytes]) -> bool:
    """Whether the site's options mount something there already, which Podman would refuse to do twice."""
    pattern = re.compile(rb"(?::|\b(?:dst|dest|destination|target)=)%s/?(?:[:,]|$)" % re.escape(target))
    return any(map(pattern.search, options))
