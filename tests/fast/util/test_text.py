import pytest

from xce.util.text import columns, duration, nearest, size


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("nromal", "normal"), ("NORMAL", "normal"), ("-Wx", "-W"), ("-wx", "-w"), ("gpu", "ngpus_physical"), ("zz", None)],
)
def test_the_nearest_name(typed, meant):
    assert nearest(typed, ["normal", "-W", "-w", "ngpus_physical"]) == meant


@pytest.mark.parametrize(
    ("seconds", "text"), [(-1, "0 s"), (0.26, "0.3 s"), (59.7, "1 min"), (4830, "1 h 20 min"), (86401, "1 d")]
)
def test_a_duration_has_its_two_largest_units(seconds, text):
    assert duration(seconds) == text


def test_an_empty_column_takes_no_room():
    assert list(columns([("a", "", "1"), ("bb", "", "20")], right=[2], indent="")) == ["a    1", "bb  20"]


def test_an_exact_duration_has_every_unit():
    assert (duration(90061), duration(90061, exact=True)) == ("1 d 1 h", "1 d 1 h 1 min 1 s")


def test_sizes():
    amounts = (0, 1536, 4000 * 2**20, 1536 * 2**20, 12_345_678)
    assert [size(amount) for amount in amounts] == ["0 MB", "1.5 KB", "4000 MB", "1.5 GB", "11.77 MB"]
