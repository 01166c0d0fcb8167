import csv
import re
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xce.sim import spool
from xce.sim.configs import load_config
from xce.sim.study import run_replay, set_up
from xce.sim.workload import Arrival, Workload

LOGS = Path(__file__).parent / "logs"
EXAMPLE = Path(__file__).parents[3] / "examples/simulator"
POOL = 8


def workload_of(jobs):
    workload = Workload("made up", procs=POOL)
    workload.arrivals.extend(Arrival(str(n), *job, f"user{n % 3}") for n, job in enumerate(jobs))
    return workload


def textbook_starts(jobs, backfill):
    """FCFS and EASY, second by second, for jobs of (submit, length, tasks, limit)."""
    starts, now = {}, 0
    while len(starts) < len(jobs):
        ends = {n: start + min(jobs[n][1], jobs[n][3]) for n, start in starts.items()}
        if now in ends.values() or any(job[0] == now for job in jobs):
            running = [(starts[n] + jobs[n][3], jobs[n][2]) for n in starts if ends[n] > now]
            head = None
            for n in sorted(set(range(len(jobs))) - set(starts), key=lambda n: (jobs[n][0], n)):
                submit, _, tasks, limit = jobs[n]
                trial = [*running, (now + limit, tasks)]
                if submit > now or (head and not backfill):
                    break
                if used(trial, now) <= POOL and (not head or used(trial, head[0]) + head[1] <= POOL):
                    starts[n], running = now, trial
                elif not head:
                    head = (min(end for end, _ in running if used(running, end) + tasks <= POOL), tasks)
        now += 1
    return starts


def used(running, moment):
    return sum(tasks for end, tasks in running if end > moment)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(0, 12), st.integers(1, 9), st.integers(1, POOL), st.integers(1, 12)),
        min_size=1,
        max_size=14,
    ),
    st.sampled_from(["none", "easy"]),
)
def test_starts_are_the_textbook_s_even_with_many_ties(jobs, backfill):
    workload = workload_of(jobs)
    done = run_replay(workload, set_up(workload, load_config(None), backfill=backfill), keep_results=True)
    assert {int(result.id): result.start for result in done.results} == textbook_starts(jobs, backfill == "easy")


def test_kth_gives_the_published_slowdown(xce, shared_data):
    facts = xce("sim", "run", shared_data / "traces/KTH-SP2-1996-2.1-cln.swf.gz", "--json")
    assert (facts["jobs"], facts["mean_wait"], facts["mean_bsld"], facts["max_wait"]) == (28467, 6837.49, 92.73, 262194)


@pytest.mark.parametrize(
    ("settings", "first"),
    [("", "heavy"), ('[cluster]\npicker = "fairshare"', "light"), ('[queues.normal]\npicker = "fairshare"', "light")],
)
def test_past_use_counts_wherever_the_picker_is_fair_share(tmp_path, settings, first):
    (tmp_path / "xce.toml").write_text(settings)
    workload = Workload("made up", procs=1)
    jobs = [(0, "heavy"), (1, "heavy"), (2, "light")]
    workload.arrivals.extend(Arrival(str(submit), submit, 3600, 1, None, user) for submit, user in jobs)
    done = run_replay(workload, set_up(workload, load_config(tmp_path / "xce.toml")), keep_results=True)
    assert [result.user for result in done.results if result.start == 3600] == [first]


def test_figures_and_starts(xce):
    facts = xce("sim", "run", LOGS / "jobs.swf", "--json", "--starts", "starts")
    assert Path("starts").read_text() == "1 0\n2 3600\n3 120\n4 5400\n5 1200\n"
    wanted = {
        "trace": "jobs.swf",
        "policy": "easy",
        "jobs": 5,
        "procs": 8,
        "mean_wait": (3540 + 5220) / 5,
        "mean_bsld": round((3 + 5340 / 1800 + 95220 / 90000) / 5, 3),
        "p50_wait": 0,
        "p90_wait": 5220,
        "max_wait": 5220,
        "makespan": 95400,
        "utilisation": round((6 * 3600 + 8 * 1800 + 2 * 600 + 2 * 90000 + 600) / (8 * 95400), 4),
        "killed_at_limit": 1,
        "dropped": {"ran for no time": 1},
    }
    assert {key: facts[key] for key in wanted} == wanted
    assert sum(facts["wait_causes"].values()) == 3540 + 5220
    assert {user: figures["mean_wait"] for user, figures in facts["by_user"].items()} == {
        "11": 0,
        "12": 1770,
        "13": 5220,
    }
    assert {size: figures["jobs"] for size, figures in facts["by_size"].items()} == {"1": 1, "2-4": 2, "5-16": 2}
    assert xce("sim", "run", LOGS / "jobs.swf", "--json", "--backfill", "none")["policy"] == "fcfs"


def test_a_log_can_be_piped_in(xce, monkeypatch):
    with open(LOGS / "sacct.txt") as file:
        monkeypatch.setattr("sys.stdin", file)
        assert xce("sim", "run", "-", "--json")["jobs"] == 5


def test_the_size_of_the_machine_comes_from_the_flag_the_header_or_the_log_s_own_schedule(xce):
    small = xce("sim", "run", LOGS / "jobs.swf", "--json", "--procs", 6)
    assert (small["jobs"], small["dropped"]["asked for more processors than the machine has"]) == (4, 1)
    assert xce("sim", "run", LOGS / "sacct.txt", "--json")["procs"] == 8
    assert "--procs" in xce("sim", "run", LOGS / "jobs.csv", code=1)


def test_hosts_queues_and_run_windows_of_a_configuration_count(xce):
    Path("c.toml").write_text(
        '[hosts.a]\nslots = 4\nmem = "8G"\n[queues.normal]\n[queues.night]\nrun_windows = ["20:00-06:00"]'
    )
    Path("log").write_text(
        "submit,run,tasks,mem,queue\n"
        "2024-03-04 12:00,1h,1,6G,normal\n2024-03-04 12:00,1h,1,6G,other\n"
        "2024-03-04 12:00,1h,1,1G,night\n2024-03-04 12:00,1h,1,9G,night\n"
    )
    text = xce("sim", "run", "log", "--config", "c.toml", "--csv", "jobs.csv")
    rows = list(csv.DictReader(Path("jobs.csv").read_text().splitlines()))
    assert [row["start"][11:16] for row in rows] == ["12:00", "13:00", "20:00", ""]
    assert re.search(r"Never ran: 1 job \(4\).*mem", text)
    assert "(other) went to normal" in text
    assert "too little free mem" in text


def test_a_user_s_text_stays_text(xce):
    Path("<i>.csv").write_text("submit,run,user,queue\n0,5,=1+1,<script>\n0,5,<b>x</b>,\x1b[2J\n")
    text = xce("sim", "run", "<i>.csv", "--procs", 1, "--csv", "jobs.csv", "--html", "report.html")
    assert next(csv.DictReader(Path("jobs.csv").read_text().splitlines()))["user"] == "'=1+1"
    report = Path("report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in report
    assert not re.search("<(script|b|i)>|src=|href=|url\\(", report)
    assert report.count('role="img"') == 4
    assert "\x1b" not in text


def test_an_output_is_checked_first_and_never_replaces_an_input(xce):
    Path("log").write_text("submit,run\n0,5\n")
    assert "overwritten" in xce("sim", "run", "log", "--procs", 1, "--csv", "log", code=1)
    assert "Cannot write" in xce("sim", "run", "log", "--procs", 1, "--html", "no/report.html", code=1)
    assert Path("log").read_text() == "submit,run\n0,5\n"


def test_memory_does_not_grow_with_the_log(monkeypatch):
    monkeypatch.setattr(spool, "BATCH", 200)

    def peak(count):
        tracemalloc.start()
        workload = workload_of((10 * n, 25, 1 + n % 3, 30) for n in range(count))
        assert run_replay(workload, set_up(workload, load_config(None)), keep_results=True).facts()["jobs"] == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(4000) - peak(1000) < 3000 * 20


def test_compare_says_who_gains_and_which_jobs_no_longer_get_through(xce):
    words = ("sim", "compare", EXAMPLE / "workload.csv", EXAMPLE / "today.toml")
    facts = xce(*words, EXAMPLE / "proposed.toml", "--json", code=3)
    (broken,) = facts["broken"]
    with open(EXAMPLE / "workload.csv") as file:
        assert broken["examples"] == [row["id"] for row in csv.DictReader(file) if int(row["tasks"]) > 48]
    assert "allows 48" in broken["reason"]
    assert facts["mean_wait_after"] < facts["mean_wait_before"]
    assert "Who gains" in xce(*words, EXAMPLE / "proposed.toml", code=3)
    same = xce(*words, EXAMPLE / "today.toml", "--json", "--tolerance", 0)
    assert (same["sooner"], same["later"], same["before"]) == (0, 0, same["after"])


@pytest.mark.parametrize(
    ("new", "more", "problem"),
    [
        ("[queues.other]", (), "No such queue"),
        ('[queues.normal]\ndefault_run_limit = "1m"', (), "run time limit"),
        ('[limits.one]\njobs = 1\nper = ["user"]', ("--tolerance", 50), "mean wait grows"),
    ],
)
def test_compare_fails_on_a_lost_queue_a_new_kill_or_longer_waits(xce, new, more, problem):
    Path("log").write_text("submit,run,queue\n0,100,normal\n0,50,normal\n")
    Path("old.toml").write_text("")
    Path("new.toml").write_text(new)
    assert problem in xce("sim", "compare", "log", "old.toml", "new.toml", "--procs", 2, *more, code=3)
    assert "OK" in xce("sim", "compare", "log", "new.toml", "old.toml", "--procs", 2, *more)


@pytest.mark.parametrize(
    "limit", ['[job_groups."/chip"]\nlimit = 1', '[applications.vcs]\n[limits.one]\njobs = 1\napplications = ["vcs"]']
)
def test_lsb_acct_s_job_groups_and_profiles_meet_their_limits(xce, limit):
    log = (LOGS / "lsb.acct").read_text(encoding="utf-8")
    Path("log").write_text(log.replace('-1 "" "" "" "" -1 ""', '-1 "" "" "vcs" "" -1 "/chip/a"'), encoding="utf-8")
    hosts = '[hosts.n1]\nslots = 100\nmem = "100G"\n'
    Path("limited.toml").write_text(f"{hosts}{limit}\n")
    Path("other.toml").write_text(f"{hosts}[applications.other]\n")
    xce("sim", "run", "log", "--config", "limited.toml", "--starts", "starts")
    starts = [int(line.split()[1]) for line in Path("starts").read_text().splitlines()]
    assert [start - starts[0] for start in starts] == [0, 3600, 5400, 6000, 96000]
    facts = xce("sim", "run", "log", "--config", "other.toml", "--json")
    assert (facts["jobs"], facts["max_wait"]) == (5, 0)
    assert facts["notes"] == ["Profiles that the configuration lacks (vcs) are ignored"]
