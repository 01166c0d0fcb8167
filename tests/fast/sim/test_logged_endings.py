"""What a replay makes of a log's states, bad lines, comments and job steps."""

from pathlib import Path

import pytest

from xce import simulate
from xce.model.errors import XceError

LOGS = Path(__file__).parent / "logs"
SACCT = "JobID|Submit|Elapsed|Timelimit|NCPUS|State|ExitCode\n1|2024-01-01T00:00:00|10:00|10:00|1|{}\n"


@pytest.fixture
def replay(tmp_path):
    def run(text, **options):
        (tmp_path / "log").write_text(text, encoding="utf-8")
        return simulate(tmp_path / "log", procs=8, **options)

    return run


def lines_of(name):
    return (LOGS / name).read_text(encoding="utf-8").splitlines(keepends=True)


def outcomes(simulation):
    return {job["id"]: job["outcome"] for job in simulation.jobs}


@pytest.mark.parametrize(
    ("state", "outcome"),
    [
        ("COMPLETED|0:0", "DONE"),
        ("FAILED|0:0", "EXIT"),
        ("FAILED|3:0", "EXIT"),
        ("CANCELLED by 1000|0:0", "TERM_OWNER"),
        ("CANCELLED+|0:15", "TERM_OWNER"),
        ("TIMEOUT|0:0", "TERM_RUNLIMIT"),
        ("NODE_FAIL|0:0", "TERM_ZOMBIE"),
        ("OUT_OF_MEMORY|0:125", "TERM_MEMLIMIT"),
        ("OUT_OF_ME+|0:0", "TERM_MEMLIMIT"),
        ("PREEMPTED|0:0", "TERM_PREEMPT"),
        ("DEADLINE|0:0", "TERM_DEADLINE"),
        ("BOOT_FAIL|0:0", "EXIT"),
    ],
)
def test_a_job_ends_as_sacct_says_after_its_logged_length(replay, state, outcome):
    done = replay(SACCT.format(state))
    assert (outcomes(done), done.summary["makespan"], done.summary["notes"]) == ({"1": outcome}, 600, [])


def test_only_a_job_that_exited_by_itself_is_requeued(replay, tmp_path):
    config = tmp_path / "xce.toml"
    config.write_text("[queues.normal]\nrequeue_exit_codes = [3, 137]\nmax_requeues = 1")
    spans = [replay(SACCT.format(state), config=config).summary["makespan"] for state in ("FAILED|3:0", "CA|3:0")]
    assert spans == [1200, 600]


def test_the_states_of_csv_swf_and_lsb_acct(replay):
    done = replay("id,submit,run,tasks,status\n1,0,5,1,Done\n2,0,5,1,EXIT\n3,0,5,1,killed\n4,0,5,1,odd\n")
    assert list(outcomes(done).values()) == ["DONE", "EXIT", "TERM_OWNER", "DONE"]
    assert "odd" in done.summary["notes"][0]
    done = replay("".join(f"{n} 0 0 5 1 0 0 1 5 0 {status} 1\n" for n, status in enumerate((1, 0, 5, -1))))
    assert list(outcomes(done).values()) == ["DONE", "EXIT", "TERM_OWNER", "DONE"]
    done = replay("".join(lines_of("lsb.acct")).replace('0 "" 0 "" -1', '0 "" 16 "" -1'))
    assert [outcomes(done)[job] for job in "12"] == ["DONE", "TERM_MEMLIMIT"]


@pytest.mark.parametrize("name", ["jobs.swf", "jobs.csv", "sacct.txt", "lsb.acct"])
@pytest.mark.parametrize("damage", [lambda line: line[:24] + "\n", lambda line: "9 broken\n", lambda line: "\0\0\n"])
def test_a_bad_line_stops_the_replay_or_is_skipped_and_counted(replay, name, damage):
    lines = lines_of(name)
    text = "".join([*lines[:4], damage(lines[4]), *lines[4:]])
    with pytest.raises(XceError, match=r"log:5: .*--skip-bad-lines"):
        replay(text)
    done = replay(text, skip_bad_lines=True)
    assert (done.jobs, done.summary["bad_lines"]) == (replay("".join(lines)).jobs, 1)
    assert done.summary["notes"][1].startswith("Skipped line 5: ")


def test_the_commands_take_the_flag(xce, tmp_path):
    (tmp_path / "log").write_text("submit,run,tasks\n7,x,1\n2024-01-01,5,1\n")
    (tmp_path / "c").write_text("")
    flags = ("--procs", 1, "--skip-bad-lines")
    assert "1 line could not be read" in xce("sim", "run", "log", *flags)
    assert xce("sim", "compare", "log", "c", "c", *flags, "--json")["after"]["bad_lines"] == 1


@pytest.mark.parametrize("comment", ["# rotated", '  # a 5" disk', "; by hand", "// by hand"])
def test_comments_between_records_of_lsb_acct(replay, comment):
    lines = [line.replace("echo ", "echo\n# in the script ") for line in lines_of("lsb.acct")]
    assert replay("".join(f"{line}{comment}\n" for line in lines)).jobs == replay("".join(lines_of("lsb.acct"))).jobs


@pytest.mark.parametrize(
    ("rows", "jobs", "doubt"),
    [
        ("101.0|ann 102.0|bob", ["101", "102"], None),
        ("101.0|ann 101.0| 101.1| 102.0|bob", ["101", "102"], None),
        ("101|ann 101.0| 101.batch| 102.0| 102|bob", ["101", "102"], None),
        ("101.0 101 102 102.0", ["101", "102"], None),
        ("101.0 102.0", ["101", "102"], "2 lines taken for jobs"),
        ("101 102.0", ["101"], "1 line taken for steps"),
        ("101|ann 102.0|bob", ["101", "102"], "1 line taken for jobs"),
        ("101.0|ann 101.0|ann", ["101"], "1 line taken for steps"),
    ],
)
def test_ids_saved_as_decimal_numbers_are_told_from_steps(replay, rows, jobs, doubt):
    header = "Submit|Elapsed|NCPUS|JobID" + "|User" * ("|" in rows)
    done = replay("\n".join([header, *(f"2024-01-01|10:00|1|{row}" for row in rows.split())]))
    assert list(outcomes(done)) == jobs
    assert [doubt in note for note in done.summary["notes"]] == ([True] if doubt else [])
