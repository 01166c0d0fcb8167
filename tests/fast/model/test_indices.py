import pytest
from hypothesis import given
from hypothesis import strategies as st

from xce.model.errors import XceError
from xce.model.indices import Indices

sets = st.sets(st.integers(1, 30))


@pytest.mark.parametrize(
    ("text", "members", "shown"),
    [
        ("1-10:2,15", [1, 3, 5, 7, 9, 15], "1-9:2,15"),
        (" 7 , 2 - 3 ", [2, 3, 7], "2-3,7"),
        ("1-5:2,2-6:2", [1, 2, 3, 4, 5, 6], "1-6"),
        ("4-4:9", [4], "4"),
    ],
)
def test_ranges_are_read(text, members, shown):
    indices = Indices.parse(text)
    assert (list(indices), len(indices), str(indices)) == (members, len(members), shown)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "START-END"),
        ("1-", "START-END"),
        ("1,,2", "START-END"),
        ("0-3", "must rise"),
        ("5-1", "must rise"),
        ("1-5:0", "must rise"),
        ("2147483648", "at most 2147483647"),
        ("1-5,5-9", "5 is given twice"),
        ("1-1000001", "1,000,000 elements"),
    ],
)
def test_wrong_ranges_are_refused(text, cause):
    with pytest.raises(XceError, match=cause):
        Indices.parse(text)


def test_a_million_elements_stay_ranges():
    assert Indices.parse("1-1000000").without(500).runs == ((1, 499, 1), (501, 1_000_000, 1))


@given(sets, sets, st.integers(1, 30))
def test_indices_behave_as_a_set(members, chosen, index):
    indices = Indices.of(sorted(members))
    assert (list(indices), len(indices), index in indices) == (sorted(members), len(members), index in members)
    assert list(indices.without(index)) == sorted(members - {index})
    for wanted in (chosen, {index}):
        inside, outside = indices.split(Indices.of(sorted(wanted)))
        assert (list(inside), list(outside)) == (sorted(members & wanted), sorted(members - wanted))
    if members:
        assert Indices.parse(str(indices)) == indices
        assert (indices.first, indices.last) == (min(members), max(members))
