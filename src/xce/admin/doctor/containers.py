"""Checks that this machine can run the containers that the configuration names."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from xce.model.container import Container
from xce.worker.job_setup.container import find_runtime
from xce.worker.job_setup.failures import CannotStart

_MAX_USER_NAMESPACES = Path("/proc/sys/user/max_user_namespaces")
_FUSE = Path("/dev/fuse")


def container_problems(container: Container) -> Iterator[tuple[str, str]]:
    """What would keep it from starting here, and how to fix each."""
    try:
        find_runtime(container, {b"PATH": os.environb.get(b"PATH", b"")})
    except CannotStart:
        yield f"the runtime {container.runtime} is not installed", "Install it"
    with suppress(OSError):
        if _MAX_USER_NAMESPACES.read_text().strip() == "0":
            yield "users may not create user namespaces", "Raise the sysctl user.max_user_namespaces"
    for script in (option[1:] for option in container.options if option.startswith("@")):
        if not os.access(script, os.X_OK):
            yield f"the options script {script} is missing or not executable", "Install it"
    if container.is_podman:
        if not shutil.which("newuidmap"):
            yield "rootless Podman needs newuidmap", "Install the package uidmap or shadow-utils"
    elif os.path.isabs(container.image) and not container.lets_users_choose:
        if not os.path.exists(container.image):
            yield f"the image {container.image} does not exist", "Copy it here"
        elif os.path.isfile(container.image) and "--unsquash" not in container.options and not _all_may_use_fuse():
            yield f"users cannot mount {container.image} without access to {_FUSE}", "Add the option --unsquash"


def _all_may_use_fuse() -> bool:
    return _FUSE.exists() and _FUSE.stat().st_mode & 0o006 == 0o006
