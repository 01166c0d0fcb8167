import gzip
import random
import re
from datetime import datetime
from pathlib import Path

import pytest

from xce.model.errors import XceError
from xce.sim import spool
from xce.sim.readers import read_workload

LOGS = Path(__file__).parent / "logs"
NAMES = ("jobs.swf", "jobs.csv", "sacct.txt", "lsb.acct")
# id, seconds since the first submission, length, tasks, limit
JOBS = [
    ("1", 0, 3600, 6, 7200),
    ("2", 60, 1800, 8, 3600),
    ("3", 120, 600, 2, 1200),
    ("4", 180, 90000, 2, 172800),
    ("5", 1200, 900, 1, 600),
]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_workload(tmp_path / "log")

    return read


def sample(name):
    return (LOGS / name).read_text(encoding="utf-8")


def essentials(workload):
    jobs = list(workload.arrivals)
    return [(job.id, job.submit - jobs[0].submit, job.length, job.tasks, job.run_limit) for job in jobs]


def backwards(text):
    lines = text.splitlines(keepends=True)
    return "".join(lines[:1] + lines[:0:-1])


SAVED = {
    "clean": lambda text: text,
    "gzip": lambda text: gzip.compress(text.encode()),
    "crlf and bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
    "title and blank lines": lambda text: "2024 jobs of March, by submit time\n\n" + text.replace("\n", "\n\n"),
    "unsorted": backwards,
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("saved", SAVED)
def test_every_format_gives_the_same_jobs_however_it_was_saved(read, name, saved):
    workload = read(SAVED[saved](sample(name)))
    assert essentials(workload) == JOBS
    assert workload.dropped.total() == 1
    assert list(workload.arrivals)[3].user == ("13" if name == "jobs.swf" else "zoë")


@pytest.mark.parametrize(("name", "old"), [("jobs.csv", ","), ("sacct.txt", "|"), ("jobs.swf", " ")])
@pytest.mark.parametrize("new", [";", "\t", ",", ", "])
def test_other_separators(read, name, old, new):
    assert essentials(read(sample(name).replace(old, new))) == JOBS


@pytest.mark.parametrize(
    "layout",
    ["%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d/%m/%y %H:%M", "%a %b %d %H:%M:%S %Y", "%Y-%m-%dT%H:%M:%S+02:00"],
)
def test_other_spellings_of_dates(read, layout):
    text = re.sub(r"2024-[^,]+", lambda date: datetime.fromisoformat(date[0]).strftime(layout), sample("jobs.csv"))
    workload = read(text)
    assert essentials(workload) == JOBS
    assert (next(iter(workload.arrivals)).submit + workload.utc_offset) % 86400 == 8 * 3600


def test_sacct_gives_memory_gpus_hosts_and_exit_codes(read):
    workload = read(
        "JobID|JobName|Submit|Elapsed|AllocTRES|ReqMem|ExitCode|State\n"
        '7_1|a|"b|2024-01-01T00:00:00|10:00|cpu=8,gres/gpu=4,node=2|2Gn|0:9|CANCELLED by 5\n'
        "7_1.extern|x|2024-01-01T00:00:00|10:00|cpu=8||0:0|COMPLETED\n"
        "7_[2-9]|a|2024-01-01T00:00:00|00:00||2Gn|0:0|PENDING\n"
        "8|c|2024-01-01T00:00:00|05:00|cpu=1|1G|0:0|RUNNING\n"
    )
    (job,) = workload.arrivals
    assert (job.id, job.tasks, job.length, job.exit_code) == ("7_1", 8, 600, 137)
    assert job.requirement == "rusage[mem=512/task:ngpus_physical=2/host] span[ptile=4]"
    assert workload.dropped == {"never started": 1, "had not finished": 1}


def test_lsb_acct_gives_requirements_and_exit_codes_and_bears_line_breaks(read):
    jobs = list(read(sample("lsb.acct").replace("echo ", "echo\n")).arrivals)
    assert [job.exit_code for job in jobs] == [0, 2, 0, 0, 140]
    assert (jobs[0].requirement, jobs[0].peak_mem) == ("rusage[mem=500]", 4 * 2**20)


def test_swf_is_cleaned_as_the_archive_expects(read):
    rest = "-1 1 7 -1 -1 -1 -1 -1 -1"
    rows = ["1 0 0 50.7 3 -1 -1 -1 -1", "2 -5 0 50 1 -1 -1 1 60", "3 0 0 -1 1 -1 -1 1 60", "4 0 0 50 0 -1 -1 -1 60"]
    workload = read("".join(f"{row} {rest}\n" for row in rows))
    assert essentials(workload) == [("1", 0, 50, 3, 50)]
    assert workload.dropped == {"had no submission time": 1, "ran for no time": 1, "asked for no processor": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("submit,run\n0,5\n1,soon\n", r"log:3: run: .soon. is not a duration"),
        ("submit,run\n01/02/2024 10:00,5\n", "log:2: .*day or the month first"),
        ("submit,run\n0,1:30\n", "log:2: .*hours or minutes"),
        ("submit;run\n0;3.600\n", "log:2: .*thousands separator"),
        ("submit,run\n45364.33333,60\n45365.5,60\n", "log:2: .*day numbers"),
        ("submit,run\n2024-01-01,5\n7,5\n", "log:3: .*is not a date"),
        ("submit,run,tasks\n0,5,1.5\n", "log:2: tasks: .*whole number"),
        ("submit,run\n0,5,6\n", "log:2: the header has 2 columns"),
        ("submit,run\n1e300,5\n", "log:2: .*too large"),
        ("JobID    Submit   Elapsed\n-----  -----  -----\n", "log:1: .*sacct with -P"),
        ("1 0 0 5 1 0 0 1 5 0 1 1\n2 0 0 x 1 0 0 1 5 0 1 1\n", r"log:2: field 4 \(run time\)"),
        ("1 0 0 5 1 0 0 1 5 0 1 1\n2 0 0\n", "log:2: .*this line has 3"),
        ('"JOB_FINISH" "10.1" 1 2 3\n', "log:1: .*truncated"),
        ("name,colour\nsky,blue\n", "format is unknown"),
        ("submit,run\n0,0\n", r"no job to replay \(1 ran for no time\)"),
        ("", "no job to replay"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
        (gzip.compress(b"submit,run\n" * 1000, mtime=0)[:-20], "truncated"),
    ],
)
def test_a_fault_is_named_with_its_line(read, content, message):
    with pytest.raises(XceError, match=message):
        read(content)


@pytest.mark.parametrize("count", [0, 7, 8, 100])
def test_a_spool_sorts_stably_on_disk_and_can_be_read_twice(monkeypatch, count):
    monkeypatch.setattr(spool, "BATCH", 8)
    monkeypatch.setattr(spool, "BLOCK", 3)
    chance = random.Random(count)
    items = [(chance.randrange(10), place) for place in range(count)]
    kept = spool.Spool(tuple[int, int], lambda item: item[0])
    kept.extend(items[: count // 2])
    for item in items[count // 2 :]:
        kept.add(item)
    assert list(kept) == list(kept) == sorted(items)
    assert len(kept) == count


def test_jobs_that_start_and_end_in_one_second_are_kept_unless_they_were_cancelled(read):
    lsf = read(sample("lsb.acct").replace('"10.1" 1710317520', '"10.1" 1710316920'))
    assert [job.length for job in lsf.arrivals if job.id == "3"] == [0]
    slurm = read("JobID|Submit|Start|End|NCPUS|State\n1|0|5|5|4|COMPLETED\n2|0|5|5|1|CANCELLED by 7\n")
    assert ([job.id for job in slurm.arrivals], slurm.dropped) == (["1"], {"ran for no time": 1})
    assert slurm.peak_use() == 4


def test_a_spreadsheets_row_of_totals_is_no_job(read):
    workload = read(b"id,submit,run,tasks\n1,5,60,1\n2,10,30,2\nTotal,15,90,3\n")
    assert ([job.id for job in workload.arrivals], workload.notes) == (["1", "2"], ["Rows of totals are left out"])
