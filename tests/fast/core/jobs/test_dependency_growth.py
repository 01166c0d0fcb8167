"""The work that dependencies cause grows in step with the jobs. It is counted in calls and in stored bytes."""

import cProfile
from random import Random

import pytest
from msgspec import msgpack

from tests.fast.core.scheduler.site import Site, hosts
from xce.model.selection import Selection


def named(site, count):
    for number in range(count):
        site.submit(f"-J t{number}")
    return [f"finish {job}" for job in range(1, count + 1)]


def array(site, count):
    site.submit(f"-J 'a[1-{count}]'")
    return [f"finish 1[{index}]" for index in range(1, count + 1)]


def one(targets, options):
    def shape(site, count):
        ends = targets(site, count)
        site.submit(options.format(n=count, ids=" && ".join(map(str, range(1, count + 1)))))
        return ends

    return shape


def many(targets, options):
    def shape(site, count):
        ends = targets(site, count)
        for k in range(1, count + 1):
            site.submit(options.format(k=k))
        return ends

    return shape


def growing_pattern(site, count):
    for number in range(count):
        site.submit(f"-J t{number}"), site.submit("-ti -w 'done(t*)'")
    return [f"finish {2 * number + 1}" for number in range(count)]


def own_patterns(site, count):
    for number in range(count):
        site.submit(f"-J s{number}_a"), site.submit(f"-w 'done(s{number}_*)'")
    return [f"finish {2 * number + 1}" for number in range(count)]


def scattered_failures(site, count):
    ends, random = one(array, "-J 'b[1-{n}]%5' -w 'done(a[*])'")(site, count), Random(1)
    return [f"{line} {random.randrange(2)}" for line in random.sample(ends, count)]


def killed_and_requeued(site, count):
    many(array, "-w 'done(a[{k}]) && numexit(a,0)'")(site, count)
    return ["bkill 1", "brequeue -e 1", "session", "finish 1"]


def chain(site, count):
    site.submit()
    for before in range(1, count + 1):
        site.submit(f"-ti -w {before}")
    return ["finish 1 1"]


SHAPES = {
    "range": one(array, "-w 'done(a[1-{n}])'"),
    "exit code": one(array, "-w 'exit(a,>1) || ended(a)'"),
    "pattern with -ti": one(named, "-ti -w 'done(t*)'"),
    "negated pattern": one(named, "-w '!(!done(t*) || exit(t*))'"),
    "list of ids": one(named, "-ti -w '{ids}'"),
    "element by element": one(array, "-ti -J 'b[1-{n}]' -w 'done(a[*]) && started(a)'"),
    "many on a pattern": many(named, "-w 'done(t*)'"),
    "many on an array": many(array, "-ti -w 'done(a)'"),
    "each on its element": many(array, "-w 'done(a[{k}])'"),
    "each on its range": many(array, "-ti -w 'done(a[1-{k}])'"),
    "each on its number": many(array, "-w 'numdone(a,>={k})'"),
    "growing pattern": growing_pattern,
    "each on its pattern": own_patterns,
    "scattered failures": scattered_failures,
    "killed and requeued": killed_and_requeued,
    "chain": chain,
}


def work(shape, count):
    site, stored = Site(hosts(count)), []
    site.cluster.on_commit = lambda changes: stored.append(len(msgpack.encode(changes.jobs)))
    with cProfile.Profile() as profile:
        ends = shape(site, count)
        site.do("session", "bjobs -p")
        site.restarted()
        site.do(*ends)
    left = [job for job in site.controller.select(Selection()) if job.condition and not job.outcome]
    assert bool(left) == (shape is scattered_failures)
    return sum(entry.callcount for entry in profile.getstats()), sum(stored)


@pytest.mark.parametrize("shape", SHAPES)
def test_five_times_the_jobs_take_at_most_six_times_the_work(shape):
    work(SHAPES[shape], 3)  # imports and caches
    (few_calls, few_bytes), (calls, stored) = work(SHAPES[shape], 40), work(SHAPES[shape], 200)
    assert calls < 6 * few_calls
    assert stored < 6 * few_bytes
