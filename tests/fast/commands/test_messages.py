"""bpost, bread and bstatus."""

import pytest


def test_a_message_replaces_the_one_with_its_index_and_anyone_reads_it(sh):
    sh.start("work")
    for line in ("bpost -d first 1", "bpost -i 3 -d 'step 3' 1", "bstatus -d half 1"):
        assert sh(line) == ("", "", 0)
    header, row = sh("bread -i 3 1", user="bob").rows
    assert header == ["JOBID", "MSG_ID", "FROM", "POST_TIME", "DESCRIPTION"]
    assert row[:3] + row[-2:] == ["1", "3", "ann", "step", "3"]
    assert sh("bstatus 1").rows[1][-1] == sh("bread 1").rows[1][-1] == "half"
    listing = sh("bjobs -l 1").out.partition("EXTERNAL MESSAGES:")[2]
    assert ("half" in listing, "step 3" in listing, "first" in listing) == (True, True, False)


@pytest.mark.parametrize("before", ["bstop 1", "bkill 1"])
def test_an_element_has_its_own_messages_whether_it_waits_or_has_finished(sh, before):
    sh.submit("-J 'a[1-4]' work")
    sh("bpost -d all 1"), sh(before)
    counts = dict(sh.cluster.controller.counts(1))
    for index in (2, 4):
        assert sh(f"bpost -d own{index} 1[{index}]").code == 0
        sh.cluster.session()
    assert [sh(f"bread 1[{index}]").rows[1][-1] for index in range(1, 5)] == ["all", "own2", "all", "own4"]
    assert len(sh("bjobs -a -noheader 1").rows) == 4
    assert sh.cluster.controller.counts(1) == counts


@pytest.mark.parametrize(
    ("line", "user", "cause"),
    [
        ("bpost -d x 1", "bob", "User permission denied"),
        ("bpost -d x 2", "bob", "User permission denied"),
        ("bpost -d x 9", "ann", "No matching job"),
        ("bpost -i 128 -d x 1", "ann", "from 0 to 127"),
        (f"bpost -d {'x' * 513} 1", "ann", "512 characters"),
        ("bpost 1", "ann", "with -d"),
        ("bpost -a file 1", "ann", "no attached files"),
        ("bread 1", "ann", "No message"),
    ],
)
def test_refusals(sh, line, user, cause):
    sh.start("work", "work")
    sh.finish(2)
    reply = sh(line, user=user)
    assert (reply.code, cause in reply.err) == (255, True)
