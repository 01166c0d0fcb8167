"""lsb.applications, and the commands, limits and administrators of lsb.queues."""

import tomllib

import pytest

from xce.import_lsf.convert import import_lsf

FILES = {
    "lsf.conf": "LSF_UNIT_FOR_LIMITS=MB\n",
    "lsb.params": "Begin Parameters\nDEFAULT_APPLICATION = plain\nEnd Parameters\n",
    "lsb.applications": """\
Begin Application
NAME = sim
RES_REQ = rusage[mem=100]
RUNLIMIT = 2:00
RUNTIME = 30
MEMLIMIT = 4000
CORELIMIT = 0
TASKLIMIT = 2 4 8
JOB_STARTER = csh -c "%USRCMD;cleanup"
RERUNNABLE = no
REQUEUE_EXIT_VALUES = 55 EXCLUDE(9)
MAX_JOB_REQUEUE = 3
SUSPEND_CONTROL = SIGTSTP
TERMINATE_CONTROL = kill -TERM $LSB_JOBPIDS
End Application
Begin Application
NAME = plain
End Application
""",
    "lsb.queues": """\
Begin Queue
QUEUE_NAME = q
ADMINISTRATORS = lea
CPULIMIT = 10 60
STACKLIMIT = 16
PRE_EXEC = /site/pre $LSB_JOBID
POST_EXEC = /site/post
RERUNNABLE = yes
JOB_CONTROLS = SUSPEND[[ -e x ] && kill -STOP $LSB_JOBPIDS] \\
               RESUME[SIGCONT] TERMINATE [/site/end]
TERMINATE_WHEN = WINDOW PREEMPT
End Queue
""",
    "lsb.resources": "Begin Limit\nNAME = a\nPER_APP = all ~plain\nJOBS = 2\nEnd Limit\n",
}


def convert(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    imported = import_lsf(folder)
    return tomllib.loads(imported.toml), imported.notes


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n").rstrip()])
def test_profiles_and_queue_hooks_are_carried_over_whole(tmp_path, saved):
    tables, notes = convert(tmp_path, {name: saved(text) for name, text in FILES.items()})
    assert (notes, tables["cluster"]["default_application"], tables["applications"]["plain"]) == ([], "plain", {})
    assert tables["applications"]["sim"] == {
        "requirement": "rusage[mem=100]",
        "default_run_limit": "2h",
        "run_estimate": "30m",
        "default_mem_limit": "4000M",
        "default_core_limit": "0M",
        "min_tasks": 2,
        "default_tasks": 4,
        "max_tasks": 8,
        "job_starter": 'csh -c "%USRCMD;cleanup"',
        "rerunnable": False,
        "requeue_exit_codes": [55],
        "exclusive_requeue_codes": [9],
        "max_requeues": 3,
        "suspend_control": "SIGTSTP",
        "terminate_control": "kill -TERM $LSB_JOBPIDS",
    }
    assert tables["queues"]["q"] == {
        "priority": 1,
        "exclusive": False,
        "admins": ["lea"],
        "default_cpu_limit": "10m",
        "max_cpu_limit": "1h",
        "max_stack_limit": "16M",
        "pre_exec": "/site/pre $LSB_JOBID",
        "post_exec": "/site/post",
        "rerunnable": True,
        "suspend_control": "[ -e x ] && kill -STOP $LSB_JOBPIDS",
        "resume_control": "SIGCONT",
        "terminate_control": "/site/end",
        "terminate_when": ["window", "preempt"],
    }
    assert tables["limits"]["a"] == {"jobs": 2, "applications": ["sim"], "per": ["application"]}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("JOB_CONTROLS = SUSPEND[CHKPNT]", "no checkpoints"),
        ("JOB_CONTROLS = SUSPEND[SIGTSTP", "expected SUSPEND[...]"),
        ("TERMINATE_WHEN = LOAD", "only for PREEMPT and WINDOW"),
        ("TASKLIMIT = 4 2", "rising order"),
        ("CPULIMIT = 0", "more than zero"),
        ("ADMINISTRATORS = all", "names of users"),
    ],
)
def test_what_cannot_be_carried_over_is_reported(tmp_path, line, reason):
    tables, (note,) = convert(tmp_path, {"lsb.queues": f"Begin Queue\nQUEUE_NAME = q\n{line}\nEnd Queue\n"})
    assert (tables["queues"]["q"], note.line, reason in note.reason) == ({"priority": 1, "exclusive": False}, 3, True)
