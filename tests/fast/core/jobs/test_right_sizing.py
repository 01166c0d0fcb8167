"""Right-sizing: what is reserved, what happens to a job that outgrows it, and that the ledger stays right."""

from collections import Counter
from random import Random

import pytest

from tests.fast.core.jobs import chaos
from tests.fast.core.scheduler.site import GB, MB, Site
from xce.core.prediction.memory import Peaks
from xce.core.prediction.observation import Observation, Result
from xce.model.job import Usage
from xce.model.orders import AttemptId, Launch, Running
from xce.model.selection import JobRef
from xce.model.spec import Request

ASK = "-J align -R 'rusage[mem=8G]'"
LOWERED = 4 * GB  # after the two jobs of `trained`


def cluster(mode="apply", more=""):
    return f'[cluster]\nright_size = "{mode}"\nadmins = ["me"]\n[hosts.h1]\nslots = 8\nmem = "16G"\n{more}'


def finish(site, job, peak=GB, code=0):
    site.cluster.finish(JobRef.parse(str(job)), code, peak)
    site.cluster.catch_up()


def trained(toml=None, options=ASK):
    site = Site(toml or cluster())
    for _ in range(2):
        finish(site, site.start(options), GB - 128 * MB)
    return site


def use(site, job, mem, peak=0):
    record = site.job(job)
    report = Running(AttemptId.of(record), Usage(mem=mem, peak_mem=peak or mem))
    for other in site.controller.report_usage(record.run.allocation.buckets[0].host, [report]):  # as a leader does
        site.controller.report(other)
    site.cluster.catch_up()


def reserved(site, job):
    return site.job(job).run.allocation.memory


def status(site):
    return site.controller.hosts()[0].status


@pytest.mark.parametrize(("mode", "at_once"), [("off", 2), ("advise", 2), ("apply", 4)])
def test_an_array_that_already_waits_runs_more_elements_only_under_apply(mode, at_once):
    site = Site(cluster(mode))
    array = site.start("-J 'align[1-20]' -R 'rusage[mem=8G]'")
    assert site.counts(array)["RUN"] == 2
    site.cluster.finish(JobRef.parse(f"{array}[1-2]"), 0, GB - 128 * MB)
    site.cluster.catch_up()
    assert site.counts(array)["RUN"] == at_once
    assert bool(site.controller.memory_advice(site.job(f"{array}[20]"))) == (mode != "off")


def test_a_long_queue_is_lowered_as_its_jobs_move_up(monkeypatch):
    monkeypatch.setattr("xce.core.right_sizing.waiting._FRONT", 8)
    site = Site(cluster())
    jobs = [site.submit(ASK) for _ in range(40)]
    site.do("session")
    for job in jobs:
        finish(site, job)
    assert max(reserved(site, job) for job in jobs[3:]) < 5 * GB
    assert reserved(site, jobs[-1]) < 2 * GB


def test_a_queue_overrides_the_cluster_and_a_reload_reaches_waiting_jobs():
    queues = '[queues.normal]\nactive = false\n[queues.fitted]\nright_size = "apply"\n'
    site = trained(cluster("off", queues), f"{ASK} -q fitted")
    assert reserved(site, site.start(f"{ASK} -q fitted")) == LOWERED
    first, second = site.start(f"{ASK} -q normal"), site.start(f"{ASK} -q normal -H")
    site.reload(cluster("apply", queues.replace("false", "true")))
    site.do("session")
    site.reload(cluster("off", queues.replace("false", "true")))
    site.do(f"bresume {second}", "session")
    assert (reserved(site, first), reserved(site, second)) == (LOWERED, 8 * GB)


def test_the_limit_and_the_request_that_a_job_sees_stay():
    site = trained(options=f"{ASK} -M 8G")
    job = site.submit(f"{ASK} -M 8G")
    site.controller.schedule()
    (launch,) = [order for order in site.controller.take_orders() if isinstance(order, Launch)]
    assert (reserved(site, job), launch.job.run.asked_mem) == (LOWERED, 8 * GB)
    assert launch.job.spec.request == site.job(1).spec.request
    assert launch.job.run.allocation.requirement == site.job(1).run.allocation.requirement


@pytest.mark.parametrize("option", ["-keepmem", "-rn", "-t 23:00"])
def test_some_jobs_keep_their_request(option):
    site = trained()
    assert reserved(site, site.start(f"{ASK} {option}")) == 8 * GB


def test_bmod_opts_out_and_in():
    site = trained()
    out, back = site.submit(ASK), site.submit(f"{ASK} -keepmem")
    site.do(f"bmod -keepmem {out}", f"bmod -keepmemn {back}", "session")
    assert (reserved(site, out), reserved(site, back)) == (8 * GB, LOWERED)


def test_an_amount_for_each_task_is_lowered_for_each():
    options = "-J align -n 4 -R 'rusage[mem=2G/task]'"
    site = trained(options=options)
    assert site.controller.memory_advice(site.job(site.submit(options))).rusage == "rusage[mem=1GB/task]"
    assert reserved(site, site.start(options)) == LOWERED


def test_a_job_avoids_a_host_that_could_never_hold_its_request():
    site = trained(cluster(more='[hosts.small]\nslots = 8\nmem = "6G"\n'))
    site.do("host h1 close")
    job = site.start(ASK)
    assert "too small for the 8 GB of memory" in site.why(job)
    assert not site.controller.never(site.job(job))


def test_a_new_reservation_keeps_the_time_that_a_job_has_waited():
    site = Site(cluster())
    site.start("-J 'align[1-2]' -R 'rusage[mem=8G]'")
    job = site.start(ASK)
    site.do("advance 100s", "badmin qinact normal")
    finish(site, 1)
    site.do("advance 50s", "badmin qact normal", "session")
    assert reserved(site, job) < 8 * GB
    assert dict(site.job(job).waits) == {"resource:mem": 100, "queue_inactive": 50}


def test_a_reservation_grows_with_its_job_and_raises_those_of_waiting_jobs():
    site = trained()
    job = site.start(ASK)
    waiting = site.submit(ASK)
    use(site, job, GB, peak=6 * GB)
    assert reserved(site, job) == 6 * GB
    assert reserved(site, waiting) > 6 * GB
    assert site.restarted().free("h1", "mem") == site.free("h1", "mem") == 10 * GB - reserved(site, waiting)


@pytest.fixture
def full():
    """A host whose memory four right-sized jobs have reserved, and those jobs."""
    site = trained()
    return site, [site.start(ASK) for _ in range(4)]


def test_a_short_host_takes_no_job_until_there_is_room(full):
    site, jobs = full
    use(site, jobs[0], GB, peak=5 * GB)
    waiting = site.start()
    for each in (site, site.restarted()):
        assert each.codes(waiting) == ["host_short_of_memory"]
        assert "jobs outgrew their predicted memory" in each.do("bhosts -l h1")
        assert each.states(*jobs) == "RUN RUN RUN RUN"
    finish(site, jobs[1])
    assert (status(site), site.state(waiting)) == ("ok", "RUN")


def test_a_job_that_uses_the_memory_of_others_is_suspended_until_there_is_room(full):
    site, jobs = full
    use(site, jobs[1], 5 * GB)
    for each in (site.restarted(), site):
        each.do("advance 1h")
        assert each.states(*jobs) == "RUN SSUSP RUN RUN"
        finish(each, jobs[0])
        assert each.states(*jobs[1:]) == "RUN RUN RUN"


def test_outgrown_jobs_never_all_wait_for_one_another(full):
    site, jobs = full
    for job in jobs:
        use(site, job, 7 * GB)
    assert site.states(*jobs) == "RUN SSUSP SSUSP SSUSP"


@pytest.mark.parametrize("victim", [0, 1])
def test_a_job_that_the_kernel_kills_on_a_short_host_runs_again_with_its_request(full, victim):
    site, jobs = full
    if victim:
        use(site, jobs[0], 6 * GB)
    finish(site, jobs[victim], GB if victim else 6 * GB, code=-9)
    assert site.state(jobs[victim]) == "PEND"
    for job in set(jobs) - {jobs[victim]}:
        finish(site, job)
    assert reserved(site, jobs[victim]) == 8 * GB


def test_a_kill_that_has_another_cause_is_final(full):
    site, jobs = full
    use(site, jobs[0], 8 * GB)
    site.do(f"bkill -s KILL {jobs[1]}")
    finish(site, jobs[2], code=-9)  # the host has room again
    assert site.states(*jobs[1:3]) == "EXIT EXIT"


def test_the_margin_shrinks_and_an_old_peak_is_forgotten():
    peaks, sizes = Peaks(), []
    for peak in (6 * GB, *[GB] * 500):
        peaks.learn(Observation(Result.SUCCEEDED, 1, peak, Request("me")))
        sizes.append(peaks.reservation(16 * GB))
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] == 16 * GB
    assert sizes[300] > 6 * GB
    assert GB < sizes[-1] < 2 * GB


def audit(site):
    """Recount each host's memory from the job records."""
    held, outgrown = Counter(), set()
    for job in site.controller.started():
        run, used = job.run, job.usage.mem if job.usage else 0
        own = Counter()
        for bucket in run.allocation.buckets:
            own[bucket.host] += sum(hold.amount for hold in bucket.holds if hold.resource == "mem")
        first = run.allocation.buckets[0].host
        parts = own if own.total() else Counter(run.allocation.tasks_by_host())
        held += own + Counter({first: max(0, used * parts[first] // parts.total() - own[first])})
        if run.asked_mem:
            peak = job.usage.peak_mem if job.usage else 0
            assert max(run.predicted_mem, min(peak, run.asked_mem)) <= own.total() <= run.asked_mem + len(own)
            outgrown.update(own if own.total() > run.predicted_mem else ())
        assert job.spec.request.mem_reservation is None
    state = site.controller._scheduler.scheduler_state
    free = dict(zip(state.table.names, state.ledgers.live.free[state.ledgers.accounts["mem"]], strict=True))
    assert free == {host: 8 * GB - held[host] for host in free}
    short = {host for host in outgrown if free[host] < 0}
    assert {host for host in free if site.controller.inspector.memory_shortage(host)} == short
    return short


def play(seed):
    """Run random commands, usage reports and restarts. Returns what it has seen happen."""
    random, seen = Random(seed), Counter()
    machines = chaos.draw_hosts(random).replace("slots = 2", "slots = 6")

    def draw_toml(mode):
        policy = chaos.draw_policy(random).replace('"fcfs"', '"predicted"' if seed % 2 else '"fcfs"')
        return machines + policy.replace("[cluster]", f'[cluster]\nright_size = "{mode}"')

    site = Site(draw_toml("apply"))
    site.do("bgadd -L 3 /few")
    for _ in range(150):
        roll, started = random.random(), site.controller.started()
        if roll < 0.15:
            shape = random.choice(["-R 'rusage[mem=7G]'"] * 3 + ["-n 2 -R 'rusage[mem=3G/task]'"])
            options = random.choice(["-J a", "-J 'a[1-6]'", "-J 'a[1-6]%4'", "-J a -g /few", "-J a -keepmem"])
            site.do(f"bsub {options} {shape} -q {random.choice(chaos.QUEUES)} sleep 900")
        elif roll < 0.4 and started:
            finish(site, random.choice(started).label, 200 * MB, random.choice([0] * 6 + [1, -9]))
        elif roll < 0.47 and started:
            job, mem = random.choice(started), random.randint(1, 8) * GB
            use(site, job.label, mem, max(mem, job.usage.peak_mem if job.usage else 0))
        elif roll < 0.5:
            site.cluster.flush()
            site = site.restarted()
        elif roll < 0.52:
            site.reload(draw_toml(random.choice(["apply", "apply", "advise"])))
        elif "duration" not in (line := chaos.draw_command(random, site.controller.cluster_state.next_id - 1)):
            site.shell.execute(line)
        site.cluster.session()
        if short := audit(site):
            assert site.where(site.start("-q high", "sleep 1")) not in audit(site)
        seen.update(short=len(short), lowered=sum(bool(job.run.asked_mem) for job in site.controller.started()))
    for line in ("host h[0-2] open", "host h[0-2] ut=0", "badmin qact all", "bresume -u all 0", "advance 3d"):
        site.shell.execute(line)
    chaos.assert_nothing_is_held(site)
    assert not audit(site)
    return seen


def test_the_ledger_stays_right_and_every_started_job_ends():
    seen = sum(map(play, range(6)), Counter())
    assert seen["short"] > 10
    assert seen["lowered"] > 100
