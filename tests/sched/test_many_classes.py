"""Long queues of requests that all differ: the index changes no decision, and keeps the work in step with the jobs."""

from random import Random

import pytest

from tests.sched.site import Site
from xce.model.selection import JobRef
from xce.sched import backlog, index, pruning

LIMITS = (
    "",
    '[limits.each]\nper = ["user"]\nslots = 7\n',
    '[limits.each]\nper = ["user", "host"]\nslots = 3\n[limits.all]\njobs = 9\n',
    '[limits.each]\nper = ["user"]\nmem = "9G"\n[limits.some]\nhosts = ["h0", "h1"]\nslots = 5\n',
)
REQUESTS = (
    "-R 'rusage[mem={mem}]'",
    "-R 'rusage[mem={mem}] span[hosts=1]' -n {tasks}",
    "-R 'rusage[mem={mem}/task]' -n {tasks}",
    "-R 'rusage[mem={mem}/job] span[ptile=2]' -n 1,{tasks}",
    "-R 'select[mem>{mem}] rusage[mem=500]'",
    "-R 'select[maxmem>{mem}] rusage[mem={mem},lic=1]'",
    "-R 'rusage[mem={mem},lic={tasks}]'",
    "-R 'rusage[mem={mem} || mem=300:lic=2]'",
    "-R '1*{{rusage[mem={mem}]}} + {tasks}*{{rusage[mem=200]}}'",
    "-R '{{rusage[mem={mem}]}} || {{rusage[mem=100]}}@3'",
    "-R 'rusage[mem={mem}]' -gpu num=1",
    "-R 'rusage[mem={mem}]' -x",
    "-R 'rusage[mem={mem}]' -m h1 -sp {tasks}",
    "-R 'rusage[mem={mem}]' -J 'a[1-4]%2'",
    "-R 'rusage[mem={mem}]' -J 'a[1-3]'",
    "-R 'rusage[mem={mem}]' -q urgent -n {tasks}",
)


def runs_of_a_busy_day(seed):
    random = Random(seed)
    toml = (
        f'[cluster]\nreservation_depth = {random.choice([1, 1, 3])}\nstarvation_age = "4m"\n'
        f'backfill = "{random.choice(["easy", "easy", "easy", "greedy", "none"])}"\n'
        f'picker = "{("fcfs", "fairshare", "smallest")[seed % 3]}"\n[resources]\nlic.shared = 4\n'
        f"[queues.normal]\nexclusive = true\n"
        f"[queues.urgent]\npriority = 90\npreempts = {random.choice([[], ['normal']])}\n"
        + "".join(
            f'[hosts.h{n}]\nslots = {random.choice([4, 8])}\nmem = "{random.choice([4, 8])}G"\ngpus = {n % 2}\n'
            for n in range(4)
        )
        + random.choice(LIMITS)
    )
    site, requests, jobs = Site(toml), random.sample(REQUESTS, random.choice([1, 3, 6])), []
    for _ in range(90):
        options = random.choice(requests).format(mem=random.randrange(250, 9000, 250), tasks=random.randint(1, 5))
        options += random.choice(["", " -W 5", f" -W {random.randint(2, 30)}"]) + " -q normal" * ("-q" not in options)
        jobs.append(site.submit(options, f"sleep {random.randint(30, 400)}", random.choice(["ann", "bob", "cy"])))
        if random.random() < 0.3:
            site.do(f"advance {random.choice([1, 10, 60])}s")
        if random.random() < 0.1:
            job = random.choice(jobs)
            orders = ("badmin hclose h2", "badmin hopen h2", "badmin reconfig", f"btop {job}", f"bmod -W 9 {job}")
            site.shell.execute(random.choice(orders))
    site.do("advance 1d")
    return [(job.key, job.state, job.run) for number in jobs for job in site.controller.find(JobRef(number))]


@pytest.mark.parametrize("seed", range(12))
def test_skipping_classes_changes_no_start_and_no_host(seed, monkeypatch):
    in_full = runs_of_a_busy_day(seed)
    monkeypatch.setattr(backlog, "MANY_LINES", 2)
    monkeypatch.setattr(index, "BLOCK_SIZE", 2)
    monkeypatch.setattr(pruning, "FEW_ROWS", 0)
    assert any(run for _, _, run in in_full)
    assert runs_of_a_busy_day(seed) == in_full
