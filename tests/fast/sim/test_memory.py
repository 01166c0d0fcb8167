"""Names and peaks in logs, and the memory totals of a replay."""

from pathlib import Path

import pytest

from xce.config import read_config
from xce.model.errors import XceError
from xce.sim.readers import read_workload
from xce.sim.study import run_replay, set_up

MB = 2**20
HOST = '[hosts.h]\nslots = 1000\nmem = "8T"\n'
CSV = """submit,run,tasks,name,mem,peak_mem
0,10,2,align_1,8192,896
0,10,2,align_2,8G,896M
20,10,2,align_3,8192,896.0
20,10,2,align_4,8192,6000
20,10,1,other,100,
"""
SACCT = """JobID|JobName|User|Submit|Start|End|NCPUS|NTasks|ReqMem|MaxRSS|State
7|align|ann|2024-03-01T08:00:00|2024-03-01T08:00:00|2024-03-01T09:00:00|4||8G||COMPLETED
7.batch|batch||2024-03-01T08:00:00|2024-03-01T08:00:00|2024-03-01T09:00:00|4|1||2048K|COMPLETED
7.0|bwa||2024-03-01T08:00:00|2024-03-01T08:00:00|2024-03-01T09:00:00|4|4||1.50M|COMPLETED
8|late|ann|2024-03-01T08:00:00|2024-03-01T08:00:00|Unknown|4||8G||RUNNING
8.0|bwa||2024-03-01T08:00:00|2024-03-01T08:00:00|2024-03-01T09:00:00|4|4||9G|COMPLETED
"""
SWF = "1 0 0 10 2 -1 1024 2 60 4096 1 1 1 12 1 1 -1 -1\n2 0 0 10 2 -1 -1 2 60 -1 1 1 1 -1 1 1 -1 -1\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "log").write_text(text)
        return read_workload(tmp_path / "log")

    return read


def facts(workload, mode, procs=None):
    config = read_config(f'[cluster]\nright_size = "{mode}"\n{HOST}'.encode(), "xce.toml")
    return run_replay(workload, set_up(workload, config, procs)).facts()


def test_a_sacct_job_has_the_peak_of_its_largest_step(read):
    assert [(job.name, job.peak_mem) for job in read(SACCT).arrivals] == [("align", 6 * MB)]


def test_swf_gives_memory_for_each_processor(read):
    first, second = read(SWF).arrivals
    assert (first.peak_mem, first.requirement, bool(first.name)) == (2 * MB, "rusage[mem=4/task]", True)
    assert (second.peak_mem, second.requirement, second.name) == (0, "", "")


def test_lsb_acct_gives_commands():
    assert all(job.command for job in read_workload(Path(__file__).parent / "logs/lsb.acct").arrivals)


def test_a_bad_peak_is_named(read):
    with pytest.raises(XceError, match=r"log:5: peakmem: .*lots"):
        read(CSV.replace("6000", "lots"))


@pytest.mark.parametrize("procs", [None, 100])
@pytest.mark.parametrize(
    ("mode", "last_two", "undersized"), [("off", 2 * 8192, 0), ("advise", 2 * 8192, 0), ("apply", 4096 + 6000, 1)]
)
def test_an_undersized_job_counts_as_reserving_its_peak(read, procs, mode, last_two, undersized):
    assert facts(read(CSV), mode, procs)["memory"] == {
        "asked": (4 * 8192 + 100) * MB * 10,
        "reserved": (2 * 8192 + last_two + 100) * MB * 10,
        "used": (3 * 896 + 6000) * MB * 10,
        "undersized": undersized,
    }


def test_real_workflows_leave_less_than_half_as_much_unused(shared_data):
    cuts = []
    for log in sorted((shared_data / "workflows").glob("*.csv")):
        replayed = facts(read_workload(log), "apply")
        memory = replayed["memory"]
        assert memory["undersized"] <= 0.02 * replayed["jobs"]
        cuts.append((memory["asked"] - memory["reserved"]) / (memory["asked"] - memory["used"]))
    assert sum(cuts) / len(cuts) >= 0.55
