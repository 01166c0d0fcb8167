"""Commands change an array of many records in parts, with the same result as in one step."""

import random
from collections import Counter

from tests.fast.explain.desk import Desk
from tests.fast.explain.test_failures import MEM, fail, records
from xce.core.jobs import store
from xce.model.job import STARTED, State
from xce.model.selection import JobRef

SEEDS = 30
HOST = '[hosts.h1]\nslots = 12\nmem = "64G"\n'
COMMANDS = ["bkill", "bkill -s TERM", "bstop", "bresume", "brequeue -e", "brequeue -a -H", "rerun", "rerun --time 2h"]


def elements(desk):
    return {n: (job.state, job.spec.request, job.ending) for job in records(desk, 1) for n in job.indices}


def exercise(seed, monkeypatch, records_in_part):
    """Run random commands on an array, the last in parts of this size. Return its reply and the elements after it."""
    dice, desk = random.Random(seed), Desk(HOST)
    desk.start("-J 'part[1-40,50-70:2]' -M 1G")
    for size in [1000] * dice.randint(1, 5) + [records_in_part]:
        monkeypatch.setattr(store, "RECORDS_IN_PART", size)
        desk.do("session")
        for job in records(desk, 1):
            if job.state in STARTED and dice.random() < 0.5:
                fail(desk, f"1[{job.index}]", dice.choice([None, MEM]), code=dice.choice([0, 1, 1]))
        first = dice.randint(1, 20)
        target = dice.choice(["1", f"1[{first}-{first + dice.randint(0, 50)}:{dice.randint(1, 3)}]"])
        reply = desk.shell.execute(f"{dice.choice(COMMANDS)} '{target}'")
        assert desk.controller.counts(1) == Counter(state for state, *_ in elements(desk).values())
    return reply.code, reply.out, elements(desk)


def test_parts_give_the_same_result_as_one_step(monkeypatch):
    for seed in range(SEEDS):
        assert exercise(seed, monkeypatch, 3) == exercise(seed, monkeypatch, 1000), seed


def test_only_records_count_towards_a_part(monkeypatch):
    monkeypatch.setattr(store, "RECORDS_IN_PART", 5)
    desk = Desk(HOST)
    desk.start("-J 'part[1-100000]'")
    parts = desk.controller.parts(JobRef(1), with_finished=False)
    assert [len(desk.controller.unfinished(part)) for part in parts] == [5, 5, 3]


def test_a_rerun_that_would_pass_the_pending_limit_requeues_no_part(monkeypatch):
    monkeypatch.setattr(store, "RECORDS_IN_PART", 2)
    desk = Desk(HOST + "[cluster]\nmax_pending_jobs = 8\n")
    desk.start("-J 'part[1-8]'")
    fail(desk, 1)
    desk.do("bsub -H -J 'other[1-3]' true")
    desk.refusal("rerun 1")
    assert desk.controller.counts(1) == {State.EXIT: 8}
    assert "Job <1>: Only some of its elements have been changed. " in desk.refusal("brequeue -e 1")
    assert desk.controller.counts(1) == {State.PEND: 4, State.EXIT: 4}
