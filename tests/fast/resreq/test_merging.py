import pytest
from hypothesis import given
from hypothesis import strategies as st

from xce.resreq import ResreqError, Span, amount_at, canonical, effective, parse, terms, unhonoured
from xce.resreq.outline import layout


@pytest.mark.parametrize(
    ("job", "merged"),
    [
        (["a", "select[b || c]", "a"], "select[a && (b || c)]"),
        (["order[ut]", "order[-ut:mem]"], "order[ut:mem]"),
        (["rusage[mem=1]", "", "rusage[tmp=2]"], "rusage[mem=1,tmp=2]"),
        (["rusage[mem=9]", "rusage[mem=1]"], "rusage[mem=9]"),
        (["rusage[a=1||b=1]", "rusage[mem=1]"], "rusage[a=1,mem=1 || b=1,mem=1]"),
        (["same[type] span[hosts=1]", "same[model] span[hosts=1]"], "span[hosts=1] same[type:model]"),
    ],
)
def test_several_options_merge(job, merged):
    assert canonical(effective(job)) == merged


@pytest.mark.parametrize(
    ("job", "queue", "merged"),
    [
        ("a order[ut] same[type]", "b order[mem] same[model]", "select[a && b] order[ut] same[type:model]"),
        ("rusage[mem=100]", "rusage[mem=200:lic=1]", "rusage[mem=100,lic=1]"),
        ("rusage[mem=300]", "rusage[mem=200:duration=5:decay=1]", "rusage[mem=300:duration=5:decay=1]"),
        ("span[hosts=-1]", "span[hosts=1] affinity[core]", "span[hosts=-1] affinity[core(1)]"),
        ("1*{a} + 2*{b}", "c same[model]", "1*{select[a && c]} + 2*{select[b && c]}"),
        ("{a} || {b}@5", "rusage[mem=1]", "{select[a] rusage[mem=1]} || {select[b] rusage[mem=1]}@5"),
        ("", "1*{a} + 2*{b}", "1*{select[a]} + 2*{select[b]}"),
        ("c", "1*{a} + 2*{b}", "select[c]"),
    ],
)
def test_the_job_wins_over_its_queue(job, queue, merged):
    assert canonical(effective([job], queue=queue)) == merged


@pytest.mark.parametrize(
    ("job", "gpu", "merged"),
    [
        ("", "-", "rusage[ngpus_physical=1]"),
        ("", "mode=exclusive_process:num=2/task:j_exclusive=yes", "rusage[ngpus_physical=2/task]"),
        ("rusage[mem=1]", "gmodel=V100-16G", "rusage[mem=1,ngpus_physical=1:gmodel=V100:gmem=16384]"),
        ("rusage[ngpus_physical=4]", "num=2:gmem=1G", "rusage[ngpus_physical=4:gmem=1024]"),
    ],
)
def test_the_gpu_string_becomes_rusage(job, gpu, merged):
    assert canonical(effective([job], gpu)) == merged


@pytest.mark.parametrize(
    ("job", "gpu", "cause"),
    [
        (["span[hosts=1]", "span[ptile=2]"], None, "An earlier -R has a different one"),
        (["1*{a}", "b"], None, "must be the only -R"),
        (["a"] * 4097, None, "4,096 -R options"),
        ([f"rusage[a{n}=1||b{n}=1]" for n in range(7)], None, "more than 64"),
        ([], "nun=2", 'Error in -gpu. .* Did you mean "num"'),
        ([], "num=2:num=3", "given twice"),
    ],
)
def test_what_cannot_merge_is_refused(job, gpu, cause):
    with pytest.raises(ResreqError, match=cause):
        effective(job, gpu)


def test_settings_without_effect_are_named():
    notes = unhonoured(effective(["span[gtile=2]"], "mps=yes,shared:aff=no:glink=yes:mig=3/2:gvendor=amd"))
    assert {note.split()[0] for note in notes} == {"gtile=2", "mps=yes", "glink=yes", "mig=3/2", "gvendor=amd"}


@pytest.mark.parametrize(
    ("text", "asked", "hosts", "ranges"),
    [
        ("", None, None, [(1, 1)]),
        ("1*{a} + 8*{b}", None, None, [(1, 1), (8, 8)]),
        ("1*{a} + 8*{b}", (4, 12), None, [(1, 1), (8, 8)]),
        ("2*{a} + {b}", (1, 10), None, [(2, 2), (1, 8)]),
        ("span[block=4]", (3, 14), None, [(4, 12)]),
        ("", None, 3, [(3, 3)]),
        ("span[ptile=4]", None, 3, [(12, 12)]),
    ],
)
def test_tasks_are_shared_out(text, asked, hosts, ranges):
    assert [term[1:] for term in terms(parse(text), asked, hosts)] == ranges


@pytest.mark.parametrize(
    ("text", "asked", "cause"),
    [
        ("1*{a} + 8*{b}", (8, 8), "add up to 9 tasks, but -n asks for 8"),
        ("2*{a} + {b}", None, "-n must give"),
        ("2*{a} + {b}", (2, 2), "leaves none"),
        ("span[block=4]", (5, 7), "Blocks of 4"),
    ],
)
def test_a_task_count_that_does_not_suit_is_refused(text, asked, cause):
    with pytest.raises(ResreqError, match=cause):
        terms(parse(text), asked)


def test_an_amount_follows_its_phases():
    assert [amount_at([(600, 600, True)], t) for t in (0, 300, 600)] == [600, 300, 0]
    phases = [(500, 20, False), (400, 10, True), (300, None, False)]
    assert [amount_at(phases, t) for t in (19, 20, 25, 30, 10**9)] == [500, 400, 350, 300, 300]


def partitions(total, largest):
    if not total:
        yield ()
    for first in range(1, min(total, largest) + 1):
        yield from ((first, *rest) for rest in partitions(total - first, first))


@given(
    st.sampled_from(["any", "hosts", "ptile", "block", "stripe"]),
    st.integers(1, 5),
    st.integers(1, 8),
    st.integers(0, 4),
)
def test_the_bounds_on_a_layout_are_exact(kind, size, least, extra):
    least, most = (size * min(least, 2), size * min(least + extra, 3)) if kind == "block" else (least, least + extra)
    allows = {
        "any": lambda plan: True,
        "hosts": lambda plan: len(plan) == min(size, sum(plan)),
        "ptile": lambda plan: set(plan[:-1]) <= {size} and plan[0] <= size,
        "block": lambda plan: not any(tasks % size for tasks in plan),
        "stripe": lambda plan: plan[0] <= size,
    }[kind]
    plans = [plan for tasks in range(least, most + 1) for plan in partitions(tasks, tasks) if allows(plan)]
    hosts, buckets = [len(plan) for plan in plans], [tasks for plan in plans for tasks in plan]
    assert layout(Span(kind, size), least, most) == ((min(hosts), max(hosts)), (min(buckets), max(buckets)))
