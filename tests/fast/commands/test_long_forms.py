"""What monitoring tools read in `bjobs -UF`, `bhosts -l` and `bqueues -l`, and the commands that list groups."""

import re

import pytest

from xce.commands.lsf.output import text
from xce.model.job import Usage
from xce.model.orders import AttemptId, Running
from xce.model.selection import JobRef

MB = 2**20
GROUPS = """
[groups.lab]
members = ["ann", "bob"]
shares = 3
[groups.a_rather_long_name]
members = ["cy"]
[users.bob]
shares = 2
[host_groups]
both = ["h1", "h2"]
[queues.fair]
picker = "fairshare"
hosts = ["both"]
"""


@pytest.fixture
def measured(sh):
    sh.start("-m h1 work")
    sh.cluster.advance(100)
    usage = Usage(90.0, 2 * MB, 3 * MB, 2, 77, avg_mem=MB, swap=5 * MB, threads=4)
    sh.cluster.controller.report(Running(AttemptId.of(sh.cluster.controller.find(JobRef(1))[0]), usage))
    return sh


def test_a_running_job_uncut(measured):
    lines = [line.partition(": ")[2] for line in measured("bjobs -u all -r -UF").out.splitlines()]
    assert lines[3:5] == [
        "Started 1 Task(s) on Host(s) <h1>, Allocated 1 Slot(s) on Host(s) <h1>, Execution CWD </home/ann>;",
        "Resource usage collected. The CPU time used is 90 seconds. IDLE_FACTOR(cputime/runtime):   0.90; "
        "MEM: 2 Mbytes; SWAP: 5 Mbytes; NTHREAD: 4; PROCESSES: 2; PGID: 77; PIDs: 77;",
    ]


def test_a_running_job_cut(measured):
    out = measured("bjobs -l").out
    assert f"{text.INDENT}IDLE_FACTOR(cputime/runtime):   0.90\n{text.INDENT}MEM: 2 Mbytes;  SWAP: 5 Mbytes;" in out
    assert " MEMORY USAGE:\n MAX MEM: 3 Mbytes;  AVG MEM: 1 Mbytes\n" in out
    assert max(map(len, out.splitlines())) <= text.LINE_WIDTH


@pytest.mark.parametrize(("to", "seconds"), [("h1", 90), ("fast", 30), ("turbo", 30), ("0.5", 180)])
def test_normalised_cpu_time(measured, to, seconds):
    measured.configure('[hosts.fast]\ncpuf = 3\nmodel = "turbo"\n')
    assert measured(f"bjobs -N {to} -noheader -o cpu_used").out == f"{seconds}.0 second(s)\n"


@pytest.mark.parametrize("to", ["0", "nan", "nowhere"])
def test_a_bad_cpu_factor(measured, to):
    assert measured(f"bjobs -N {to}") == (
        "",
        f"<{to}> is neither a host model, nor a host name, nor a CPU factor\n",
        255,
    )


def test_an_array_in_full_is_one_entry_with_its_limit_and_counts(sh):
    sh.start("-J 'a[1-9]%2' work")
    reply = sh("bjobs -A -UF 1")
    assert re.findall(r"Job <.*?>, Job Name <.*?>", reply.out) == ["Job <1>, Job Name <a[1-9]%2>"]
    assert list(zip(*reply.rows[-2:], strict=True))[:4] == [("NJOBS", "9"), ("PEND", "7"), ("DONE", "0"), ("RUN", "2")]


def load_of(sh, host):
    """The first table ends at an empty line."""
    table = sh(f"bhosts -l {host}").out.partition("CURRENT LOAD USED FOR SCHEDULING:\n")[2].partition("\n\n")[0]
    names, (first, *total), (second, *reserved) = map(str.split, table.splitlines())
    assert (first, second) == ("Total", "Reserved")
    return dict(zip(names, zip(total, reserved, strict=True), strict=True))


def test_a_hosts_load(sh):
    sh.start("-m h2 -gpu num=1 -R rusage[mem=4G] work")
    sh.cluster.controller.report_load("h2", {"ut": 0.25, "r1m": 1.5})
    load = load_of(sh, "h2")
    assert " ".join(load) == "r15s r1m r15m ut pg io ls it tmp swp mem slots"
    assert [load[name] for name in ("r1m", "ut", "mem", "slots")] == [
        ("1.5", "0.0"),
        ("25%", "0%"),
        ("60G", "4G"),
        ("3", "-"),
    ]
    assert re.search(r"ngpus_physical\n Total +1\n Reserved +1\n", sh("bhosts -l h2").out)
    sh.cluster.controller.set_unavailable("h1", "It does not answer")
    assert load_of(sh, "h1")["ut"] == ("-", "0%")
    assert sh("bhosts -X") == sh("bhosts")


def test_a_queues_host_groups_lead_to_their_hosts(sh):
    sh.configure(GROUPS)
    assert "\nHOSTS:  both/\n" in sh("bqueues -l fair").out
    assert sh("bmgroup -w -r both") == ("GROUP_NAME    HOSTS\nboth         h1 h2\n", "", 0)


def test_a_queues_statistics_have_lsfs_columns(sh):
    sh.start("-n 8 work", "-n 2 work")
    header, row = sh("bqueues -l normal").rows[5:7]
    assert " ".join(header) == "PRIO NICE STATUS MAX JL/U JL/P JL/H NJOBS PEND RUN SSUSP USUSP RSV PJOBS"
    assert " ".join(row) == "30 0 Open:Active - - - - 10 2 8 0 0 0 2"


def test_user_groups(sh):
    assert sh("bugroup -w") == ("", "No user group defined in the system\n", 255)
    sh.configure(GROUPS)
    assert sh("bugroup").rows == [["GROUP_NAME", "USERS"], ["lab", "ann", "bob"], ["a_rather_long_name", "cy"]]
    assert sh("bugroup -l lab").out == "GROUP_NAME:  lab\nUSERS:       ann bob\nSHARES:      [ann, 1] [bob, 2]\n\n"
    assert sh("bugroup -r zzz lab") == (sh("bugroup lab").out, "zzz: No such user/host group\n", 255)
    sh.set(strict_lsf=True)
    assert (sh("bugroup").rows[2][0], sh("bugroup -w").rows[2][0]) == ("a_rather_lon", "a_rather_long_name")


def share_tables(out):
    tables = re.findall(r"SHARE_INFO_FOR: (.*)\n USER/GROUP.*\n((?:.+\n)+)", out)
    return {title: [row.split() for row in rows.splitlines()] for title, rows in tables}


def test_the_share_tree(sh):
    sh.configure(GROUPS)
    sh.start("-q fair -n 6 work")
    sh.cluster.advance(3000)
    sh.submit("-q fair -n 8 work", user="bob")
    sh.submit("-q fair -n 8 work", user="dee")
    tables = share_tables(sh("bqueues -r fair").out)
    assert {title: [row[:4] for row in rows] for title, rows in tables.items()} == {
        "fair/": [["others", "1", "1.000", "0"], ["lab", "3", "0.334", "6"]],
        "fair/others/": [["dee", "1", "1.000", "0"]],
        "fair/lab/": [["bob", "2", "1.000", "0"], ["ann", "1", "0.143", "6"]],
    }
    assert int(tables["fair/lab/"][1][6]) == pytest.approx(6 * 3000, rel=0.01)
    assert list(share_tables(sh("bqueues -l fair").out)) == ["fair/"]
    assert "SHARE_INFO_FOR" not in sh("bqueues -r normal").out


def test_brief_accounting(sh):
    sh.start("-n 2 -J 'a[1-2]' sleep 30", "work s3cret")
    sh.cluster.advance(60)
    sh.finish(2)
    header, first, second, third = sh("bacct -b -u all", user="bob").rows[9:13]
    assert " ".join(header) == "U/UID QUEUE SUBMIT_TIME CPU_T WAIT TURNAROUND FROM EXEC_ON JOB_NAME"
    assert (first[:2], first[6:]) == (["ann", "normal"], ["0", "30", "login", "2*h1", "a[1]"])
    assert (second[-1], third[-1]) == ("a[2]", "(hidden)")


def test_open_ondemand_names_the_cluster_in_every_command(sh):
    sh.start("-m demo -n 8 work", "-m demo work")
    assert [row[2] for row in sh("bjobs -m demo -u ann -a -w -W").rows[1:]] == ["RUN", "PEND"]
    for command, state in (("bstop", "PSUSP"), ("bresume", "PEND"), ("bkill", "EXIT")):
        assert (sh(f"{command} -m demo 2").code, sh.state(2)) == (0, state)
    assert sh("bqueues -m demo") == sh("bqueues")
    assert "Bad host name, host group name or cluster name" in sh("bjobs -m other").err


def test_a_host_with_the_clusters_name_is_a_host(sh):
    sh.set(name="h2")
    sh.start("-m h2 work", "-m h1 work")
    assert sh("bjobs -m h2 -noheader -o 'jobid exec_host'").out == "1 h2\n"
