"""Application profiles, the settings that they share with queues, and queue administrators."""

import pytest

from tests.fast.commands.conftest import CONFIG
from xce.config import read_config
from xce.core import Controller
from xce.model.errors import ConfigError
from xce.model.job import Term
from xce.model.orders import Suspend
from xce.model.selection import JobRef
from xce.model.spec import JobSpec, Program, Request
from xce.resreq.names import MB
from xce.sim.history import MemoryHistory

SITE = """
[groups.leads]
members = ["lea"]

[queues.farm]
priority = 40
admins = ["leads"]
requirement = "select[mem>1] rusage[mem=100]"
default_run_limit = "1h"
max_run_limit = "4h"
max_mem_limit = "8G"
default_cpu_limit = "10m"
max_cpu_limit = "1h"
rerunnable = true
requeue_exit_codes = [5]
pre_exec = "/site/queue.pre"
job_starter = "/site/queue.starter"
suspend_control = "SIGTSTP"

[queues.other]
admins = ["lea"]
max_run_limit = "30m"

[applications.sim]
description = "Simulator"
requirement = "select[cs] rusage[mem=200, lic=1]"
default_run_limit = "2h"
default_mem_limit = "32G"
run_estimate = "20m"
default_cpu_limit = "20m"
max_stack_limit = "16M"
requeue_exit_codes = [6]
pre_exec = "/site/sim.pre"
job_starter = "/site/sim.starter"

[applications.mpi]
min_tasks = 2
default_tasks = 3
max_tasks = 4
rerunnable = false
"""


@pytest.fixture
def site(sh):
    sh.configure(SITE)
    return sh


def job(sh, number):
    return sh.cluster.controller.find(JobRef(number))[-1]


def test_without_profiles_app_is_ignored_and_with_them_it_must_exist(sh):
    sh.start("-app nosuch true")
    assert (sh.spec(1).request.application, sh.spec(1).ignored, sh.state(1)) == ("", ("-app nosuch",), "RUN")
    assert (sh("bmod -app other 1").code, sh("bapp").err) == (0, "No application profiles found.\n")
    sh.configure(SITE)
    refused = sh("bsub -app simm true")
    assert (refused.code, refused.err.startswith("simm: No such application profile")) == (255, True)
    assert refused.err.endswith("Job not submitted.\n")


def test_the_job_overrides_the_profile_which_overrides_the_queue_but_not_its_maxima(site):
    site.submit("-q farm true", "-q farm -app sim true", "-q farm -app sim -W 5 -c 1 -E own -rn -R rusage[mem=7] true")
    assert all(site.spec(number).rerunnable is not True for number in (1, 2, 3))  # waiting jobs do not carry them
    site.cluster.session()
    specs = [site.spec(number) for number in (1, 2, 3)]
    assert [(s.request.run_limit, s.request.mem_limit, s.program.cpu_limit, s.rerunnable) for s in specs] == [
        (3600, 8192 * MB, 600, True),
        (7200, 8192 * MB, 1200, True),
        (300, 8192 * MB, 60, False),
    ]
    assert [[hook.command.removeprefix("/site/") for hook in job(site, n).run.hooks] for n in (1, 2, 3)] == [
        ["queue.starter", "queue.pre", "SIGTSTP"],
        ["sim.starter", "queue.pre", "sim.pre", "SIGTSTP"],
        ["sim.starter", "queue.pre", "SIGTSTP"],
    ]
    assert site("bjobs -noheader -o 'app eresreq' 1 2 3").out.splitlines() == [
        "- select[mem>1] rusage[mem=100]",
        "sim select[cs && mem>1] rusage[mem=200,lic=1]",
        "sim select[cs && mem>1] rusage[mem=7,lic=1]",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-q farm -app sim -W 5:00", "RUNLIMIT: Cannot exceed queue's hard limit(s): farm allows 240 minutes"),
        ("-q farm -c 61", "CPULIMIT: Cannot exceed queue's hard limit(s): farm allows 60 minutes"),
        ("-app sim -S 17M", "STACKLIMIT: Cannot exceed application profile's hard limit(s): sim allows 16 MB"),
        ("-app mpi -n 5", "Too many tasks requested: application profile mpi allows 4"),
        ("-app mpi -n 1", "Too few tasks requested: application profile mpi needs 2"),
    ],
)
def test_bsub_and_bmod_refuse_what_is_over_a_maximum(site, options, message):
    site.submit("-q farm -app sim true")
    assert message in site(f"bsub {options} true").err
    assert message in site(f"bmod {options} 1").err


def test_task_limits(site):
    site.submit("-app mpi true", "-app mpi -n 1,8 true", "-app mpi -R '2*{cs} + 2*{mem>1}' true")
    assert [site.spec(number).request.tasks for number in (1, 2, 3)] == [(3, 3), (2, 4), None]


def test_bjobs_l_gives_each_values_source_before_and_after_the_start(site):
    site.submit("-q farm -app sim -We 3 true")
    expected = """
 SETTINGS AND THEIR SOURCES:
 run_limit: 120.0 min (from application profile sim)
 mem_limit: 8 G (from queue farm)
 cpu_limit: 20.0 min (from application profile sim)
 stack_limit: 16 M (from application profile sim)
 run_estimate: 3.0 min (from the job)
 rerunnable: yes (from queue farm)
 requirement: select[cs] rusage[mem=200, lic=1] (from application profile sim)
 requirement: select[mem>1] rusage[mem=100] (from queue farm)
 requeue_exit_codes: 6 (from application profile sim)
 job_starter: /site/sim.starter (from application profile sim)
 pre_exec: /site/queue.pre (from queue farm)
 pre_exec: /site/sim.pre (from application profile sim)
 suspend_control: SIGTSTP (from queue farm)

"""
    assert expected in site("bjobs -l 1").out
    site.start("true")
    assert expected in site("bjobs -l 1").out
    assert "Application <sim>" in site("bjobs -UF 1").out
    assert "SOURCES" not in site("bjobs -l 2").out


def test_bmod_and_bswitch_resolve_again(site):
    site.submit("-q farm true")
    for line, run_limit in (("bmod -app sim", 7200), ("bswitch other", 1800), ("bmod -q farm -appn", 3600)):
        assert (site(f"{line} 1").code, site.spec(1).request.run_limit) == (0, run_limit)
    site.cluster.session()
    assert "Job has started" in site("bmod -app sim 1").err
    site("bswitch other 1")
    assert (site.spec(1).request.run_limit, site.spec(1).sources()["cpu_limit"]) == (1800, "queue farm")
    site("brequeue -H 1")
    site.cluster.session()
    assert (site.state(1), site.spec(1).sources(), site.spec(1).program.cpu_limit) == (
        "PSUSP",
        {"run_limit": "queue other"},
        None,
    )


def test_a_reload_and_a_restart_change_waiting_jobs_only(site):
    site.start("-q farm -app sim true", "-q farm -app sim -n 99 true", "-q farm -app sim -W 9 -H true")
    before, changed = site.cluster.controller, SITE.replace('"2h"', '"3h"').replace("sim.pre", "new.pre")
    site.configure(changed)
    assert [site.spec(number).request.run_limit for number in (1, 2, 3)] == [7200, 10800, 540]
    assert ["new.pre" in site(f"bjobs -l {number}").out for number in (1, 2)] == [False, True]
    config = read_config(CONFIG + SITE.replace('"2h"', '"1m"').encode(), "xce.toml")
    restarted = Controller(config, before.history, before.now, before.snapshot())
    assert [restarted.find(JobRef(number))[0].spec.request.run_limit for number in (1, 2, 3)] == [7200, 60, 540]


def test_a_reload_changes_many_jobs_in_slices_and_none_starts_with_the_old_defaults():
    first, second = (read_config(CONFIG + SITE.replace('"2h"', limit).encode(), "x") for limit in ('"2h"', '"1m"'))
    controller = Controller(first, MemoryHistory(), 0, review_limit=2)
    jobs = [controller.submit(JobSpec(Request("ann", application="sim"), Program(b"true")), {}) for _ in range(4)]
    controller.reconfigure(second)
    controller.schedule(lambda: True)
    assert [(each.spec.request.run_limit, each.run) for each in jobs] == [(60, None)] * 3 + [(7200, None)]
    while controller.needs_session:
        controller.schedule(lambda: True)
    assert [(each.spec.request.run_limit, each.state) for each in jobs] == [(60, "RUN")] * 4


def test_a_job_waits_while_its_profile_is_missing(site):
    site.submit("-app sim true")
    site.configure("")
    site.cluster.session()
    assert "Application profile sim no longer exists" in site("bjobs -l 1").out
    site.configure(SITE)
    site.cluster.session()
    assert site.state(1) == "RUN"


def test_the_default_profile(site):
    site.start("true")
    site.set(default_application="mpi")
    site.submit("true", "-app sim true")
    assert site("bmod -appn 3").code == site("bmod -W 5 1").code == 0
    assert [site.spec(number).request.application for number in (1, 2, 3)] == ["", "mpi", "mpi"]


def test_requeue_codes_of_the_profile_replace_the_queues(site):
    site.start("-q farm -app sim true", "-q farm -app sim true", "-q farm -app sim -Q 5 true")
    for number, code in enumerate((5, 6, 5), 1):
        site.finish(number, code)
    assert [job(site, number).retries for number in (1, 2, 3)] == [0, 1, 1]
    assert "Application profile sim requeues on exit code 6" in site("bhist -UF 2").out


def test_bapp_bqueues_and_the_app_filter(site):
    site.start("-app sim -n 2 true", "-app sim -H true", "-app mpi true", "true")
    assert site("bapp").rows == [
        ["APPLICATION_NAME", "NJOBS", "PEND", "RUN", "SUSP"],
        ["sim", "3", "1", "2", "0"],
        ["mpi", "3", "0", "3", "0"],
    ]
    for part in (
        "APPLICATION NAME: sim\n -- Simulator",
        " RUNLIMIT\n 120.0 min",
        "PRE_EXEC:  /site/sim.pre",
        " 2 3 4\n",
    ):
        assert part in site("bapp -l").out
    for part in (
        " CPULIMIT\n 10.0 min",
        "ADMINISTRATORS:  leads/",
        "JOB_CONTROLS:  SUSPEND[SIGTSTP]",
        "RERUNNABLE:  yes",
    ):
        assert part in site("bqueues -l farm").out
    assert site("bjobs -noheader -o id -app sim").out.split() == ["1", "2"]
    site("bkill -app sim 0")
    site.cluster.session()
    assert [site.state(number) for number in (1, 2, 3, 4)] == ["EXIT", "EXIT", "RUN", "RUN"]
    site.finish(3)
    assert [site(f"{command} -l -app mpi").out.count("Job <") for command in ("bhist -a", "bacct")] == [1, 1]


def test_limits_select_profiles(site):
    limits = '[limits.each]\njobs = 2\nper = "application"\n[limits.one]\njobs = 1\napplications = ["mpi"]\n'
    site.configure(SITE + limits)
    site.start(*["-app sim true"] * 3, *["-app mpi -n 2 true"] * 2, *["true"] * 3)
    assert [site.state(number) for number in range(1, 9)] == ["RUN", "RUN", "PEND", "RUN", "PEND", "RUN", "RUN", "RUN"]
    assert site("blimits -app sim -n each").rows[1][-3:] == ["sim", "jobs", "2/2"]
    assert "application sim" in site("bjobs -l 3").out.partition("PENDING REASONS")[2].partition("RUNLIMIT")[0]


def test_a_queues_administrator_controls_it_and_its_jobs_and_nothing_else(site):
    site.submit("-q farm secret", "true", "-q farm -J a[1-2] true", "-q farm true")
    site("bswitch normal 3[2]")
    allowed = ("bstop 1", "bresume 1", "btop 4", "bmod -W 5 1", "bswitch other 1", "badmin qclose farm", "bkill 3[1]")
    assert [line for line in allowed if site(line, user="lea").code] == []
    refused = (
        *("bkill 2", "bkill 3", "bswitch farm 2", "bswitch normal 1", "badmin qclose normal", "badmin hclose h1"),
        *("bmod -Z evil 1", "bmod -E evil 1", "bmod -o /tmp/x 1", "brun -m h1 1", "bpeek 1", "badmin reconfig"),
    )
    assert [line for line in refused if "permission denied" not in site(line, user="lea").err] == []
    assert "secret" not in site("bjobs -l 1", user="lea").out
    assert site("bjobs -noheader -o exit_reason 3[1]").out.startswith("TERM_ADMIN")


def test_preemption_suspends_with_its_reason_or_terminates(sh):
    queues = """
[queues.high]
priority = 90
preempts = ["paused", "ended"]
[queues.paused]
suspend_control = "pause"
[queues.ended]
terminate_when = "preempt"
"""
    sh.configure(queues)
    sh.start("-q paused -n 4 -m h1 true", "-q ended -n 4 -m h2 true")
    sh.submit("-q high -n 4 -m h1 true")
    sh.cluster.controller.schedule()
    assert [order.reasons for order in sh.cluster.controller.take_orders() if type(order) is Suspend] == [0x80]
    sh.start("-q high -n 4 -m h2 true")
    sh.cluster.session()
    assert (sh.state(2), job(sh, 2).outcome.term, sh.state(4)) == ("EXIT", Term.PREEMPT, "RUN")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[applications.a]\nsuspend_control = "SIGNAP"', "the name of a signal"),
        ('[applications.a]\npre_exec = " "', "a shell command"),
        ('[applications.a]\ndefault_cpu_limit = "2h"\nmax_cpu_limit = "1h"', "more than max_cpu_limit"),
        ("[queues.a]\nmin_tasks = 3\nmax_tasks = 2", "more than max_tasks"),
        ('[applications.a]\nrequirement = "select[unheard]"', "unheard"),
        ('[limits.a]\njobs = 1\napplications = "b"', "unknown application profile"),
        ('[cluster]\ndefault_application = "b"', "unknown application profile"),
    ],
)
def test_bad_keys_are_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        read_config(f'[hosts.h]\nslots = 1\nmem = "1G"\n{text}'.encode(), "xce.toml")


@pytest.mark.parametrize("admin", ["lea", "root"])
@pytest.mark.parametrize(
    ("directory", "change"), [("-cwd /w/%P", "-P ../tmp"), ("-cwd /w/%G", "-G x"), ("-outdir /w/%JG", "-g /../tmp")]
)
def test_an_administrator_cannot_choose_a_jobs_directory_through_its_patterns(site, admin, directory, change):
    site.submit(f"-q farm {directory} ./run", "-q farm -cwd /w/%U/%J ./run")
    assert "names its directory" in site(f"bmod {change} 1", user=admin).err
    assert site(f"bmod {change} 2", user=admin).code == site(f"bmod {change} 1").code == 0
