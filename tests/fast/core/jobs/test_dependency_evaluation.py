"""The incremental evaluation of dependencies, against one that works everything out anew."""

import operator
from fnmatch import fnmatchcase
from random import Random

import pytest
from msgspec import msgpack

from tests.fast.core.scheduler.site import Site, hosts
from xce.model import dependency
from xce.model.dependency import All, AnyOf, Each, Not, job_ids
from xce.model.indices import Indices
from xce.model.job import Job
from xce.model.selection import JobRef, Selection
from xce.protocol.cluster import Truth

SIZE = 6
SIGNS = {"==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
PASSING = {
    "done": "DONE", "exit": "EXIT", "ended": "DONE EXIT", "started": "RUN USUSP SSUSP DONE EXIT",
    "numdone": "DONE", "numexit": "EXIT", "numended": "DONE EXIT",
    "numstart": "RUN USUSP SSUSP", "numrun": "RUN", "numpend": "PEND", "numhold": "PSUSP",
}  # fmt: skip


def elements(site, job_id):
    return {index: job for job in site.controller.find(JobRef(job_id)) for index in job.indices or [0]}


def naive(site, condition, position):
    """Whether it holds, and whether that is final."""
    if isinstance(condition, Not):
        holds, final = naive(site, condition.operand, position)
        return not holds, final
    if isinstance(condition, All | AnyOf | Each):
        operands = condition.tests() if isinstance(condition, Each) else condition.operands
        verdicts, decisive = [naive(site, each, position) for each in operands], isinstance(condition, AnyOf)
        if any(holds == decisive for holds, _ in verdicts):
            return decisive, (decisive, True) in verdicts
        return not decisive, all(final for _, final in verdicts)
    every = elements(site, condition.job)
    jobs = [every[index] for index in ([sorted(every)[position]] if condition.pairwise else condition.indices or every)]
    passed = [job for job in jobs if job.state in PASSING[condition.what].split()]
    sign, wanted = condition.compare or ("==", len(jobs))
    if condition.what == "exit" and condition.compare:
        passed = [job for job in passed if job.outcome.exit_code and SIGNS[sign](job.outcome.exit_code, wanted)]
        sign, wanted = "==", len(jobs)
    unfinished = sum(job.outcome is None for job in jobs)
    if condition.what in ("numstart", "numrun", "numpend", "numhold"):
        possible = range(unfinished + 1)
    else:
        possible = range(len(passed), min(len(jobs), len(passed) + unfinished) + 1)
    return SIGNS[sign](len(passed), wanted), len({SIGNS[sign](count, wanted) for count in possible}) == 1


def naive_truth(site, condition, position=0):
    holds, final = naive(site, condition, position)
    return Truth.MET if holds else Truth.NEVER if final else Truth.NOT_YET


def draw_target(random):
    first = random.randint(1, SIZE)
    last = random.randint(first, SIZE)
    parts = [f"a[{first}]", f"a[{first}-{last}]", f"a[{first}-{last}:2]", "a[1,2,5]", "b[4-13:3]"]
    return random.choice(["a", "b", "a[*]", "a[*]", "b[*]", "w*", "w1*", f"w{random.randrange(18)}", *parts])


def draw_condition(random, depth=0):
    if depth < 3 and random.random() < 0.45:
        operands = [draw_condition(random, depth + 1) for _ in range(random.randint(1, 3))]
        return f"!({operands[0]})" if len(operands) == 1 else f"({random.choice([' && ', ' || ']).join(operands)})"
    what = random.choice([*PASSING, "done", "ended", "exit"])
    is_compared = what.startswith("num") or (what == "exit" and random.random() < 0.6)
    return f"{what}({draw_target(random)}{f', {random.choice([*SIGNS])} {random.randint(0, 4)}' * is_compared})"


def draw_change(random):
    first = random.randint(1, SIZE)
    one = random.choice([f"1[{first}]", f"2[{3 * first - 2}]", random.randint(3, 20)])
    some = random.choice([one, one, one, f"1[{first}-{SIZE}]", "1", "2"])
    return random.choice(
        [f"finish {one} {random.choice([0, 0, 0, 1, 3])}"] * 6
        + [f"{command} {some}" for command in ("bkill", "bstop", "bresume", "bresume", "brequeue -e", "brequeue -d")]
        + ["session"] * 3
    )


@pytest.mark.parametrize("seed", range(25))
def test_verdicts_equal_those_of_a_naive_evaluator(seed):
    random, site = Random(seed), Site(hosts(14))
    site.submit(f"-J 'a[1-{SIZE}]%4'"), site.submit(f"-J 'b[1-{3 * SIZE}:3]'")
    for number in range(18):
        site.submit(f"-J w{number}")
    waiting, asked = {}, []  # the conditions of elements, and of bwait
    for _ in range(70):
        if random.random() < 0.25:
            text, ends_if_orphaned = draw_condition(random), random.random() < 0.5
            # It is held at first, so that its resolved condition can be read. It never fits, so it takes no slots.
            job = site.submit(f"-H -n 99 -J 'x[11-{10 + SIZE}]' -w '{text}'" + " -ti" * ends_if_orphaned)
            waiting |= {(job, index): (site.job(job).condition, ends_if_orphaned) for index in range(11, 11 + SIZE)}
            asked.append(site.controller.resolve("me", text))
            site.do(f"bresume {job}")
        elif random.random() < 0.04:
            site = site.restarted()
        else:
            site.shell.execute(draw_change(random))
        for (job_id, index), (condition, ends_if_orphaned) in list(waiting.items()):
            job, truth = site.job(f"{job_id}[{index}]"), naive_truth(site, condition, index - 11)
            if job.condition is None or job.outcome:
                assert truth is (Truth.NEVER if job.outcome else Truth.MET)
                assert ends_if_orphaned or not job.outcome
                del waiting[job_id, index]
            else:
                assert truth is Truth.NOT_YET or (truth is Truth.NEVER and not ends_if_orphaned)
                assert (site.codes(job.label)[0] == "dependency_never") == (truth is Truth.NEVER)
                assert bool(site.controller.doomed(job)) == (truth is Truth.NEVER)
        assert [site.controller.truth(each) for each in asked] == [naive_truth(site, each) for each in asked]


@pytest.mark.parametrize("seed", range(10))
def test_a_pattern_that_is_used_again_means_what_a_first_use_would(seed):
    random, site = Random(seed), Site(hosts(200))
    for number in range(150):
        job = site.start(f"-J {random.choice('wwwv')}{number}" + random.choice(["", "", "[1-2]"]))
        other = random.randint(1, job)
        for line in random.sample([f"finish {other}", f"bkill {other}", f"brequeue -a {other}", "advance 3m"], 2):
            site.shell.execute(line)
        if random.random() < 0.05:
            site.shell.execute(f"bmod -J {random.choice('wv')}_{number} {other}")
        current = site.controller.select(Selection(ended_after=site.cluster.now - 3600))
        if expected := {each.id for each in current if fnmatchcase(each.spec.name, "w*")}:
            assert job_ids(site.controller.resolve("me", "done(w*)")) == expected


def test_every_dependant_of_a_second_run_ignores_the_first_runs_failure():
    site = Site(hosts(10))
    site.start("-J align"), site.start("-w align")
    site.do("finish 1 1")
    rerun, dependants = site.start("-J align"), [site.start("-w align"), site.start("-w align")]
    site.do(f"finish {rerun}", "session")
    assert site.states(*dependants) == "RUN RUN"


def test_a_pattern_stored_as_one_test_for_each_job_behaves_the_same():
    site = Site(hosts(10))
    for number in range(8):
        site.start(f"-J w{number}")
    job = site.start("-w 'done(w*)'")
    snapshot = site.controller.snapshot()
    stored = msgpack.decode(msgpack.encode(snapshot.jobs[-1]))
    stored["condition"] = {"type": "all", "operands": [{"type": "test", "what": "done", "job": n} for n in range(1, 9)]}
    snapshot.jobs[-1] = msgpack.decode(msgpack.encode(stored), type=Job)
    assert snapshot.jobs[-1].condition.operands[0] == dependency.Test("done", 1)
    old = Site(site.toml, now=site.cluster.now, snapshot=snapshot)
    for line in ["finish 7 1", "brequeue -e 7", "session", *(f"finish {n}" for n in range(1, 9)), "session"]:
        assert old.state(job) == "PEND"
        site.do(line), old.do(line)
        assert (site.state(job), site.why(job)) == (old.state(job), old.why(job))
        if old.state(job) == "RUN":
            break
    assert old.state(job) == "RUN"


@pytest.mark.parametrize("seed", range(5))
def test_indices_split_as_sets_do(seed):
    random = Random(seed)

    def draw():
        starts = random.sample(range(1, 60), 3)
        return sorted(
            {n for start in starts for n in range(start, start + random.randint(1, 30), random.randint(1, 4))}
        )

    for _ in range(300):
        own, chosen, index = draw(), draw(), random.randrange(90)
        indices = Indices.of(own)
        inside, rest = indices.split(Indices.of(chosen))
        assert (list(inside), list(rest)) == ([n for n in own if n in chosen], [n for n in own if n not in chosen])
        assert [list(part) for part in indices.cut(index)] == [
            [n for n in own if n < index],
            [n for n in own if n >= index],
        ]
        assert (index in indices, list(indices.without(index))) == (index in own, [n for n in own if n != index])
        assert indices.followed_by(own[-1] + index + 1) == Indices.of([*own, own[-1] + index + 1])
