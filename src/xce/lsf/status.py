"""The batch system's standing: bhosts, bqueues, busers and blimits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from xce.lsf import text
from xce.lsf.command import Asked, Command, stream
from xce.lsf.effects import Err, Steps
from xce.lsf.selectors import named_hosts, users
from xce.lsf.words import Option
from xce.model.cluster import HostStatus, LimitUse, QueueStatus
from xce.model.config import Config, Dimension
from xce.model.job import State
from xce.resreq.names import SIZES, scale
from xce.text import one_line

WIDE = Option("-w", "", "cut no names")
NO_HEADER = Option("-noheader", "", "leave out the header")

_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def print_table(asked: Asked, lines: Iterator[str]) -> Steps:
    if asked.has("-noheader"):
        next(lines)
    yield from stream(lines)
    return 0


def chosen_hosts(asked: Asked) -> list[HostStatus]:
    names = named_hosts(asked.cluster.config, asked.operands)
    return [status for status in asked.cluster.hosts() if not asked.operands or status.host.name in names]


def amount(resource: str, units: int) -> str:
    return text.size(units) if resource in SIZES else f"{units / scale(resource):.10g}"


def _with_exceptions(names: tuple[str, ...], excepted: tuple[str, ...]) -> tuple[str, ...]:
    return (*(names or ("all",)), *(f"~{name}" for name in excepted)) if excepted else names


def _started(tasks: Mapping[State, int]) -> list[int]:
    return [tasks.get(state, 0) for state in (State.RUN, State.SSUSP, State.USUSP)]


def _waiting(tasks: Mapping[State, int]) -> int:
    return tasks.get(State.PEND, 0) + tasks.get(State.PSUSP, 0)


def _slot_limit(config: Config, per: set[Dimension], *, queue: str = "", user: str = "") -> int | None:
    """The tightest slot limit that is about nothing but this queue or user, for each of the `per` dimensions."""
    own = {"queue"} if queue else {"user"}
    allowed = []
    for limit in config.limits:
        mine, other = (limit.queues, limit.users) if queue else (limit.users, limit.queues)
        applies = (queue or user) in mine or (not mine and own <= set(limit.per))
        excepted = limit.except_users if queue else config.is_among(user, limit.except_users)
        alone = not (other or excepted or limit.groups or limit.projects or limit.hosts)
        if "slots" in limit.amounts and applies and alone and set(limit.per) - own == per:
            allowed.append(limit.amounts["slots"])
    return min(allowed, default=None)


def _bhosts(asked: Asked) -> Steps:
    if asked.has("-s"):
        shared = asked.cluster.shared().items()
        rows: Iterable[tuple[object, ...]] = (
            (name, amount(name, free), amount(name, total - free), "ALL")
            for name, (free, total) in shared
            if not asked.operands or name in asked.operands
        )
        header = "RESOURCE                 TOTAL       RESERVED       LOCATION"
        return print_table(asked, text.table(header, "{:<20} {:>9} {:>14}       {}", rows))
    hosts = chosen_hosts(asked)
    if asked.has("-l"):
        return print_table(asked, map(_host_in_full, hosts))
    if asked.has("-gpu"):
        rows = (
            (status.host.name, gpu.id, gpu.model or None, text.size(gpu.memory) if gpu.memory else None)
            for status in hosts
            for gpu in status.host.gpus
        )
        header = "HOST_NAME          ID   MODEL                      MTOTAL"
        return print_table(asked, text.table(header, "{:<18} {:<4} {:<24} {:>8}", rows))
    wide = asked.has("-w")
    rows = (
        (s.host.name if wide else s.host.name[:18], s.status if wide else s.status.partition("_")[0], *_host_counts(s))
        for s in hosts
    )
    header = "HOST_NAME          STATUS       JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV"
    return print_table(asked, text.table(header, "{:<18} {:<12} {:>4}" + " {:>6}" * 6, rows))


def _host_counts(status: HostStatus) -> list[int | None]:
    started = _started(status.tasks)
    return [None, status.host.slots, sum(started), *started, 0]


def _host_in_full(status: HostStatus) -> str:
    header = "STATUS           CPUF  JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV DISPATCH_WINDOW"
    row = (status.status, status.host.cpuf, *_host_counts(status), None)
    lines = [f"HOST  {status.host.name}\n", *text.table(header, "{:<14} {:>6.2f} {:>5}" + " {:>6}" * 7, [row])]
    if status.trouble:
        lines.append(f"\n REASON: {status.trouble}\n")
    layout = " {:<9}" + "".join(f" {{:>{max(len(name), 8)}}}" for name in status.free)
    rows = [
        (title, *(amount(name, amounts.get(name, 0)) for name in status.free))
        for title, amounts in (("Total", status.free), ("Reserved", status.reserved))
    ]
    lines += ["\n CURRENT LOAD USED FOR SCHEDULING:\n", *text.table(layout.format("", *status.free), layout, rows)]
    return "".join(lines) + "\n"


def _bqueues(asked: Asked) -> Steps:
    config = asked.cluster.config
    names = {config.known_queue(name).name for name in asked.operands}
    queues = [status for status in asked.cluster.queues() if not names or status.queue.name in names]
    if asked.has("-u") and (wanted := users(config, asked.values["-u"])):
        queues = [s for s in queues if any(config.may_use(user, s.queue) for user in wanted - config.groups.keys())]
    if asked.has("-m"):
        hosts = named_hosts(config, asked.values["-m"].split())
        queues = [s for s in queues if not s.queue.hosts or hosts & config.expand_hosts(s.queue.hosts)]
    if asked.has("-l"):
        return print_table(asked, (_queue_in_full(status, config) for status in queues))
    header = "QUEUE_NAME      PRIO STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN  SUSP"
    layout = "{:<15} {:>3}  {:<14}" + " {:>4}" * 4 + " {:>5}" * 4
    if wide := asked.has("-w"):
        header, layout = header + "   RSV PJOBS", layout + " {:>5}" * 2
    rows = []
    for status in queues:
        name, (run, *suspended) = status.queue.name, _started(status.tasks)
        counts = (run, sum(suspended), 0, _waiting(status.tasks))
        rows.append((name if wide else name[:15], *_queue_counts(status, config), *counts))
    return print_table(asked, text.table(header, layout, rows))


def _queue_counts(status: QueueStatus, config: Config) -> tuple[object, ...]:
    word = f"{'Open' if status.open else 'Closed'}:{'Active' if status.active else 'Inact'}"
    pers: list[set[Dimension]] = [set(), {"user"}, {"host"}]
    total, per_user, per_host = (_slot_limit(config, per, queue=status.queue.name) for per in pers)
    tasks = sum(status.tasks.values())
    return status.queue.priority, word, total, per_user, None, per_host, tasks, _waiting(status.tasks)


def _queue_in_full(status: QueueStatus, config: Config) -> str:
    queue = status.queue
    default = "  This is the default queue." if queue.name == config.default_queue else ""
    lines = [f"\nQUEUE: {queue.name}\n  -- {queue.description or 'No description provided.'}{default}\n"]
    lines.append("\nPARAMETERS/STATISTICS\n")
    header = "PRIO STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN SSUSP USUSP"
    row = (*_queue_counts(status, config), *_started(status.tasks))
    lines += text.table(header, "{:>3}  {:<14}" + " {:>4}" * 4 + " {:>5}" * 5, [row])
    for title, run, mem, tasks in (
        ("DEFAULT", queue.default_run_limit, queue.default_mem_limit, None),
        ("MAXIMUM", queue.max_run_limit, queue.max_mem_limit, queue.max_tasks),
    ):
        limits = {"RUNLIMIT": run and f"{run / 60:.1f} min", "MEMLIMIT": mem and text.size(mem, gap=" ")}
        blocks = [f" {name}\n {value}\n" for name, value in (limits | {"TASKLIMIT": str(tasks or "")}).items() if value]
        lines += [f"\n{title} LIMITS:\n", *blocks] if blocks else []
    settings = {
        "SCHEDULING POLICIES": (queue.picker or config.picker).upper() + " EXCLUSIVE" * queue.exclusive,
        "USERS": " ".join(_with_exceptions(queue.users, queue.except_users)) or "all",
        "HOSTS": " ".join(queue.hosts) or "all",
        "RES_REQ": queue.requirement,
        "RUN_WINDOW": " ".join(f"{_week_time(start)}-{_week_time(end)}" for start, end in queue.run_windows),
        "PREEMPTION": queue.preempts and f"PREEMPTIVE[{' '.join(queue.preempts)}]",
        "REQUEUE_EXIT_VALUES": " ".join(map(str, queue.requeue_exit_codes)),
    }
    return "".join([*lines, "\n", *(f"{name}:  {value}\n" for name, value in settings.items() if value)])


def _week_time(seconds: int) -> str:
    return f"{_DAYS[seconds // 86400 % 7]}:{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}"


def _busers(asked: Asked) -> Steps:
    config, active = asked.cluster.config, asked.cluster.users()
    names = asked.operands or [asked.call.user]
    rows = []
    for name in sorted({*active, *config.groups, asked.call.user}) if "all" in names else names:
        tasks = Counter[State]()
        for member in users(config, name) or ():
            tasks.update(active.get(member, {}))
        limit = _slot_limit(config, set(), user=name)
        rows.append((one_line(name), None, limit, tasks.total(), _waiting(tasks), *_started(tasks), 0))
    header = "USER/GROUP          JL/P    MAX  NJOBS   PEND    RUN  SSUSP  USUSP    RSV"
    return print_table(asked, text.table(header, "{:<17}" + " {:>6}" * 8, rows))


def _blimits(asked: Asked) -> Steps:
    config = asked.cluster.config
    limits = {limit.name: limit for limit in config.limits}
    uses = asked.cluster.limits()
    if asked.has("-a", "-c"):
        used = {(use.limit, use.resource) for use in uses}
        every = (LimitUse(name, {}, r, 0, most) for name, limit in limits.items() for r, most in limit.amounts.items())
        uses = [*uses, *(use for use in every if (use.limit, use.resource) not in used)]
    rows = []
    for use in uses:
        limit = limits[use.limit]
        lists = {"user": limit.users, "group": limit.groups, "queue": limit.queues, "host": limit.hosts}
        scope = {
            dimension: (use.consumer[dimension],) if dimension in use.consumer else names
            for dimension, names in (lists | {"project": limit.projects}).items()
        }
        wanted = {"-n": (use.limit,), "-u": scope["user"], "-q": scope["queue"], "-m": scope["host"]}
        is_excepted = "-u" in asked.values and config.is_among(asked.values["-u"], limit.except_users)
        if not is_excepted and all(
            not names or flag not in asked.values or set(names) & set(asked.values[flag].split())
            for flag, names in (wanted | {"-P": scope["project"]}).items()
        ):
            if "user" not in use.consumer:
                scope["user"] = _with_exceptions(limit.users, limit.except_users)
            share = f"{amount(use.resource, use.used)}/{amount(use.resource, use.allowed)}"
            rows.append((use.limit, *(",".join(names) or None for names in scope.values()), use.resource, share))
    if not rows:
        yield Err("No resource usage found.\n")
        return 0
    layout = "{:<14}" + " {:<10}" * 6 + " {}"
    header = layout.format("NAME", "USERS", "GROUPS", "QUEUES", "HOSTS", "PROJECTS", "RESOURCE", "USED/LIMIT")
    return (yield from print_table(asked, text.table(header, layout, rows)))


STATUS = (
    Command(
        "bhosts",
        "[HOST | HOST_GROUP]...",
        "List hosts and the tasks on them.",
        _bhosts,
        (
            WIDE,
            Option("-l", "", "with free and reserved amounts"),
            Option("-s", "", "list shared resources instead"),
            Option("-gpu", "", "list GPUs instead"),
            NO_HEADER,
        ),
    ),
    Command(
        "bqueues",
        "[QUEUE]...",
        "List queues and the tasks in them.",
        _bqueues,
        (
            WIDE,
            Option("-l", "", "with limits and policies"),
            Option("-u", "USER", "queues that this user may use", True),
            Option("-m", "HOSTS", "queues that use these hosts", True),
            NO_HEADER,
        ),
    ),
    Command("busers", "[USER | GROUP | all]...", "Count users' tasks: yours by default.", _busers, (WIDE, NO_HEADER)),
    Command(
        "blimits",
        "",
        "List the limits that are in use.",
        _blimits,
        (
            Option("-a", "", "unused limits too"),
            Option("-c", "", "as -a"),
            Option("-n", "NAME", "limits of this name", True),
            Option("-u", "USER", "limits on this user", True),
            Option("-q", "QUEUE", "limits on this queue", True),
            Option("-m", "HOST", "limits on this host", True),
            Option("-P", "PROJECT", "limits on this project", True),
            WIDE,
            NO_HEADER,
        ),
    ),
)
