"""The container that a job runs in, and the rules for an image that a user chooses."""

import os
import re

from msgspec import Struct
from msgspec.structs import replace

from xce.model.errors import XceError

RUNTIMES = ("apptainer", "podman", "singularity")
IMAGE_VARIABLE = "LSB_CONTAINER_IMAGE"
MAX_IMAGE = 1024  # characters

_USERS_PART = re.compile(rf"\$(?:{IMAGE_VARIABLE}\b|\{{{IMAGE_VARIABLE}(?::-([^}}]*))?\}})")


class Container(Struct, frozen=True, omit_defaults=True, gc=False):
    """A runtime, an image and the site's options for the runtime. It is stored by field name."""

    runtime: str  # one of RUNTIMES, or the path of one
    image: str
    options: tuple[str, ...] = ()  # one that starts with @ names a script that prints more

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
            if chosen.startswith("-") or not chosen.isprintable() or len(chosen) > MAX_IMAGE:
                raise XceError(f"{IMAGE_VARIABLE} is not the name of an image: {chosen[:80]!r}")
            if part[0] != self.image and ".." in chosen.split("/"):
                raise XceError(f"{IMAGE_VARIABLE} may not hold '..', since it is only a part of {self.image}")
            return chosen or part[1]

        return replace(self, image=_USERS_PART.sub(fill, self.image))
