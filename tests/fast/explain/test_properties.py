"""What must hold of every explanation, on random clusters under every policy."""

import random
from functools import partial
from itertools import product

import pytest
from msgspec.structs import replace

from tests.fast.explain.desk import GB, Desk, random_desk
from xce.commands.lsf.output.reasons import PENDING
from xce.explain.forking import in_copy
from xce.model.job import Outcome, Usage
from xce.model.orders import AttemptId, Ended


def first_element(job):
    return f"{job.id}[{job.index}]" if job.indices else str(job.id)


def paste(desk, command, element):
    desk.do(command, "session")
    return desk.job(element).state.value


def test_every_pending_job_has_a_reason_and_pasting_any_advice_starts_it():
    pasted = 0
    for seed in range(12):
        desk = random_desk(seed)
        for job in desk.waiting():
            told = desk.why(job.label)
            codes = [reason["code"] for reason in told["reasons"]]
            assert codes and "new" not in codes and all(reason["text"] for reason in told["reasons"]), seed
            assert PENDING[codes[0]].partition("{}")[0] in desk.do(f"bjobs -p -u all '{first_element(job)}'"), seed
            assert not (told["never"] and told["start_estimate"]), seed
            for advice in told["advice"]:
                as_owner = f"user {job.spec.request.user} {advice['command']}"
                assert in_copy(partial(paste, desk, as_owner, first_element(job))) == "RUN", (seed, advice)
                pasted += 1
    assert pasted > 30


def start_time(desk, element):
    """Jobs that reach their limit are taken to succeed, as the estimate says."""
    controller = desk.controller
    while not desk.job(element).run:
        moment = desk.cluster.next_event()
        controller.advance(moment)
        for job in controller.started():
            if job.state == "RUN" and job.run_time(moment) == job.spec.request.run_limit:
                controller.report(Ended(AttemptId.of(job), Outcome(moment, 0), Usage()))
        desk.cluster.move_to(moment)
        desk.cluster.catch_up()
    return repr(desk.job(element).run.started)


@pytest.mark.parametrize("seed", range(100, 108))
def test_an_estimate_comes_true_if_its_assumptions_do(seed):
    desk = random_desk(seed)
    for job in desk.waiting():
        if estimate := desk.json(f"user nobody why '{job.label}'")["start_estimate"]:
            assert float(in_copy(partial(start_time, desk, first_element(job)))) == estimate


def random_hosts(dice):
    hosts = {
        f"h{n}": (dice.randint(1, 4), dice.choice([4, 8, 16]), dice.choice("AB")) for n in range(dice.randint(2, 4))
    }
    tables = (
        f'[hosts.{name}]\nslots = {s}\nmem = "{mem}G"\nmodel = "{model}"\n' for name, (s, mem, model) in hosts.items()
    )
    return hosts, "[resources]\nlic.shared = 6\n" + "".join(tables)


@pytest.mark.parametrize("seed", range(25))
def test_each_host_is_counted_under_a_reason_that_is_true_of_it(seed):
    dice = random.Random(seed)
    hosts, toml = random_hosts(dice)
    desk, closed = Desk(toml), dice.choice([*hosts, None, None])
    for _ in range(4):
        desk.start(f'-n {dice.randint(1, 2)} -R "rusage[mem={dice.randint(1, 6)}G] span[hosts=1]"')
    desk.do(*[f"bkill {job.id}" for job in desk.waiting()], f"host {closed} close" if closed else "session")
    tasks, mem, model = dice.randint(1, 3), dice.choice([2, 5, 9]), dice.choice("AB")
    job = desk.start(f'-n {tasks} -R "select[model=={model}] rusage[mem={mem}G] span[hosts=1]"')
    while desk.job(job).run:
        job = desk.start(f'-n {tasks} -R "select[model=={model}] rusage[mem={mem}G] span[hosts=1]"')
    free = {status.host.name: status.free for status in desk.controller.hosts()}
    tests = {
        "select": lambda name: hosts[name][2] != model,
        "host_closed": lambda name: name == closed,
        "slots": lambda name: free[name]["slots"] < tasks,
        "resource": lambda name: free[name]["mem"] < mem * GB,
    }
    blamed = {name: next(code for code, fails in tests.items() if fails(name)) for name in hosts}
    told = desk.why(job, "--hosts")
    assert {r["code"]: r["hosts"] for r in told["reasons"]} == {c: [*blamed.values()].count(c) for c in blamed.values()}
    telltale = {"select": "select[", "host_closed": "closed", "slots": "slot", "resource": "of mem"}
    assert sorted(pick["host"] for pick in told["picks"]) == sorted(hosts)
    assert all(not pick["eligible"] and telltale[blamed[pick["host"]]] in pick["text"] for pick in told["picks"])


SPANS = {
    "": lambda used: True,
    "span[hosts=1]": lambda used: len(used) == 1,
    "span[ptile=2]": lambda used: max(used) <= 2 and used.count(1) <= 1,
}


@pytest.mark.parametrize("seed", range(25))
def test_never_agrees_with_brute_force_on_the_idle_cluster(seed):
    dice = random.Random(seed)
    hosts, toml = random_hosts(dice)
    desk = Desk(toml)
    desk.start(f"-n {sum(slots for slots, _, _ in hosts.values())}")
    desk.do("host h0 close")  # neither a busy host nor a closed one makes for never
    for _ in range(6):
        tasks, mem, lic = dice.randint(1, 7), dice.choice([1, 2, 4, 9]), dice.randint(0, 1)
        per_task, models, span = dice.random() < 0.5, dice.choice(["A", "B", "AB", "AB"]), dice.choice([*SPANS])
        same = dice.random() < 0.3

        could_run = False
        for counts in product(*(range(slots + 1) for slots, _, _ in hosts.values())):
            used = [(count, host) for count, host in zip(counts, hosts.values(), strict=True) if count]
            could_run |= (
                sum(counts) == tasks
                and lic * tasks <= 6
                and all(kind in models and mem * (n if per_task else 1) <= size for n, (_, size, kind) in used)
                and (not same or len({kind for _, (_, _, kind) in used}) == 1)
                and SPANS[span]([count for count, _ in used])
            )
        select = " || ".join(f"model=={model}" for model in models)
        usage = f"mem={mem}G{'/task' * per_task},lic={lic}/task"
        job = desk.start(f'-n {tasks} -R "select[{select}] rusage[{usage}] {span} {"same[model]" * same}"')
        assert desk.json(f"user nobody why {job}")["never"] is not could_run


@pytest.mark.parametrize("seed", range(200, 230))
def test_tracing_changes_no_decision_and_its_records_are_whole(seed):
    def trace(desk):
        desk.do(f"trace on {random.Random(seed).choice(['', '--lines 5', '--level summary', '3 6 9'])}")

    plain, traced = random_desk(seed), random_desk(seed, trace)
    for desk in (plain, traced):
        desk.do("advance 5h")
    for job_id in range(1, plain.controller.cluster_state.next_id):
        ours, theirs = (desk.job(job_id) for desk in (plain, traced))
        assert replace(ours, waits=()) == replace(theirs, waits=())
    places = [(record.session, record.position) for record in traced.controller.inspector.trace_records]
    assert places == sorted(set(places))
    for record in traced.controller.inspector.trace_records:
        assert bool(record.hosts) == (record.outcome == "dispatch")
        assert bool(record.reasons) == (record.outcome == "pend")
        path = ()
        for entry in record.entries:
            path += entry.path[-1:] if entry.kind == "begin" else ()
            assert entry.path == path
            path = path[:-1] if entry.kind == "end" else path
        assert path == ()
