"""The pipeline that every new job passes through: from bsub, bsub -pack, the Python API or a sweep.

1. Parse. Each front end turns its input into a `Submission`: `BsubParser`, `xce.server.rpc.submit` for the Python API,
   and `xce.server.rpc.sweeps`.
2. Site hooks. The site's esubs, if it has any, change or reject it (`xce.commands.esub.hooks`). `prepare` then checks
   that it can be stored.
3. Defaults, and 4. admission. `admit` hands it to the controller, which fills in the queue and the queue's limits,
   checks the job against them, and records it (`xce.core.jobs.admission`).

The steps are separate so that a caller can prepare many jobs before it admits any, and can retry an admission.
"""

import shlex
from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct, msgpack

from xce.commands.effects import Call
from xce.commands.submit.command_words import ends_in_background
from xce.commands.submit.script import Script
from xce.commands.submit.spec_builder import SpecBuilder
from xce.model.container import image_in
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.spec import JobSpec, Program, Request
from xce.util.text import to_bytes, to_label

MAX_COMMAND_BYTES = 2**17 - 1  # the kernel's limit for the one argument of `sh -c`


class Submission(Struct, frozen=True, gc=False):
    """A parsed job that has not been admitted yet."""

    spec: JobSpec  # without the queue's defaults
    contents: Mapping[bytes, bytes]  # the script, environment or sweep items that the spec refers to, by key
    key: str | None = None  # the same in a client's retries, so that the job is submitted only once


class JobAcceptor(Protocol):
    """The controller, or a command's view of it."""

    def submit(self, spec: JobSpec, contents: Mapping[bytes, bytes], key: str | None = None) -> Job: ...


def prepare(submission: Submission) -> Submission:
    """Check that the submission can be stored."""
    check_storable(submission.spec)
    return submission


def admit(controller: JobAcceptor, prepared: Submission) -> Job:
    """Have the controller apply the defaults, check the job and record it."""
    spec = prepared.spec
    if image := image_in(prepared.contents.get(spec.program.environment or b"", b"")):
        spec = spec.with_values(chosen_image=image)
    return controller.submit(spec, prepared.contents, prepared.key)


def check_storable(spec: JobSpec) -> None:
    """Reject a spec that cannot be encoded, before it can fail a commit that other jobs share."""
    try:
        msgpack.encode(spec)
    except UnicodeEncodeError:
        raise XceError("Names and descriptions must be UTF-8") from None
    except OverflowError:
        raise XceError("A number is too large") from None


def check_command_size(command: bytes) -> None:
    if len(command) > MAX_COMMAND_BYTES:
        raise XceError(f"A command may have {MAX_COMMAND_BYTES:,} bytes; put a longer one in a script")


def build_spec(
    call: Call,
    builder: SpecBuilder,
    argv: list[str],
    script: Script | None,
    environment: bytes,
    text: str | None = None,
) -> JobSpec:
    """The spec of a job that runs `argv`: a command, or the name and arguments of `script`.

    One word is shell text. Several are passed on literally, unless `text` gives the shell text for them.
    `environment` is a digest.
    """
    if text is None:
        text = argv[0] if len(argv) == 1 else shlex.join(argv)
    command = script.summary() if script and not argv else to_bytes(text)
    if not command.strip():
        raise XceError("No command is specified")
    check_command_size(command)
    program = Program(
        command,
        submit_dir=to_bytes(call.cwd),
        environment=environment,
        script=script.digest if script else None,
        arguments=tuple(map(to_bytes, argv[1:])) if script else (),
        umask=call.umask,
        # LSF runs a script as a child of the shell that waits, so it does not wait for a script's background commands.
        wait_for_background=not script and (builder.strict or ends_in_background(command)),
    )
    return builder.apply(JobSpec(Request(call.user), program, from_host=to_label(call.host)))
