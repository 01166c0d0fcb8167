import pytest
from hypothesis import given
from hypothesis import strategies as st

from xce.model import dependency
from xce.model.dependency import All, AnyOf, Not, dependency_text, parse_dependency
from xce.model.errors import XceError
from xce.model.indices import Indices

SPELLINGS = {
    "7": "done(7)",
    "prep*": "done(prep*)",
    "DONE ( 'my job' )": 'done("my job")',
    'ended("7")': 'ended("7")',
    "done(1st_step)": 'done("1st_step")',
    "exit(7, 2)": "exit(7, ==2)",
    "exit(7,>= 2)": "exit(7, >=2)",
    "done(sim[1-10:3])": "done(sim[1-10:3])",
    'done("sim[2]")': "done(sim[2])",
    "done(12[3])": "done(12[3])",
    "done(7[*])": "done(7[*])",
    "numdone(7,*)": "numdone(7, *)",
    "numexit(a, != 0)": "numexit(a, !=0)",
    "!(1||2)&&post_err(3)": "!(done(1) || done(2)) && post_err(3)",
}

# The text has a ^ in front of the fault.
FAULTS = {
    "^": "a condition such as done(1)",
    "done(1^": '")" but found the end',
    "done(1) ^done(2)": '"&&"',
    "done(1) ^& done(2)": '"&&"',
    "done(1)^)": 'but found ")"',
    "^dne(1)": 'Did you mean "done"?',
    "done(^'a)": "never closed",
    "done(^0)": "id from 1 up",
    "done(1, ^2)": "nothing more",
    "exit(1, ^x)": "whole number",
    "^numdone(1)": "needs a number of elements",
    "done(a^[3-1])": "must rise",
    "^external(1,'ready')": "not supported",
}


@pytest.mark.parametrize("text", SPELLINGS)
def test_a_condition_has_one_spelling(text):
    assert dependency_text(parse_dependency(text)) == SPELLINGS[text]


def test_not_binds_tightest_and_or_loosest():
    one, two, three = (dependency.Test("done", id) for id in (1, 2, 3))
    assert parse_dependency("1 || !2 && 3") == AnyOf((one, All((Not(two), three))))


@pytest.mark.parametrize("marked", FAULTS)
def test_an_error_points_at_the_fault(marked):
    with pytest.raises(XceError) as caught:
        parse_dependency(marked.replace("^", ""))
    message, _, caret = str(caught.value).splitlines()
    assert FAULTS[marked] in message
    assert caret.index("^") - 2 == marked.index("^")


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ("200,000 characters", "1&&" * 70_000 + "1"),
        ("nest 64", "!" * 5000 + "1"),
        ("1,000,000 elements in all", "1[1,3-600000] && 2[1,3-600000]"),
    ],
    ids=["length", "depth", "elements"],
)
def test_a_limit_is_stated(limit, text):
    with pytest.raises(XceError, match=limit):
        parse_dependency(text)


jobs = st.integers(1, 10**9) | st.text("ab1 -*.()&'é", min_size=1, max_size=6)
indices = st.none() | st.sets(st.integers(1, 20), min_size=1).map(sorted).map(Indices.of)
comparisons = st.none() | st.tuples(st.sampled_from(["==", "!=", ">", ">=", "<", "<="]), st.integers(0, 300))
leaves = st.one_of(
    st.builds(dependency.Test, st.sampled_from(["done", "started"]), jobs, st.none(), st.booleans(), st.none()),
    st.builds(dependency.Test, st.sampled_from(["exit", "numrun"]), jobs, indices, st.just(False), comparisons),
)


def combined(inner):
    several = st.lists(inner, min_size=2, max_size=3).map(tuple)
    return inner.map(Not) | several.map(All) | several.map(AnyOf)


@given(st.recursive(leaves, combined, max_leaves=6))
def test_print_and_parse_round_trip(condition):
    assert parse_dependency(dependency_text(condition)) == condition
