"""What a user submits. Times are seconds and sizes are bytes.

Whatever reaches the job's process is bytes, so that it arrives unchanged whatever its encoding.
These structures are stored by field name: add fields with defaults, and never rename one.

Jobs that are submitted together are alike in most things, which a long queue should hold only once.
"""

from hashlib import blake2b
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from xce.model.indices import Indices
from xce.model.sweep import Sweep

DEFAULT_PROJECT = "default"
DEFAULT_PRIORITY = 50
MAX_PRIORITY = 100
MAX_TASKS = 10_000_000
MAX_SCRIPT_BYTES = 16 * 2**20


class Request(Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """All that the scheduler knows of a job. Jobs with equal requests form a request class."""

    user: str
    queue: str = ""  # empty until admission fills in the default
    project: str = DEFAULT_PROJECT
    group: str = ""  # -G
    tasks: tuple[int, int] | None = None  # -n min,max
    requirements: tuple[str, ...] = ()  # each -R, as written
    gpu: str | None = None  # -gpu, as written
    hosts: tuple[str, ...] = ()  # -m: hosts or host groups
    host_count: int | None = None  # -nnodes
    exclusive: bool = False
    run_limit: int | None = None
    run_estimate: int | None = None
    mem_limit: int | None = None
    priority: int = DEFAULT_PRIORITY
    origin: str = ""  # the submission host, filled in only where a requirement says `local`
    avoided_hosts: tuple[str, ...] = ()  # where its pre-execution command failed; they rank last
    excluded_hosts: tuple[str, ...] = ()  # where it exited with an EXCLUDE() code of -Q


class Program(Struct, frozen=True, omit_defaults=True, gc=False):
    """What the worker runs. Paths may hold %J and %I; relative ones start from the job's directory."""

    command: bytes  # shell text; for a script, a short form of it to show
    submit_dir: bytes = b"/"
    environment: bytes | None = None  # digest of NAME=value entries joined by NUL
    script: bytes | None = None  # digest of a spooled script, which then runs in place of the command
    arguments: tuple[bytes, ...] = ()  # the script's
    umask: int = 0o022
    cwd: bytes | None = None  # relative to submit_dir
    stdin: bytes | None = None
    stdout: bytes | None = None  # None: kept in the spool
    stderr: bytes | None = None  # None: joins stdout
    overwrite_stdout: bool = False
    overwrite_stderr: bool = False
    outdir: bytes | None = None
    interactive: Literal["pipe", "terminal"] | None = None
    login_shell: bytes | None = None
    pre_exec: bytes | None = None
    post_exec: bytes | None = None
    cpu_limit: int | None = None
    warning: tuple[int, int] | None = None  # (signal, seconds before the run limit)
    core_limit: int | None = None  # this and the next three are soft limits of each process
    data_limit: int | None = None
    file_limit: int | None = None
    stack_limit: int | None = None
    swap_limit: int | None = None  # this and the next two limit the whole job
    process_limit: int | None = None
    thread_limit: int | None = None
    user_limits: tuple[tuple[str, int], ...] = ()  # -ul: the submitter's soft limits, as ("NOFILE", 1024); -1: none
    login_environment: bool = False  # -L without -env: the submitter's variables are not passed on
    mail_report: bool = False  # -N: the job report is left out of the output file
    echo_output: bool = False  # -tty: an interactive job's output goes to its client as well as to its files
    script_path: bytes | None = None  # the script's file, which runs instead of the copy while it is unchanged
    argument_text: bytes | None = None  # shell text that replaces `arguments`, if some are meant for the shell
    wait_for_background: bool = False  # the shell waits for the background commands of the command text
    input_copy: bytes | None = None  # -is: what `stdin` held at submission
    file_copies: tuple[tuple[bytes, str, bytes], ...] = ()  # each -f: the local file, the operator, the remote file


class JobSpec(Struct, frozen=True, omit_defaults=True, gc=False):
    request: Request
    program: Program
    name: str = ""  # without the array's indices; empty: the command stands for it
    array: Indices | None = None
    array_limit: int | None = None  # elements, or a sweep's leases, that may run at once
    from_host: str = ""
    dependency: str | None = None  # -w, as written
    end_if_orphaned: bool = False  # -ti
    hold: bool = False
    begin: float | None = None
    deadline: float | None = None
    rerunnable: bool = False
    requeue_exit_values: str = ""  # -Q; it replaces the queue's `requeue_exit_codes`
    job_group: str = ""  # -g
    description: str = ""
    notify: tuple[Literal["start", "end", "failure"], ...] = ()
    notify_address: str = ""
    ignored: tuple[str, ...] = ()  # options that were accepted and have no effect
    sweep: Sweep | None = None
    inherited: tuple[str, ...] = ()  # the request's limits that its queue filled in
    window_signal: int | None = None  # -s: sent when the queue's run window closes, instead of suspending the job
    pending_limit: int | None = None  # -ptl; as in LSF, this and -eptl are only shown
    eligible_pending_limit: int | None = None

    def as_submitted(self) -> "JobSpec":
        """Without the limits that its queue filled in, so that another queue can give its own."""
        if not self.inherited:
            return self
        return replace(self, request=replace(self.request, **dict.fromkeys(self.inherited)), inherited=())


def digest(content: bytes) -> bytes:
    """The name under which a script or an environment is stored once."""
    return blake2b(content, digest_size=20).digest()


_REMEMBERED = 65_536


class SpecInterner:
    def __init__(self) -> None:
        self._values: dict[Any, Any] = {}

    def share(self, spec: JobSpec) -> None:
        """Swap the parts that usually recur for equal ones of earlier jobs, which changes nothing but memory."""
        if len(self._values) > _REMEMBERED:
            self._values.clear()
        first, program = self._values.setdefault, spec.program
        force_setattr(spec, "request", first(spec.request, spec.request))
        force_setattr(spec, "from_host", first(spec.from_host, spec.from_host))
        force_setattr(spec, "inherited", first(spec.inherited, spec.inherited))
        force_setattr(program, "submit_dir", first(program.submit_dir, program.submit_dir))
        force_setattr(program, "environment", first(program.environment, program.environment))
        if program.stdout:
            force_setattr(program, "stdout", first(program.stdout, program.stdout))
        if program.script:
            force_setattr(program, "script", first(program.script, program.script))
