"""The container that a job runs in, and the rules for an image that a user chooses."""

import os
import re

from msgspec import Struct
from msgspec.structs import replace

from xce.model.errors import XceError

RUNTIMES = ("apptainer", "podman", "singularity")
IMAGE_VARIABLE = "LSB_CONTAINER_IMAGE"
MAX_IMAGE = 1024  # characters
RUNTIME_FAILED = 125  # a job's exit code if its container does not start, as with Podman and Docker

_ENTRY = f"{IMAGE_VARIABLE}=".encode()
_USERS_PART = re.compile(rf"\$(?:{IMAGE_VARIABLE}\b|\{{{IMAGE_VARIABLE}(?::-([^}}]*))?\}})")


class Container(Struct, frozen=True, omit_defaults=True, gc=False):
    """A runtime, an image and the site's options for the runtime. It is stored by field name."""

    runtime: str  # one of RUNTIMES, or the path of one
    image: str
    options: tuple[str, ...] = ()  # one that starts with @ names a script that prints more

    def __str__(self) -> str:
        return f"{self.image}, run by {self.runtime}"

    @property
    def is_podman(self) -> bool:
        return os.path.basename(self.runtime) == "podman"

    @property
    def lets_users_choose(self) -> bool:
        return bool(_USERS_PART.search(self.image))

    def with_users_image(self, chosen: str) -> "Container":
        """Fill in `$LSB_CONTAINER_IMAGE` with the job's value of it. Raises XceError if that is missing or unfit."""

        def fill(part: re.Match[str]) -> str:
            if not chosen and not part[1]:
                raise XceError(f'The job needs a container image: add -env "all, {IMAGE_VARIABLE}=IMAGE"')
            if chosen.startswith("-") or "$" in chosen or not chosen.isprintable() or len(chosen) > MAX_IMAGE:
                raise XceError(f"{IMAGE_VARIABLE} is not the name of an image: {chosen[:80]!r}")
            if part[0] != self.image and ".." in chosen.split("/"):
                raise XceError(f"{IMAGE_VARIABLE} may not hold '..', since it is only a part of {self.image}")
            return chosen or part[1]

        return replace(self, image=_USERS_PART.sub(fill, self.image))


def image_in(environment: bytes) -> str:
    """The value of LSB_CONTAINER_IMAGE among NAME=value entries joined by NUL. It is cut if it is too long to use."""
    if _ENTRY not in environment:
        return ""
    value = (b"\0" + environment).partition(b"\0" + _ENTRY)[2].partition(b"\0")[0]
    return value.decode(errors="backslashreplace")[: MAX_IMAGE + 1]
