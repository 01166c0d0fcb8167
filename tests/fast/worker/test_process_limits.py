"""-C, -D, -F, -S, -v, -p, -T and -ul, and the usage that they are checked against."""

import resource
import signal
import sys

import pytest
from msgspec.structs import replace

from xce.model.job import Term
from xce.model.orders import Running
from xce.worker.os import processes

MB = 2**20
HOLD = f"{sys.executable} -c 'import time; x = bytes([1]) * 60 * 2**20; time.sleep(%s)'"
THREADS = "import threading, time; [threading.Thread(target=time.sleep, args=[%s]).start() for _ in range(5)]"


def limits_of(rig, **options):
    rows = rig.run("cat /proc/self/limits", **options)[1].decode().splitlines()[1:]
    return {row[4:26].strip(): row[26:].split()[:2] for row in rows}


def test_each_process_gets_soft_limits_which_end_with_the_job(rig):
    before = limits_of(rig)
    env = b"\0".join(b"V%d=%s" % (n, b"x" * 400) for n in range(1500))  # no room for a copy within the data limit
    found = limits_of(rig, core_limit=0, data_limit=3 * MB, file_limit=MB, stack_limit=4 * MB, env=env)
    asked = {"core file size": 0, "data size": 3 * MB, "file size": MB, "stack size": 4 * MB}
    assert found == before | {name: [str(soft), before[name][1]] for name, soft in asked.items()}
    assert limits_of(rig) == before


def test_a_file_limit_ends_the_writer_and_spares_the_report(rig):
    outcome, output = rig.run("head -c 9000 /dev/zero", file_limit=1024, stdout="o")
    assert outcome.signal == signal.SIGXFSZ
    assert "file size limit of 1 KB" in outcome.detail
    assert output.count(0) == 1024
    assert b"Exited with exit code 153." in output


def test_the_shells_limits_yield_to_options_and_to_the_hard_limits(rig):
    shell = (("NOFILE", 99), ("STACK", MB), ("CPU", 5), ("OF_A_LATER_VERSION", 1))
    found = limits_of(rig, user_limits=shell, stack_limit=2 * MB, cpu_limit=600)
    assert (found["open files"][0], found["stack size"][0]) == ("99", str(2 * MB))
    assert found["cpu time"] == limits_of(rig)["cpu time"]
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for soft in (-1, hard + 1):
        assert limits_of(rig, user_limits=(("NOFILE", soft),))["open files"] == [str(hard), str(hard)]


@pytest.mark.parametrize(
    ("command", "limit", "too_low", "enough", "term"),
    [
        ("sleep %s | cat | cat", "process_limit", 3, 4, Term.PROCESSLIMIT),
        (f"{sys.executable} -c '{THREADS}'", "thread_limit", 5, 6, Term.THREADLIMIT),
        (HOLD, "swap_limit", 40 * MB, 200 * MB, Term.SWAP),
    ],
)
def test_limits_of_the_whole_job(rig, command, limit, too_low, enough, term):
    outcome, output = rig.run(command % 60, stdout="o", **{limit: too_low})
    assert outcome.term == term
    assert f"{term}: job killed after reaching LSF".encode() in output
    outcome, _ = rig.run(command % 0.4, **{limit: enough})
    assert (outcome.exit_code, outcome.term) == (0, None)


def test_a_swap_limit_is_on_top_of_the_memory_limit(rig):
    assert rig.run(HOLD % 0.4, mem_limit=200 * MB, swap_limit=MB)[0].exit_code == 0


def test_average_memory_and_threads_are_measured(rig):
    job = rig.start(f"{HOLD % 1}; {sys.executable} -c '{THREADS % 3}'", stdout="o")
    rig.until(lambda: any(report.usage.threads >= 6 for report in rig.reported(job, Running)))
    usage = rig.ended(job).usage
    assert 0.15 * usage.peak_mem < usage.avg_mem < 0.8 * usage.peak_mem
    figures = dict(line.split(" :") for line in rig.output(job).decode().splitlines() if line.startswith("    "))
    assert figures["    Average Memory"].strip() == f"{usage.avg_mem / MB:.2f} MB"
    assert int(figures["    Max Threads"]) >= 6


def test_swap_is_summed_over_the_processes(monkeypatch):
    files = {"/proc/1/status": b"Name:\ta\nVmRSS:\t  8 kB\nVmSwap:\t  12 kB\n", "/proc/2/status": b"VmSwap:\t 4 kB\n"}
    monkeypatch.setattr("xce.worker.os.linux.read", files.__getitem__)
    assert processes.swapped(processes.Process(pid, 0, False, 0, 0, 0, 1) for pid in (1, 2)) == 16 * 1024


def test_a_report_is_urgent_once_the_job_has_outgrown_its_predicted_memory(rig):
    outgrown, roomy = jobs = [rig.job(HOLD % 60) for _ in range(2)]
    for job, predicted in zip(jobs, (20 * MB, 900 * MB), strict=True):
        job.run = replace(job.run, predicted_mem=predicted)
        rig.worker.launch(job, b"PATH=/usr/bin:/bin", None)
    rig.until(lambda: any(report.is_urgent for report in rig.reported(outgrown, Running)))
    rig.until(lambda: rig.reported(roomy, Running))
    assert not any(report.is_urgent for report in rig.reported(roomy, Running))
