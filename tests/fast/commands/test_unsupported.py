"""What LSF has and XCE lacks is not called a typing mistake."""

import pytest


@pytest.mark.parametrize(
    "line",
    [
        "badmin diagnose",
        "badmin hrestart -f all",
        "lsadmin limrestart all",
        "bjobs -o 'jobid SRCJOBID:8'",
        "bhosts -o mig_alloc",
        "bqueues -o max_filelimit",
    ],
)
def test_the_refusal_says_that_lsf_has_it(sh, line):
    out, err, code = sh(line)
    assert (out, code, "LSF" in err, "did you mean" in err) == ("", 255, True, False)


@pytest.mark.parametrize(("line", "meant"), [("badmin hclse", "hclose"), ("bjobs -o jobdi", "jobid")])
def test_a_typing_mistake_still_gets_a_suggestion(sh, line, meant):
    assert f"did you mean {meant}?" in sh(line).err
