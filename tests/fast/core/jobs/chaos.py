"""Random clusters and random commands, and an audit that recounts everything from the job records alone."""

from collections import Counter

from tests.fast.core.scheduler.site import GB
from xce.model.job import WAITING, Outcome, Term, Usage
from xce.model.orders import AttemptId, Ended
from xce.model.selection import Selection
from xce.resreq import amount_at
from xce.resreq.names import scale

USERS = ("ann", "bob", "me")
QUEUES = ("low", "normal", "normal", "normal", "high")
REQUIREMENTS = (
    *[""] * 4,
    "rusage[mem=3G]",
    "rusage[mem=1G/task]",
    "rusage[mem=4G/job]",
    "rusage[lic=1]",
    "rusage[lic=1/task]",
    "rusage[lic=1/host] span[ptile=2]",
    "rusage[lic=3||mem=5G]",
    "rusage[mem=6G:duration=2:decay=1]",
    "rusage[mem=(5G 1G):duration=(1)]",
    "rusage[ngpus_physical=1]",
    "select[mem>4G]",
    "select[mem<7G || lic>2] order[-slots]",
    "select[ut<0.5]",
    "span[hosts=1]",
    "span[stripe]",
    "same[model]",
    "cu[maxcus=1]",
    "cu[excl]",
    "affinity[core(1)]",
    "affinity[core(1,exclusive=(socket))]",
    "{rusage[mem=7G] span[hosts=1]} || {rusage[lic=2]}@1",
)
COMPOUNDS = (
    "1*{rusage[mem=2G]} + 2*{rusage[ngpus_physical=1]}",
    "2*{span[hosts=1]} + 1*{select[model==B] rusage[lic=1]}",
)


def draw_hosts(random):
    return '[resources]\nlic.shared = 3\nrack.type = "string"\n' + "".join(
        f'[hosts.h{n}]\nslots = {random.choice([2, 4])}\nmem = "8G"\ngpus = {random.choice([0, 2])}\nsockets = 2\n'
        f'model = "{random.choice("AB")}"\nresources.rack = "{random.choice("pq")}"\n'
        for n in range(3)
    )


def draw_limits(random):
    limits = (
        '[limits.users]\nslots = 5\nper = ["user"]\n',
        '[limits.low]\njobs = 2\nqueues = ["low"]\n',
        '[limits.each]\nslots = 3\nper = ["host", "queue"]\n',
        '[limits.pair]\nmem = "10G"\nhosts = ["h0", "h1"]\n',
        '[limits.few]\njobs = 2\nper = ["host"]\n',
    )
    return "".join(limit for limit in limits if random.random() < 0.3)


def draw_policy(random):
    def maybe(line):
        return line if random.random() < 0.2 else ""

    return f"""
[cluster]
admins = ["me"]
picker = "{random.choice(["fcfs", "fcfs", "fairshare", "smallest"])}"
backfill = "{random.choice(["easy", "easy", "greedy", "none"])}"
reservation_depth = {random.choice([1, 1, 3])}
[queues.low]
priority = 10
when_preempted = "{random.choice(["suspend", "requeue"])}"
{maybe('run_windows = ["00:00-00:04", "00:07-24:00"]')}
[queues.normal]
requeue_exit_codes = [9]
{maybe("accept_interval = 20")}
{maybe("scheduling_delay = 15")}
{maybe('preempts = ["low"]')}
[queues.high]
priority = 90
preempts = ["low", "normal"]
"""


def draw_shape(random):
    """Options that say what a job needs."""
    if random.random() < 0.08:
        return f"-R '{random.choice(COMPOUNDS)}'"
    requirement = random.choice(REQUIREMENTS)
    tasks = random.choice(["1", "1", "1", "2", "2", "3", "5", "1,4"])
    return f"-n {tasks}" + f" -R '{requirement}'" * bool(requirement) + " -x" * (random.random() < 0.07)


def draw_command(random, jobs):
    """`jobs` is the number submitted so far."""
    job = random.randint(max(1, jobs - 12), max(1, jobs))
    some = f"{job}{random.choice(['', '', '', '[2]', '[2-3]'])}"
    roll = random.random()
    if roll < 0.35:
        extras = (
            f"-J 'a[1-4]{random.choice(['', '%2'])}'",
            f"-W {random.randint(1, 5)}",
            f"-w '{random.choice(['done', 'ended', 'started', 'exit', '!done'])}({job}{random.choice(['', '[*]'])})'",
            random.choice(["-H", "-ti", "-r", "-sp 70", "-b 00:05", "-t 00:09", "-m h1", "-Q '1 EXCLUDE(9)'"]),
        )
        options = " ".join(extra for extra in extras if random.random() < 0.3)
        options += f" -q {random.choice(QUEUES)} {draw_shape(random)}"
        return f"user {random.choice(USERS)} bsub {options} sleep {random.choice([10, 45, 100, 400])}"
    if roll < 0.62:
        return random.choice(["session", "session", "advance 10s", "advance 1m"])
    return random.choice(
        [
            *(f"{verb} {some}" for verb in ("bkill", "bstop", "bresume", "bresume", "brequeue", "btop", "bbot")),
            f"brequeue -a {some}",
            f"brun {random.choice(['', '-f', '-c'])} -m '{random.choice(['h0', 'h2 h1'])}' {some}",
            f"bkill -r {some}",
            f"{random.choice(['btop', 'bbot'])} {some} 3",
            f"bpost -i {random.randrange(2)} -d note{jobs} {some}",
            f"badmin hopen -C note{jobs} h0",
            f"finish {some} {random.choice([0, 1, 9])}",
            f"bswitch {random.choice(QUEUES)} {some}",
            f"bmod {draw_shape(random)} {some}",
            f"bmod -W {random.randint(1, 9)} {some}",
            f"bmod -w 'ended({max(1, job - 1)})' {some}",
            f"bmod -J %{random.randint(1, 3)} {job}",
            f"host h{random.randrange(3)} {random.choice(['close', 'open', 'open', 'fail', 'ut=0.9', 'ut=0'])}",
            f"badmin {random.choice(['qinact', 'qact', 'qact'])} {random.choice(QUEUES)}",
            "badmin reconfig",
        ]
    )


def fail_pre_exec(site, job, code=1):
    """Report that a started record's pre-execution command has failed."""
    detail = f"The pre-execution command exited with code {code}."
    outcome = Outcome(site.cluster.now, code, term=Term.PRE_EXEC_FAIL, detail=detail)
    site.controller.report(Ended(AttemptId.of(job), outcome, Usage()))


def play(random, site, steps, twins=()):
    """Yields each command, for the caller to run. Only the policy changes in a reconfiguration.

    No command fails a pre-execution command, so this does it, in `site` and in its `twins`.
    """
    machines = site.toml.partition("\n[cluster]")[0]
    for _ in range(steps):
        for each in (site, *twins) if random.random() < 0.05 else ():
            each.cluster.flush()
            for job in each.controller.started()[-1:]:
                fail_pre_exec(each, job)
        line = draw_command(random, site.controller.cluster_state.next_id - 1)
        if line == "badmin reconfig":
            site.toml = machines + draw_policy(random)
        yield line


def draw_toml(random):
    return draw_hosts(random) + draw_limits(random) + draw_policy(random)


def unfinished(site):
    return [job for job in site.controller.select(Selection()) if not job.outcome]


def waiting(site):
    return [job for job in unfinished(site) if job.state in WAITING]


def audit(site):
    config, now = site.controller.config, site.cluster.now
    used, slots = Counter(), Counter()
    for job in site.controller.started():
        for bucket in job.run.allocation.buckets:
            slots[bucket.host] += 0 if job.preempted else bucket.slots
            used.update(("device", bucket.host, device) for device in (*bucket.gpus, *bucket.cpus))
        if job.run.forced_by:  # it may exceed anything but the devices
            continue
        request, allocation = job.spec.request, job.run.allocation
        user, queue = request.user, request.queue

        def held(hold, job=job):
            return amount_at(hold.phases, now - job.run.started) if hold.phases else hold.amount

        used["low"] += queue == "low"
        used["lic"] += sum(map(held, allocation.shared))
        used.update(("few", host) for host in allocation.tasks_by_host())
        for bucket in allocation.buckets:
            host, mem = bucket.host, sum(held(hold) for hold in bucket.holds if hold.resource == "mem")
            used["mem", host] += mem
            used["pair"] += mem * (host != "h2")
            if not job.preempted:
                used["slots", host] += bucket.slots
                used["users", user] += bucket.tasks
                used["each", host, queue] += bucket.tasks
    ceilings = {"lic": 3 * scale("lic"), "mem": 8 * GB, "device": 1}
    ceilings |= {limit.name: max(limit.amounts.values()) for limit in config.limits}
    for key, amount in used.items():
        name = key if isinstance(key, str) else key[0]
        assert amount <= (config.hosts[key[1]].slots if name == "slots" else ceilings.get(name, amount)), key
    for host in config.hosts.values():
        assert site.free(host.name, "slots") == max(0, host.slots - slots[host.name])
    assert site.controller.pending == sum(job.count for job in waiting(site))


def assert_nothing_is_held(site):
    scheduler_state = site.controller._scheduler.scheduler_state
    live, idle = scheduler_state.ledgers.live, scheduler_state.ledgers.idle
    assert live.free_slots == idle.free_slots
    for mine, theirs in zip(live.free, idle.free, strict=True):
        assert all(mine[entry] == theirs[entry] for entry in (mine if isinstance(mine, dict) else range(len(mine))))
    assert not site.controller.limits()
    assert not any(share.running for share in site.controller._scheduler.fair_share.tree([], site.cluster.now))
