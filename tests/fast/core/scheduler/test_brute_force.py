"""On small clusters, a job is placed exactly when trying every assignment of tasks to hosts finds a way."""

from collections import Counter
from itertools import product
from random import Random
from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fast.core.scheduler.site import Site


class Machine(NamedTuple):
    slots: int
    mem: int
    gpus: int
    model: str
    rack: str


class Term(NamedTuple):
    tasks: int
    select: str
    uses: dict  # resource: (amount, scope)
    span: str
    size: int
    same: bool
    cu: str

    def __str__(self):
        rusage = ",".join(
            f"{name}={amount}{'G' * (name == 'mem')}/{scope}" for name, (amount, scope) in self.uses.items()
        )
        span = {"": "", "stripe": "stripe", "hosts": "hosts=1"}.get(self.span, f"{self.span}={self.size}")
        sections = {"select": self.select, "rusage": rusage, "span": span, "same": "model" * self.same, "cu": self.cu}
        return " ".join(f"{name}[{text}]" for name, text in sections.items() if text)


SELECTS = {
    "type==any": lambda host: True,
    "model==A": lambda host: host.model == "A",
    "ngpus>0": lambda host: host.gpus > 0,
    "maxmem>4G": lambda host: host.mem > 4,
}
UNITS = {
    "": lambda shares: True,
    "maxcus=1": lambda shares: len(shares) <= 1,
    "maxcus=2:pref=minavail": lambda shares: len(shares) <= 2,
    "pref=bestfit": lambda shares: True,
    "balance": lambda shares: max(shares) - min(shares) <= 1,
}
SCOPES = {"mem": ("task", "host", "job"), "lic": ("task", "host", "job"), "ngpus_physical": ("task", "host")}


def draw_term(random, most_tasks):
    uses = {
        name: (random.randint(1, 3 if name == "mem" else 1), random.choice(scopes))
        for name, scopes in SCOPES.items()
        if random.random() < (0.6 if name == "mem" else 0.2)
    }
    span = random.choice(["", "", "", "hosts", "ptile", "block", "stripe"])
    cu = random.choice(list(UNITS)) if most_tasks > 3 and random.random() < 0.3 else ""
    cu = "" if cu == "balance" and span in ("ptile", "block") else cu
    select = random.choice(["type==any", *SELECTS, "type==any"])
    size = random.randint(1, 3)
    tasks = random.randint(1, most_tasks)
    return Term(
        max(size, tasks // size * size) if span == "block" else tasks,
        select,
        uses,
        span,
        size,
        random.random() < 0.2,
        cu,
    )


def is_laid_out(term, counts, machines):
    used = sorted(filter(None, counts), reverse=True)
    racks = Counter()
    for count, machine in zip(counts, machines, strict=True):
        racks[machine.rack] += count
    spans = {
        "hosts": len(used) == 1,
        "ptile": all(count == term.size for count in used[:-1]) and used[-1] <= term.size,
        "block": all(count % term.size == 0 for count in used),
    }
    chosen = [machine for count, machine in zip(counts, machines, strict=True) if count]
    return (
        spans.get(term.span, True)
        and all(map(SELECTS[term.select], chosen))
        and (not term.same or len({machine.model for machine in chosen}) == 1)
        and UNITS[term.cu](list((+racks).values()))
    )


def cost(term, counts, first):
    spent = Counter({("slots", host): count for host, count in enumerate(counts)})
    for name, (amount, scope) in term.uses.items():
        for host, count in enumerate(counts):
            times = {"task": count, "host": count > 0, "job": host == first}[scope]
            spent[name, None if name == "lic" else host] += amount * times
    return spent


def is_affordable(spent, machines, licences, limit):
    has = {"slots": "slots", "mem": "mem", "ngpus_physical": "gpus"}
    kind, most = limit
    slots = [spent["slots", host] for host in range(len(machines))]
    return {"none": 0, "all": sum(slots), "each": max(slots), "some": sum(slots[:2])}[kind] <= most and all(
        amount <= (licences if host is None else getattr(machines[host], has[name]))
        for (name, host), amount in spent.items()
    )


def can_be_placed(terms, machines, licences, limit, spent=None):
    if not terms:
        return True
    term = terms[0]
    for counts in product(*(range(min(term.tasks, machine.slots) + 1) for machine in machines)):
        if sum(counts) == term.tasks and is_laid_out(term, counts, machines):
            for first in (host for host, count in enumerate(counts) if count):
                total = cost(term, counts, first) + (spent or Counter())
                if is_affordable(total, machines, licences, limit) and can_be_placed(
                    terms[1:], machines, licences, limit, total
                ):
                    return True
    return False


def toml_of(machines, licences, limit):
    scope = {"all": "", "each": 'per = ["host"]', "some": 'hosts = ["h0", "h1"]'}.get(limit[0])
    return (
        f'[resources]\nlic.shared = {licences}\nrack.type = "string"\n'
        + "".join(
            f'[hosts.h{n}]\nslots = {slots}\nmem = "{mem}G"\ngpus = {gpus}\n'
            f'model = "{model}"\nresources.rack = "{rack}"\n'
            for n, (slots, mem, gpus, model, rack) in enumerate(machines)
        )
        + ("" if scope is None else f"[limits.most]\nslots = {limit[1]}\n{scope}\n")
    )


def check(seed):
    random = Random(seed)
    machines = [
        Machine(
            random.randint(1, 4), random.randint(1, 8), random.randint(0, 2), random.choice("AB"), random.choice("pqr")
        )
        for _ in range(random.randint(2, 4))
    ]
    licences = random.randint(1, 5)
    limit = (random.choice(["none", "none", "all", "each", "some"]), random.randint(1, 5))
    site = Site(toml_of(machines, licences, limit))
    for _ in range(10):
        size = random.choice([1, 1, 2, 3])
        terms = [draw_term(random, 7 if size == 1 else 3) for _ in range(size)]
        last = terms[-1]
        most = last.tasks + random.choice([0, 0, 3])
        before = sum(term.tasks for term in terms[:-1])
        text = (
            " + ".join([*(f"{term.tasks}*{{{term}}}" for term in terms[:-1]), f"{{{last}}}"]) if before else str(last)
        )
        options = f"-n {before + last.tasks},{before + most} -R '{text}'"
        job = site.start(options)

        fitting = (
            before + tasks
            for tasks in range(most, last.tasks - 1, -1)
            if can_be_placed([*terms[:-1], last._replace(tasks=tasks)], machines, licences, limit)
        )
        run = site.job(job).run
        assert (run and run.allocation.tasks) == next(fitting, None), f"{options}\n{site.toml}"
        if run:
            assert is_valid(run.allocation, terms, machines, licences, limit), f"{options}\n{site.toml}"
        else:
            assert not {"new", "error", "search_limit"} & set(site.codes(job))
            assert site.controller.never(site.job(job))
        site.do(f"bkill {job}")


def is_valid(allocation, terms, machines, licences, limit):
    buckets, spent = list(allocation.buckets), Counter()
    for term in terms:
        counts, first = [0] * len(machines), int(buckets[0].host[1:])
        while buckets and (term is terms[-1] or sum(counts) < term.tasks):
            bucket = buckets.pop(0)
            counts[int(bucket.host[1:])] += bucket.tasks
        if not is_laid_out(term, counts, machines):
            return False
        spent += cost(term, counts, first)
    return is_affordable(spent, machines, licences, limit)


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_a_job_gets_the_most_tasks_that_brute_force_finds_room_for(seed):
    check(seed)
