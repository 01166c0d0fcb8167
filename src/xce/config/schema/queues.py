"""The keys of queues and application profiles."""

from typing import Annotated, Literal

from msgspec import Struct

from xce.config import values as v
from xce.config.keys import Key, Ref
from xce.model.container import Container

PreemptAction = Literal["suspend", "requeue"]
TerminateCause = Literal["preempt", "window"]
RightSize = Literal["off", "advise", "apply"]


class JobSettings(Struct, frozen=True, kw_only=True):
    """The keys that queues and application profiles share. `xce.config.resolver` merges them into a job.

    The requirement, the run, memory and task limits and the requeue keys are declared in each subclass instead. Most
    differ in default or meaning, and here they would lose their places among the arguments of `xce.plugins.Queue`.
    """

    job_starter: Annotated[str | None, Key(v.command)] = None
    """A shell command that starts each job. The job's command replaces `%USRCMD` in it, or else is appended."""
    pre_exec: Annotated[str | None, Key(v.command)] = None
    """A shell command that runs before each job. If it fails, the job waits and tries again."""
    post_exec: Annotated[str | None, Key(v.command)] = None
    """A shell command that runs after each job, however it ended."""
    suspend_control: Annotated[str | None, Key(v.signal_or_command, '`"SIGSTOP"`')] = None
    """The signal or shell command that suspends a job."""
    resume_control: Annotated[str | None, Key(v.signal_or_command, '`"SIGCONT"`')] = None
    """The signal or shell command that resumes a job."""
    terminate_control: Annotated[str | None, Key(v.signal_or_command, '`"SIGINT"`')] = None
    """The signal or shell command that ends a job. TERM and KILL follow while processes remain."""
    hook_time_limit: Annotated[int | None, Key(v.whole_seconds, '`"1h"`; for a control `"1m"`')] = None
    """How long this table's `pre_exec`, `post_exec` and control commands may each run."""
    rerunnable: Annotated[bool | None, Key(v.flag, "`false`")] = None
    """For batch jobs without `-r` or `-rn`: whether they run again if their host fails."""
    default_cpu_limit: Annotated[int | None, Key(v.whole_seconds, "the maximum")] = None
    """For jobs without `-c`."""
    max_cpu_limit: Annotated[int | None, Key(v.whole_seconds)] = None
    """A larger `-c` is refused."""
    default_stack_limit: Annotated[int | None, Key(v.positive(v.size), "the maximum")] = None
    """For jobs without `-S`."""
    max_stack_limit: Annotated[int | None, Key(v.positive(v.size))] = None
    """A larger `-S` is refused."""
    default_core_limit: Annotated[int | None, Key(v.size, "the maximum")] = None
    """For jobs without `-C`."""
    max_core_limit: Annotated[int | None, Key(v.size)] = None
    """A larger `-C` is refused."""
    min_tasks: Annotated[int | None, Key(v.whole(1))] = None
    """A smaller `-n` is refused; a range is cut to it."""
    default_tasks: Annotated[int | None, Key(v.whole(1), "the minimum, or 1")] = None
    """For jobs without `-n`."""
    container: Annotated[Container | None, Key(v.container)] = None
    """The [container](../admin/applications.md#containers) of its jobs, perhaps with `options`:
    `{ runtime = "apptainer", image = "/images/sim.sif" }`."""


class Queue(JobSettings, frozen=True):
    """A queue: `[queues.NAME]`. Windows are [start, end) in seconds since Monday 00:00, local time."""

    name: str
    priority: Annotated[int, Key(v.priority)] = 30
    """Higher queues are served first."""
    description: Annotated[str, Key(v.text)] = ""
    """Shown by `bqueues -l`."""
    open: Annotated[bool, Key(v.flag)] = True
    """Takes submissions."""
    active: Annotated[bool, Key(v.flag)] = True
    """Starts jobs."""
    requirement: Annotated[str, Key(Ref.REQUIREMENT)] = ""
    """[Merged](requirements.md#merging) into each job's. Its `rusage` is a default, not a ceiling."""
    picker: Annotated[str | None, Key(v.name, "the cluster's")] = None
    """The sort order of its jobs."""
    accept_interval: Annotated[float, Key(v.duration)] = 0
    """The least time between two of its starts on one host."""
    scheduling_delay: Annotated[float, Key(v.duration)] = 0
    """How long a new job waits before it is considered."""
    users: Annotated[tuple[str, ...], Key(v.names, "all")] = ()
    """Users and groups who may submit."""
    except_users: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Users and groups among `users` who may not submit."""
    hosts: Annotated[tuple[str, ...], Key(Ref.HOSTS, "all")] = ()
    """Where its jobs may run."""
    run_windows: Annotated[tuple[tuple[int, int], ...], Key(v.windows, "always")] = ()
    """When jobs run. Running jobs are suspended while all are closed, unless they have `bsub -s`."""
    exclusive: Annotated[bool, Key(v.flag)] = True
    """Whether jobs may use `-x` and `cu[excl]`."""
    default_run_limit: Annotated[int | None, Key(v.whole_seconds, "the maximum")] = None
    """For jobs without `-W`."""
    max_run_limit: Annotated[int | None, Key(v.whole_seconds)] = None
    """A larger `-W` is refused."""
    default_mem_limit: Annotated[int | None, Key(v.positive(v.size), "the maximum")] = None
    """For jobs without `-M`."""
    max_mem_limit: Annotated[int | None, Key(v.positive(v.size))] = None
    """A larger `-M` is refused."""
    max_tasks: Annotated[int | None, Key(v.whole(1))] = None
    """A larger `-n` is refused; a range is cut to it."""
    preempts: Annotated[tuple[str, ...], Key(Ref.QUEUES)] = ()
    """Queues of lower priority whose jobs this one's may preempt."""
    when_preempted: Annotated[PreemptAction, Key(v.choice("action", PreemptAction))] = "suspend"
    """What happens to this queue's jobs when they are preempted."""
    requeue_exit_codes: Annotated[tuple[int, ...], Key(v.exit_codes)] = ()
    """Exit codes after which a job runs again."""
    max_requeues: Annotated[int, Key(v.whole())] = 5
    """Automatic reruns of one job. Under `strict_lsf` there is no default limit, and a job that reaches one is held."""
    memory_retry: Annotated[float | None, Key(v.real)] = None
    """After a memory kill, run again with this many times the memory, up to `max_mem_limit`."""
    shares: Annotated[dict[str, float], Key(Ref.SHARE_ASSIGNMENTS, "the cluster's")] = {}
    """[Share assignments](../admin/fair-share.md#share-assignments) for this queue. They imply `picker =
    "fairshare"`."""
    dispatch_windows: Annotated[tuple[tuple[int, int], ...], Key(v.windows, "always")] = ()
    """When jobs start. Running jobs go on while all are closed."""
    exclusive_requeue_codes: Annotated[tuple[int, ...], Key(v.exit_codes)] = ()
    """Exit codes after which a job runs again on another host, as LSF's `EXCLUDE()`. A parallel job may get the same
    hosts."""
    admins: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Users and groups who may open, close, activate and inactivate it, and control every job in it."""
    terminate_when: Annotated[tuple[TerminateCause, ...], Key(v.many(v.choice("cause", TerminateCause)))] = ()
    """End its jobs, instead of suspending or requeuing them, when they are preempted or its run window closes."""
    right_size: Annotated[RightSize | None, Key(v.choice("mode", RightSize), "the cluster's")] = None
    """Whether its jobs' memory is [right-sized](../admin/prediction.md#right-sizing-memory)."""

    templates: Annotated[tuple[str, ...], Key(v.names)] = ()
    """The templates of the [elastic hosts](../admin/elastic-hosts.md) that its jobs may ask for and use, whatever
    `hosts` says. Like LSF's `RC_HOSTS`."""


class Application(JobSettings, frozen=True):
    """An application profile: `[applications.NAME]`. Its keys override its jobs' queues', but not their maxima."""

    name: str
    description: Annotated[str, Key(v.text)] = ""
    """Shown by `bapp -l`."""
    requirement: Annotated[str, Key(Ref.REQUIREMENT)] = ""
    """[Merged](requirements.md#merging) into each job's, before the queue's."""
    run_estimate: Annotated[int | None, Key(v.whole_seconds)] = None
    """For jobs without `-We`."""
    default_run_limit: Annotated[int | None, Key(v.whole_seconds, "the queue's")] = None
    """For jobs without `-W`."""
    max_run_limit: Annotated[int | None, Key(v.whole_seconds)] = None
    """A larger `-W` is refused."""
    default_mem_limit: Annotated[int | None, Key(v.positive(v.size), "the queue's")] = None
    """For jobs without `-M`."""
    max_mem_limit: Annotated[int | None, Key(v.positive(v.size))] = None
    """A larger `-M` is refused."""
    max_tasks: Annotated[int | None, Key(v.whole(1))] = None
    """A larger `-n` is refused; a range is cut to it."""
    requeue_exit_codes: Annotated[tuple[int, ...], Key(v.exit_codes, "the queue's")] = ()
    """Exit codes after which a job runs again. This list and the next replace both of the queue's."""
    exclusive_requeue_codes: Annotated[tuple[int, ...], Key(v.exit_codes, "the queue's")] = ()
    """Exit codes after which a job runs again on another host."""
    max_requeues: Annotated[int | None, Key(v.whole(), "the queue's")] = None
    """Automatic reruns of one job."""


class QueueRole(Struct, frozen=True):
    """The key of `[queues.NAME]` that sets `Config.default_queue`."""

    default: Annotated[bool, Key(v.flag)] = False
    """True for the queue of jobs without `-q`. Otherwise that is `normal`, or the first."""


def queue_exit_values(queue: Queue | Application) -> str:
    """A queue's or a profile's requeue exit codes, written as LSF's REQUEUE_EXIT_VALUES."""
    words = [str(code) for code in queue.requeue_exit_codes if code not in queue.exclusive_requeue_codes]
    if queue.exclusive_requeue_codes:
        words.append(f"EXCLUDE({' '.join(map(str, queue.exclusive_requeue_codes))})")
    return " ".join(words)
