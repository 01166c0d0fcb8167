"""The job specification: what a user submits. Times are seconds and sizes are bytes.

Each job attribute is declared here, once, as a field. Its annotations (see `xce.model.attributes`) give its bsub
option, its name for an esub, its Python keyword and its rules for bmod. After a change, run
`python -m tools.reference`. The few options that set several fields, or that only steer bsub, are in
`xce.commands.submit.options`.

Whatever reaches the job's process is bytes, so that it arrives unchanged whatever its encoding.
These structs are stored by field name: add fields at the end, with defaults, and never rename one.
"""

from collections.abc import Collection
from hashlib import blake2b
from typing import Annotated, Any, Literal

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from xce.model.attributes import Argument, Bsub, Keyword, Rule, Value, read_attributes
from xce.model.container import Container
from xce.model.indices import Indices
from xce.model.sweep import Sweep

DEFAULT_PROJECT = "default"
DEFAULT_PRIORITY = 50
MAX_PRIORITY = 100
MAX_TASKS = 10_000_000
MAX_SCRIPT_BYTES = 16 * 2**20


class Request(Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """The attributes of a job that the scheduler reads. Jobs with equal requests form a request class."""

    user: Annotated[str, Rule.FIXED | Rule.NOT_COMPILED]
    queue: Annotated[
        str,
        Bsub("-q QUEUE", Value.QUEUE, "the queue; of several, the first that accepts the job", "LSB_SUB_QUEUE"),
        Keyword("queue", Argument.TEXT),
        Rule.AFTER_START,
    ] = ""  # empty until admission fills in the default
    project: Annotated[
        str,
        Bsub("-P PROJECT", Value.PROJECT, "the project", "LSB_SUB_PROJECT_NAME"),
        Keyword("project", Argument.TEXT),
        Rule.AFTER_START | Rule.NOT_COMPILED,
    ] = DEFAULT_PROJECT
    group: Annotated[
        str,
        Bsub("-G GROUP", Value.NAME, "the user group, for fair share and limits", "LSB_SUB_USER_GROUP"),
        Rule.AFTER_START | Rule.NOT_COMPILED,
    ] = ""
    tasks: Annotated[
        tuple[int, int] | None,
        Bsub("-n MIN[,MAX]", Value.TASKS, "the number of tasks"),
        Keyword("tasks", Argument.INTEGER),
    ] = None
    requirements: Annotated[
        tuple[str, ...],
        Bsub("-R REQUIREMENT", Value.REQUIREMENT, "resources; several -R merge", "LSB_SUB_RES_REQ"),
        Keyword("requirement", Argument.TEXT),
    ] = ()
    gpu: Annotated[
        str | None,
        Bsub("-gpu SPEC", Value.GPU, "GPUs, such as num=2:gmem=16G; - for one", "LSB_SUB4_GPU_REQ"),
        Keyword("gpus", Argument.GPU_COUNT),
    ] = None
    hosts: Annotated[
        tuple[str, ...], Bsub("-m HOSTS", Value.HOSTS, "run only on these hosts or host groups", "LSB_SUB_HOSTS")
    ] = ()
    host_count: Annotated[int | None, Bsub("-nnodes N", Value.HOST_COUNT, "the number of hosts")] = None
    exclusive: Annotated[bool, Bsub("-x", Value.FLAG, "have each host to itself", "LSB_SUB_EXCLUSIVE")] = False
    run_limit: Annotated[
        int | None,
        Bsub("-W [H:]M", Value.RUN_LIMIT, "end the job after it has run this long", "LSB_SUB_RLIMIT_RUN"),
        Keyword("run_limit", Argument.SECONDS),
        Rule.AFTER_START | Rule.NOT_COMPILED,
    ] = None
    run_estimate: Annotated[
        int | None,
        Bsub("-We [H:]M", Value.DURATION, "the expected run time, for backfill", "LSB_SUB3_RUNTIME_ESTIMATION"),
        Rule.AFTER_START | Rule.NOT_COMPILED,
    ] = None
    mem_limit: Annotated[
        int | None,
        Bsub("-M SIZE", Value.MEM_LIMIT, "end the job above this much memory", "LSB_SUB_RLIMIT_RSS"),
        Keyword("mem_limit", Argument.SIZE),
        Rule.AFTER_START | Rule.NOT_COMPILED,
    ] = None
    priority: Annotated[
        int,
        Bsub("-sp 1-100", Value.PRIORITY, "priority within the queue; 50 by default", "LSB_SUB2_JOB_PRIORITY"),
        Rule.AFTER_START | Rule.NOT_COMPILED,
    ] = DEFAULT_PRIORITY
    origin: str = ""  # the submission host, filled in only where a requirement says `local`
    avoided_hosts: tuple[str, ...] = ()  # where its pre-execution command failed; they rank last
    excluded_hosts: tuple[str, ...] = ()  # where it exited with an EXCLUDE() code of -Q
    application: Annotated[
        str,
        Bsub("-app PROFILE", Value.NAME, "the application profile; ignored while the cluster has none", "LSB_SUB3_APP"),
        Keyword("application", Argument.TEXT),
    ] = ""
    advance_reservation: Annotated[
        str,
        Bsub("-U RESERVATION", Value.NAME, "run in this advance reservation", "LSB_SUB2_USE_RSV"),
        Keyword("reservation", Argument.TEXT),
        Rule.AFTER_START,
    ] = ""
    mem_reservation: int | None = None  # set by right-sizing while it is eligible: what its smallest run reserves
    new_option: str = ""  # set at admission: an option that a host of XCE 0.1.0 would ignore


class Program(Struct, frozen=True, omit_defaults=True, gc=False):
    """The attributes of a job that the execution host reads: its command, files, environment and process limits.

    Paths may hold %J and %I, and relative ones start from the job's directory.
    """

    command: bytes  # shell text; for a script, a short form of it to show
    submit_dir: bytes = b"/"
    environment: bytes | None = None  # digest of NAME=value entries joined by NUL
    script: bytes | None = None  # digest of a spooled script, which then runs in place of the command
    arguments: tuple[bytes, ...] = ()  # the script's
    umask: int = 0o022
    cwd: Annotated[
        bytes | None, Bsub("-cwd DIR", Value.PATH, "run in DIR", "LSB_SUB3_CWD"), Keyword("cwd", Argument.PATH)
    ] = None
    stdin: bytes | None = None
    stdout: Annotated[bytes | None, Keyword("stdout", Argument.PATH, like="-o")] = None  # None: kept in the spool
    stderr: Annotated[bytes | None, Keyword("stderr", Argument.PATH, like="-e")] = None  # None: joins stdout
    overwrite_stdout: bool = False
    overwrite_stderr: bool = False
    outdir: Annotated[bytes | None, Bsub("-outdir DIR", Value.PATH, "the job's output directory")] = None
    interactive: Annotated[Literal["pipe", "terminal"] | None, Rule.FIXED] = None
    login_shell: bytes | None = None
    pre_exec: Annotated[
        bytes | None, Bsub("-E COMMAND", Value.COMMAND, "run COMMAND before the job", "LSB_SUB_PRE_EXEC")
    ] = None
    post_exec: Annotated[
        bytes | None, Bsub("-Ep COMMAND", Value.COMMAND, "run COMMAND after the job", "LSB_SUB3_POST_EXEC")
    ] = None
    cpu_limit: Annotated[
        int | None,
        Bsub("-c [H:]M", Value.DURATION, "end the job after this much CPU time", "LSB_SUB_RLIMIT_CPU"),
        Rule.ADMIN_MAY_CHANGE,
    ] = None
    warning: Annotated[tuple[int, int] | None, Rule.ADMIN_MAY_CHANGE] = None  # (signal, seconds before the run limit)
    core_limit: Annotated[
        int | None,
        Bsub("-C SIZE", Value.SIZE, "each process's core file size limit", "LSB_SUB_RLIMIT_CORE"),
        Rule.ADMIN_MAY_CHANGE,
    ] = None
    data_limit: Annotated[
        int | None,
        Bsub("-D SIZE", Value.SIZE_KB, "each process's data size limit; a bare size is KB", "LSB_SUB_RLIMIT_DATA"),
        Rule.ADMIN_MAY_CHANGE,
    ] = None
    file_limit: Annotated[
        int | None,
        Bsub("-F SIZE", Value.SIZE_KB, "each process's file size limit; a bare size is KB", "LSB_SUB_RLIMIT_FSIZE"),
        Rule.ADMIN_MAY_CHANGE,
    ] = None
    stack_limit: Annotated[
        int | None,
        Bsub("-S SIZE", Value.SIZE, "each process's stack size limit", "LSB_SUB_RLIMIT_STACK"),
        Rule.ADMIN_MAY_CHANGE,
    ] = None
    swap_limit: Annotated[
        int | None,
        Bsub(
            "-v SIZE", Value.SIZE, "end the job above this much memory and swap, added to any -M", "LSB_SUB_RLIMIT_SWAP"
        ),
        Rule.ADMIN_MAY_CHANGE,
    ] = None
    process_limit: Annotated[
        int | None,
        Bsub("-p N", Value.COUNT, "end the job above this many processes", "LSB_SUB_RLIMIT_PROCESS"),
        Rule.ADMIN_MAY_CHANGE,
    ] = None
    thread_limit: Annotated[
        int | None,
        Bsub("-T N", Value.COUNT, "end the job above this many threads", "LSB_SUB_RLIMIT_THREAD"),
        Rule.ADMIN_MAY_CHANGE,
    ] = None
    user_limits: tuple[tuple[str, int], ...] = ()  # -ul: the submitter's soft limits, as ("NOFILE", 1024); -1: none
    login_environment: bool = False  # -L without -env: the submitter's variables are not passed on
    mail_report: Annotated[bool, Rule.AFTER_START | Rule.ADMIN_MAY_CHANGE] = False  # -N: no report in the output file
    echo_output: Annotated[
        bool, Bsub("-tty", Value.FLAG, "show an interactive job's output even with -o or -e"), Rule.FIXED
    ] = False
    script_path: bytes | None = None  # the script's file, which runs instead of the copy while it is unchanged
    argument_text: bytes | None = None  # shell text that replaces `arguments`, if some are meant for the shell
    wait_for_background: bool = False  # the shell waits for the background commands of the command text
    input_copy: bytes | None = None  # -is: what `stdin` held at submission
    file_copies: Annotated[
        tuple[tuple[bytes, str, bytes], ...],
        Bsub("-f COPY", Value.FILE_COPY, "copy a file before (LOCAL > REMOTE) or after (LOCAL < REMOTE) the job"),
    ] = ()  # each is the local file, the operator and the remote file
    container: Annotated[Container | None, Rule.FIXED] = None  # its profile's or its queue's, filled in at its start
    chosen_image: Annotated[str, Rule.FIXED] = ""  # LSB_CONTAINER_IMAGE in its environment


class JobSpec(Struct, frozen=True, omit_defaults=True, gc=False):
    """A whole job specification: its request, its program, and the attributes that the controller reads."""

    request: Request
    program: Program
    # Without the array's indices. If it is empty, listings show the command.
    name: Annotated[str, Keyword("name", Argument.JOB_NAME, like="-J"), Rule.AFTER_START] = ""
    array: Annotated[Indices | None, Keyword("array", Argument.INDICES, like="-J"), Rule.FIXED] = None
    array_limit: Annotated[int | None, Rule.AFTER_START] = None  # elements, or a sweep's chunks, that may run at once
    from_host: str = ""
    dependency: Annotated[
        str | None,
        Bsub("-w CONDITION", Value.DEPENDENCY, "wait for other jobs: done(7) && ended(prep)", "LSB_SUB_DEPEND_COND"),
        Keyword("after", Argument.JOBS),
    ] = None
    end_if_orphaned: Annotated[bool, Bsub("-ti", Value.FLAG, "end the job if its dependency can never be met")] = False
    hold: Annotated[
        bool,
        Bsub("-H", Value.FLAG, "hold the job until bresume", "LSB_SUB_HOLD"),
        Keyword("hold", Argument.FLAG),
        Rule.FIXED,
    ] = False
    begin: Annotated[
        float | None,
        Bsub("-b TIME", Value.TIME, "start no earlier than [[[year:]month:]day:]hour:minute", "LSB_SUB_BEGIN_TIME"),
    ] = None
    deadline: Annotated[
        float | None, Bsub("-t TIME", Value.TIME, "end the job at this time", "LSB_SUB_TERM_TIME"), Rule.AFTER_START
    ] = None
    rerunnable: Annotated[
        bool | None,
        Bsub("-r", Value.FLAG, "run the job again if its host fails", "LSB_SUB_RERUNNABLE"),
        Rule.AFTER_START,
    ] = None  # False after -rn, which overrides the profile and the queue
    requeue_exit_values: Annotated[
        str,
        Bsub(
            "-Q CODES",
            Value.EXIT_CODES,
            "run the job again after these exit codes: all ~1 EXCLUDE(9)",
            "LSB_SUB3_JOB_REQUEUE",
        ),
        Rule.AFTER_START,
    ] = ""  # replaces the `requeue_exit_codes` of its profile or queue
    job_group: Annotated[
        str, Bsub("-g /GROUP", Value.JOB_GROUP, "the job group", "LSB_SUB2_JOB_GROUP"), Rule.AFTER_START
    ] = ""
    description: Annotated[
        str, Bsub("-Jd TEXT", Value.TEXT, "describe the job", "LSB_SUB_JOB_DESCRIPTION"), Rule.AFTER_START
    ] = ""
    notify: Annotated[
        tuple[Literal["start", "end", "failure"], ...],
        Bsub("-notify STATES", Value.NOTIFY_EVENTS, "notify on start, done or exit"),
        Rule.AFTER_START,
    ] = ()
    notify_address: Annotated[
        str, Bsub("-u ADDRESS", Value.NAME, "whom to notify", "LSB_SUB_MAIL_USER"), Rule.AFTER_START | Rule.OWNER_ONLY
    ] = ""
    ignored: Annotated[tuple[str, ...], Rule.AFTER_START] = ()  # options that were accepted and have no effect
    sweep: Sweep | None = None
    inherited: tuple[str, ...] = ()  # the attributes that its profile or queue filled in: see `inherited_entry`
    window_signal: Annotated[
        int | None,
        Bsub("-s SIGNAL", Value.SIGNAL, "signal, not suspend, when the run window closes"),
        Rule.AFTER_START,
    ] = None
    pending_limit: Annotated[
        int | None, Bsub("-ptl [H:]M", Value.DURATION, "a pending time limit, which is only shown"), Rule.AFTER_START
    ] = None
    eligible_pending_limit: Annotated[
        int | None, Bsub("-eptl [H:]M", Value.DURATION, "as -ptl, for eligible pending time"), Rule.AFTER_START
    ] = None
    esubs: Annotated[tuple[str, ...], Rule.FIXED] = ()  # the NAME of each esub.NAME that ran; "esub": the plain one
    keep_mem: Annotated[
        bool,
        Bsub("-keepmem", Value.FLAG, "reserve all the memory asked for, whatever similar jobs used"),
        Keyword("keep_mem", Argument.FLAG),
    ] = False

    def value_of(self, name: str) -> Any:
        """An attribute of the spec, its request or its program."""
        struct = ATTRIBUTES[name].struct
        return getattr(self.request if struct is Request else self.program if struct is Program else self, name)

    def with_values(self, **values: Any) -> "JobSpec":
        """A copy with new values for attributes of the spec, its request or its program."""
        own: dict[type, dict[str, Any]] = {Request: {}, Program: {}, JobSpec: {}}
        for name, value in values.items():
            own[ATTRIBUTES[name].struct][name] = value
        request = replace(self.request, **own[Request]) if own[Request] else self.request
        program = replace(self.program, **own[Program]) if own[Program] else self.program
        return replace(self, request=request, program=program, **own[JobSpec])

    def sources(self) -> dict[str, str]:
        """Where each inherited attribute came from, such as "queue short"."""
        entries = (entry.partition(":") for entry in self.inherited)
        return {name: source or f"queue {self.request.queue}" for name, _, source in entries}

    def as_submitted(self, only: Collection[str] | None = None) -> "JobSpec":
        """The spec without what its profile and queue filled in, or `only` without those of these attributes."""
        if not self.inherited:
            return self
        reset = {name: ATTRIBUTES[name].default for name in self.sources() if only is None or name in only}
        return self.with_own_values(**reset)

    def with_own_values(self, **values: Any) -> "JobSpec":
        """As `with_values`, and none of these attributes counts as inherited any longer."""
        kept = tuple(entry for entry in self.inherited if entry.partition(":")[0] not in values)
        return self.with_values(inherited=kept, **values)


def inherited_entry(name: str, source: str) -> str:
    """An entry of `JobSpec.inherited`: NAME:SOURCE, or the bare name for a request's attribute from its own queue."""
    is_bare = source.startswith("queue ") and ATTRIBUTES[name].struct is Request
    return name if is_bare else f"{name}:{source}"


ATTRIBUTES = read_attributes(Request, Program, JobSpec)
KEYWORDS = {each.keyword.name: each for each in ATTRIBUTES.values() if each.keyword}

# The fields that bmod may never change, may change after the start, and may change only for the job's owner.
FIXED_FIELDS = frozenset(name for name, each in ATTRIBUTES.items() if Rule.FIXED in each.rules)
CHANGEABLE_AFTER_START = frozenset(name for name, each in ATTRIBUTES.items() if Rule.AFTER_START in each.rules)
OWNER_ONLY_FIELDS = frozenset(
    name
    for name, each in ATTRIBUTES.items()
    if Rule.OWNER_ONLY in each.rules or (each.struct is Program and Rule.ADMIN_MAY_CHANGE not in each.rules)
)
# The fields of a request that the scheduler's compiler reads, and that key its cache.
COMPILED_FIELDS = tuple(name for name in Request.__struct_fields__ if Rule.NOT_COMPILED not in ATTRIBUTES[name].rules)


def digest(content: bytes) -> bytes:
    """The key under which a script or an environment is stored once."""
    return blake2b(content, digest_size=20).digest()


_MAX_INTERNED = 65_536


class SpecInterner:
    """Saves memory by sharing equal parts of job specifications between jobs."""

    def __init__(self) -> None:
        self._values: dict[Any, Any] = {}

    def share(self, spec: JobSpec) -> None:
        """Replace the parts that usually recur with the equal objects of earlier jobs."""
        if len(self._values) > _MAX_INTERNED:
            self._values.clear()
        intern, program = self._values.setdefault, spec.program
        force_setattr(spec, "request", intern(spec.request, spec.request))
        force_setattr(program, "submit_dir", intern(program.submit_dir, program.submit_dir))
        if spec.from_host:
            force_setattr(spec, "from_host", intern(spec.from_host, spec.from_host))
        if spec.inherited:
            force_setattr(spec, "inherited", intern(spec.inherited, spec.inherited))
        if program.environment:
            force_setattr(program, "environment", intern(program.environment, program.environment))
        if program.stdout:
            force_setattr(program, "stdout", intern(program.stdout, program.stdout))
        if program.script:
            force_setattr(program, "script", intern(program.script, program.script))
