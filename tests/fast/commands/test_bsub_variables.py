"""The environment variables that bsub reads, lists of queues, and unit_for_limits."""

import re

import pytest
from msgspec.structs import replace

from xce.commands.submit.script import check_script
from xce.explain.context import EarlierRuns
from xce.explain.relaxations import bmod_options, find_relaxations
from xce.model.selection import JobRef
from xce.resreq import effective, with_size_unit

DEFAULTS = {
    "LSB_DEFAULTQUEUE": "short normal",
    "LSB_DEFAULTPROJECT": "apollo",
    "LSB_DEFAULT_JOBGROUP": "/%p/%u",
    "LSB_DEFAULT_USERGROUP": "lab",
    "LSB_DEFAULT_RESREQ": "cs",
    "LSB_JOB_CWD": "/scratch/%J",
}


def set_unit(sh, unit):
    controller = sh.cluster.controller
    controller.reconfigure(replace(controller.config, unit_for_limits=unit))


def test_variables_stand_in_for_missing_options(sh):
    def read(job):
        spec, request = sh.spec(job), sh.spec(job).request
        return request.queue, request.project, spec.job_group, request.group, request.requirements, spec.program.cwd

    assert sh("bsub true", environment=DEFAULTS).out == "Job <1> is submitted to queue <short>.\n"
    assert read(1) == ("short", "apollo", "/apollo/ann", "lab", ("cs",), b"/scratch/%J")
    sh("bsub -q normal -P p -g /g", stdin="#BSUB -G g -cwd d -R 'order[ut]'\ntrue", environment=DEFAULTS)
    assert read(2) == ("normal", "p", "/g", "g", ("order[ut]",), b"d")
    sh("bsub true", environment=dict.fromkeys(DEFAULTS, ""))
    assert read(3) == ("normal", "default", "", "", (), None)


def test_a_bad_default_is_refused(sh):
    assert sh("bsub true", environment={"LSB_DEFAULT_JOBGROUP": "night"}).err.startswith("LSB_DEFAULT_JOBGROUP: ")
    assert "No such queue" in sh("bsub true", environment={"LSB_DEFAULTQUEUE": "nosuch"}).err


def test_the_first_queue_that_accepts_the_job_takes_it(sh):
    sh.configure('[queues.tiny]\nmax_run_limit = "5m"\n')
    sh.submit("-q 'tiny short' -W 1 true", "-q 'tiny short' -W 9 true")
    sh("badmin qclose short", user="root")
    sh.submit("-q 'short tiny normal' -W 9 true")
    assert [sh.spec(job).request.queue for job in (1, 2, 3)] == ["tiny", "short", "normal"]
    assert "RUNLIMIT" in sh("bsub -q 'tiny short' -W 9 true").err
    assert sh("bmod -q 'short normal' 1").code == 0
    assert sh.spec(1).request.queue == "normal"


@pytest.mark.parametrize(
    ("names", "out", "err"),
    [
        (["BSUB_QUIET"], "", "<<Job is finished>>\n"),
        (["BSUB_QUIET", "BSUB_QUIET2"], "", ""),
        (["BSUB_QUIET2"], "{}", "<<Waiting for dispatch ...>>\n<<Starting on h1>>\n"),
        (["BSUB_QUIET2", "BSUB_STDERR"], "", "{}<<Waiting for dispatch ...>>\n<<Starting on h1>>\n"),
    ],
)
def test_variables_choose_the_messages(sh, names, out, err):
    sh.while_waiting = [sh.cluster.session, lambda: sh.finish(1, 3)]
    submitted = "Job <1> is submitted to default queue <normal>.\n"
    assert sh("bsub -K work", environment=dict.fromkeys(names, "1")) == (
        out.format(submitted),
        err.format(submitted),
        3,
    )


def test_bsub_chk_resreq_only_checks(sh):
    checking = {"BSUB_CHK_RESREQ": "1"}
    assert sh("bsub -q any -R 'select[cs]' true", environment=checking) == (
        "Resource requirement string is valid.\n",
        "",
        0,
    )
    assert "duplicate section" in sh("bsub -R 'select[cs] select[cs]' true", environment=checking).err
    assert sh("bsub -R nosuch true", environment=checking).code == 255
    assert sh("bjobs -a").out == ""


@pytest.mark.parametrize(
    ("text", "rewritten"),
    [
        ("rusage[mem=8,lic=2,tmp=1T,swap=.5/task]", "rusage[mem=8GB,lic=2,tmp=1T,swap=.5GB/task]"),
        ("rusage[mem=(8 4):duration=(1 2)]", "rusage[mem=(8GB 4GB):duration=(1 2)]"),
        ("rusage[ngpus_physical=1:gmem=8]", "rusage[ngpus_physical=1:gmem=8GB]"),
        ("select[mem>8 && ncpus>4 && 2<=maxmem && tmp==0]", "select[mem>8GB && ncpus>4 && 2GB<=maxmem && tmp==0]"),
        ("maxtmp>900 && mem>1 rusage[tmp=500:mem=1]", "maxtmp>900 && mem>1GB rusage[tmp=500:mem=1GB]"),
        ("mem/ncpus>2 && mem/maxmem>0.5 && mem>2*swp+1", "mem/ncpus>2GB && mem/maxmem>0.5 && mem>2*swp+1GB"),
        ("mem>ncpus*2 && mem>2*4 && model==tmp", "mem>ncpus*1GB*2 && mem>2GB*4 && model==tmp"),
        ("2*{rusage[mem=1]} + {mem>1 order[mem]}", "2*{rusage[mem=1GB]} + {mem>1GB order[mem]}"),
        ("rusage[mem=8", "rusage[mem=8"),
    ],
)
def test_only_bare_sizes_get_the_unit(text, rewritten):
    assert with_size_unit(text, "GB") == rewritten


def test_bare_sizes_follow_the_unit_and_stored_jobs_keep_their_meaning(sh):
    line = "-M 8 -R 'select[mem>20] rusage[mem=8]' true"
    sh.submit(f"-H {line}")
    set_unit(sh, "GB")
    sh.submit(f"-H {line}", "-M 8MB -gpu num=1:gmem=4 true")
    assert [sh.spec(job).request.mem_limit for job in (1, 2, 3)] == [8 << 20, 8 << 30, 8 << 20]
    assert sh.spec(3).request.gpu == "num=1:gmem=4GB"
    assert "rusage[mem=8MB]" in sh("bjobs -o combined_resreq 1").out
    assert [row[0] for row in sh("bhosts -R 'maxmem>20'").rows[1:]] == ["h2"]
    set_unit(sh, "KB")
    sh("bresume 1 2")
    sh.cluster.session()
    assert sh("bjobs -noheader -o exec_host 1 2").out.split() == ["h1", "h2"]
    sh("bmod -M 2048 1")
    assert sh.spec(1).request.mem_limit == 2 << 20
    sh("bmod -M 2048 1", from_api=True)
    assert sh.spec(1).request.mem_limit == 2 << 30


def test_no_listing_shows_bare_megabytes_where_the_unit_is_another(sh):
    sh.configure("[queues.growing]\nmemory_retry = 2\n")
    set_unit(sh, "GB")
    sh.start("-q growing -M 1 -R 'rusage[mem=1]' true")
    sh.cluster.finish(JobRef(1), peak_mem=2 << 30)
    sh.cluster.session()
    for command in ("bjobs -UF 1", "bhist -UF 1", "bjobs -o effective_resreq 1"):
        assert set(re.findall(r"rusage\[.*?\]", sh(command).out)) == {"rusage[mem=2048MB]"}


def test_a_checked_script_follows_the_unit(sh):
    set_unit(sh, "GB")
    assert check_script(b"#BSUB -M 8\ntrue", config=sh.cluster.controller.config).spec.request.mem_limit == 8 << 30


def test_advice_from_xce_why_means_the_same_in_any_unit(sh):
    set_unit(sh, "GB")
    sh.submit("-H -R 'select[maxmem>1] rusage[mem=(100 0.25):duration=(5)]' work")
    request, controller = sh.spec(1).request, sh.cluster.controller
    [relaxation] = find_relaxations(controller, request, controller.inspector.terms(request), EarlierRuns(), 0)
    advised = relaxation.apply(request, 48 << 30)
    assert sh(["bmod", *bmod_options(request, advised), "1"]).code == 0
    assert effective(sh.spec(1).request.requirements) == effective(["maxmem>1G rusage[mem=(48G 256M):duration=(5)]"])
