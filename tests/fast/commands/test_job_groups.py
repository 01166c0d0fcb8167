"""bgadd, bgmod, bgdel and bjgroup, and what users see of a job group's limit."""

import pytest

from xce.core.job_groups import administration
from xce.model.errors import ConfigError


def running(sh):
    return sh("bjobs -u all -r -noheader -o id").out.split()


def groups(sh):
    return {row[0]: " ".join(row[-2:]) for row in sh("bjgroup").rows[1:]}


def test_the_commands_answer_as_lsf_does(sh):
    assert sh("bjgroup -s /a") == ("", "No job group found\n", 255)
    assert sh("bgadd -L 2 /a/b") == ("Job group </a/b> is added.\n", "", 0)
    sh.start("-g /a/b/c -n 2 work", "-g /a/b -J 'x[1-3]' work", "-g /a work", "-g /a -H work", "work")
    sh("bstop 1")
    sh.finish(3)
    assert sh("bjgroup -s /a").out == (
        "GROUP_NAME         NJOBS   PEND    RUN  SSUSP  USUSP FINISH  SLA   JLIMIT  OWNER\n"
        "/a                     6      3      1      0      1      1   ()      2/-  ann\n"
        "/a/b                   4      2      1      0      1      0   ()      2/2  ann\n"
        "/a/b/c                 1      0      0      0      1      0   ()      1/-  ann\n"
    )
    assert sh("bjgroup -N /a/b").rows[1:] == [["/a/b", "5", "2", "1", "0", "2", "0", "()", "ann"]]
    assert " The specified job group has reached its job limit (/a/b);" in sh("bjobs -p 2").out
    assert sh("bgmod -Ln /a/b") == ("Job group /a/b is modified.\n", "", 0)
    assert "has unfinished jobs" in sh("bgdel /a").err
    sh("bkill -r 0")
    assert sh("bgdel /a") == ("Job group /a is deleted.\n", "", 0)
    assert groups(sh) == {}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bgadd /a", "/a: Job group already exists"),
        ("bgadd a", "Bad/empty job group name"),
        ("bgadd /", "Bad/empty job group name"),
        ("bgadd /x//y", "Bad/empty job group name"),
        ("bgadd " + "/x" * 17, "16 levels"),
        ("bgadd /x /y", "Give one job group"),
        ("bgadd -L -1 /x", "whole number"),
        ("bgadd -L 99999999999999999999 /x", "whole number"),
        ("bgadd -L 6 /a/b/c", "/a allows 5"),
        ("bgadd -sla gold /x", "does not support"),
        ("bgmod /a", "Give one of"),
        ("bgmod -u 'a b' /a", "Bad user name"),
        ("bgmod -L 1 /x", "/x: Job group does not exist"),
        ("bgdel -c /x", "/x: Job group does not exist"),
    ],
)
def test_bad_input_changes_nothing(sh, line, message):
    sh("bgadd -L 5 /a")
    out, err, code = sh(line)
    assert (out, code, groups(sh)) == ("", 255, {"/a": "0/5 ann"})
    assert message in err


def test_a_group_belongs_to_its_creator_and_to_the_owners_above_it(sh, monkeypatch):
    sh("bgadd /a")
    sh("bgadd /a/b", user="bob")
    assert [sh("bgmod -L 1 /a/b", user=user).code for user in ("ann", "bob", "root", "cy")] == [0, 0, 0, 255]
    assert "User permission denied" in sh("bgdel /a", user="bob").err
    sh("bgmod -u cy /a")
    assert sh("bgmod -L 1 /a").code == 255
    monkeypatch.setattr(administration, "MAX_OWNED", 1)
    assert "may own 1 job groups" in sh("bgadd /c", user="cy").err


def test_with_strict_lsf_an_owner_controls_all_jobs_and_bkill_spares_subgroups(sh):
    sh("bgadd /a")
    sh.start("-g /a work", "-g /a/b work", user="bob")
    assert "User permission denied" in sh("bstop 2").err
    sh.set(strict_lsf=True)
    assert [sh(line).code for line in ("bstop 2", "bresume 2", "bmod -W 1 2")] == [0, 0, 255]
    assert sh("bkill 2", user="cy").code == 255
    assert sh("bkill -u all -g /a 0").out == "Job <1> is being terminated\n"


def test_bgdel_in_bulk_deletes_only_what_is_empty_and_chosen(sh):
    for path in ("/a/x", "/a/y", "/b/x", "/c"):
        sh(f"bgadd {path}")
    sh("bgadd /b/theirs", user="bob")
    sh.submit("-g /a/x work")
    assert sh("bgdel -c /a").out == "Job group /a/y is deleted.\n"
    sh("bgdel 0")
    assert list(groups(sh)) == ["/a", "/a/x", "/b", "/b/theirs"]
    sh("bgdel -u all 0", user="root")
    assert list(groups(sh)) == ["/a", "/a/x"]


def test_a_limit_applies_at_once_to_jobs_that_are_already_queued(sh):
    sh.submit(*["-g /a/b work"] * 6)
    for line, ids in [("-L 0", ""), ("-L 2", "12"), ("-L 1", "12"), ("-L 3", "123"), ("-Ln", "123456")]:
        sh(f"bgmod {line} /a")
        sh.cluster.catch_up()
        assert running(sh) == list(ids)


def test_free_places_go_by_queue_priority_btop_and_age(sh):
    sh("bgadd -L 1 /a")
    sh.start(*["-g /a work"] * 4, "-g /a -sp 90 work", "-g /a -q short work")
    sh("btop 4")
    sh("bbot 1")
    order = []
    while now := running(sh):
        order += now
        sh.finish(now[0])
        sh.cluster.catch_up()
    assert order == list("654231")


def test_bmod_moves_a_started_job_only_to_where_there_is_room(sh):
    sh("bgadd -L 1 /a")
    sh.start("-g /a work", "-g /a work", "work")
    assert "no room for the job in job group /a" in sh("bmod -g /a/new 3").err
    assert sh("bmod -g /a/new 1").code == sh("bmod -gn 1").code == 0
    sh.cluster.catch_up()
    assert (running(sh), groups(sh)) == (["1", "2", "3"], {"/a": "1/1 ann", "/a/new": "0/- ann"})


def test_implicit_groups_go_an_hour_after_their_last_job(sh):
    sh("bgadd /a/kept")
    sh.start("-g /a/b/c sleep 10", "-g /d/e sleep 2000", "-g /f sleep 10", "-g " + "/deep" * 500 + " sleep 10")
    sh("bgmod -L 1 /f")
    sh.cluster.advance(3600)
    assert len(groups(sh)) == 7 + 16
    sh.cluster.advance(20)
    assert list(groups(sh)) == ["/a", "/a/kept", "/d", "/d/e", "/f"]
    sh("bgdel /a/kept")
    sh.cluster.advance(3601)
    assert list(groups(sh)) == ["/f"]


def test_the_sites_default_group_gives_users_only_their_own_level(sh):
    sh.set(default_job_group="/all/%p/%u")
    sh.submit("-P chip work", "-g /mine work")
    assert groups(sh) == {"/all": "0/- root", "/all/chip": "0/- root", "/all/chip/ann": "0/- ann", "/mine": "0/- ann"}


def test_nobody_gains_control_of_others_default_group_by_creating_it_first(sh):
    sh.set(default_job_group="/all/%p/%u")
    for path in ("/all", "/all/chip", "/all/chip/ann"):
        assert "default job group gives it to" in sh(f"bgadd -L 0 {path}", user="eve").err
    sh.submit("-g /all/chip/ann/x work", user="eve")
    assert sh("bgadd -L 1 /all/soc/eve", user="eve").code == sh("bgadd -L 2 /all/soc/bob", user="root").code == 0
    owners = {path: row.split()[1] for path, row in groups(sh).items() if not row.endswith("root")}
    assert owners == {"/all/chip/ann": "ann", "/all/chip/ann/x": "eve", "/all/soc/eve": "eve"}


def test_an_earlier_submission_gives_no_control_of_a_declared_group(sh):
    sh.submit("-g /a/x work")
    sh.configure('[job_groups]\n"/a/b".limit = 2')
    assert "User permission denied" in sh("bgmod -Ln /a/b").err


def test_a_declared_group_is_applied_when_its_entry_changes(sh):
    sh.configure('[job_groups]\n"/a/b" = { limit = 2, owner = "ann" }\n"/c".limit = 1\n"/d".limit = 1')
    sh("bgmod -L 7 /a/b")
    sh("bgdel /d", user="root")
    sh.configure('[job_groups]\n"/a/b" = { limit = 2, owner = "ann" }\n"/d".limit = 1')
    assert groups(sh) == {"/a": "0/- root", "/a/b": "0/7 ann", "/c": "0/- root"}
    sh.configure('[job_groups."/a/b"]\nlimit = 3')
    assert groups(sh)["/a/b"] == "0/3 root"
    with pytest.raises(ConfigError, match="a job group is /NAME"):
        sh.configure("[job_groups.a]")
