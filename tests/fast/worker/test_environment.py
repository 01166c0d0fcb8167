"""LSF's variables, the login environment of -L, the patterns in directories, and Open MPI's parameters."""

import os
import shutil

import pytest
from msgspec.structs import replace

from xce.model.job import Bucket
from xce.model.paths import fill_directory, fill_file

TWO_HOSTS = (Bucket("h1", 2, 2), Bucket("h2", 1, 1))


def environment(rig, **options):
    return dict(entry.split("=", 1) for entry in rig.run("env -0", **options)[1].decode().split("\0") if entry)


def test_a_job_knows_its_process_id(rig):
    for options in ({}, {"index": 1, "array": "1-2"}):
        first, second = rig.run("echo $LS_JOBPID $$", env=b"LS_JOBPID=1", **options)[1].split()
        assert first == second
    assert environment(rig)["LS_JOBPID"].isdigit()


def test_only_a_job_that_lost_its_host_is_a_restart(rig):
    assert "LSB_RESTART" not in environment(rig, attempt=2, env=b"LSB_RESTART=Y")
    job = replace(rig.job("echo $LSB_RESTART", attempt=2), restarted=True)
    rig.worker.launch(job, b"", None)
    rig.ended(job)
    assert rig.output(job) == b"Y\n"


def test_a_jobs_own_jobs_do_not_run_in_its_directory(rig):
    assert "LSB_JOB_CWD" not in environment(rig, env=b"LSB_JOB_CWD=/scratch/%J")


def test_post_exec_learns_why_the_job_was_ended(rig):
    show = 'echo "$LS_EXEC_T ${LSB_JOBEXIT_INFO-unset}"'
    assert rig.run("exit 3", post_exec=show)[1] == b"END unset\n"
    assert rig.run("sleep 60", post_exec=show, run_limit=0)[1] == b"END SIGNAL -18 SIG_TERM_RUNLIMIT\n"


def test_the_affinity_host_file(rig):
    buckets = (Bucket("h1", 2, 2, pinned=((0, 1), (2,))), Bucket("h2", 1, 1, pinned=((4,),), memory_nodes=(1,)))
    assert rig.run('cat "$LSB_AFFINITY_HOSTFILE"', buckets=buckets)[1] == b"h1 0,1\nh1 2\nh2 4 1 1\n"
    assert "LSB_AFFINITY_HOSTFILE" not in environment(rig)


def test_a_login_shell_starts_without_the_submitters_variables(rig):
    env = b"MINE=1\0PATH=/mine\0HOME=/mine\0TERM=vt100\0LSB_DEFAULTQUEUE=q"
    found = environment(rig, env=env, login_shell="/bin/sh", login_environment=True)
    assert "MINE" not in found
    assert "/mine" not in found["PATH"] + found["HOME"]
    assert (found["SHELL"], found["TERM"], found["LSB_DEFAULTQUEUE"]) == ("/bin/sh", "vt100", "q")


@pytest.mark.parametrize(
    ("name", "group", "filled"),
    [
        (b"/s/%U/%P/%G/%H/%J_%I.%EJ.%EI", "", b"/s/ann/apollo/team/h1/1_4.1.4"),
        (b"g/%JG/x%JG", "/a/b", b"g/a/b/xa/b"),
        (b"%JG", "/a", b"a"),
        (b"g/%JG/%J", "", b"g/1"),
        (b"%JG/%J", "", b"1"),
        (b"/%JG", "", b"/"),
        (b"100%/%j%X", "", b"100%/%j%X"),
    ],
)
def test_patterns_in_directories(unconnected, name, group, filled):
    job = unconnected.job("true", user="ann", index=4, array="4")
    job.spec = replace(job.spec, job_group=group, request=replace(job.spec.request, project="apollo", group="team"))
    assert fill_directory(job, name) == filled
    assert fill_file(job, b"%JG.%I.%U") == b"1G.4.%U"
    assert fill_directory(replace(job, run=None), b"%H") == b"%H"


def test_open_mpi_gets_each_jobs_own_allocation_and_the_users_settings(rig):
    outer = environment(rig, buckets=TWO_HOSTS, env=b"OMPI_MCA_plm_rsh_agent=ssh")
    assert outer["OMPI_MCA_orte_default_hostfile"] == outer["PRTE_MCA_prte_default_hostfile"]
    assert rig.run("cat $OMPI_MCA_orte_default_hostfile", buckets=TWO_HOSTS)[1] == b"h1 slots=2\nh2 slots=1\n"
    assert "PRTE_MCA_plm_ssh_agent" not in outer
    inner = environment(rig, env=os.fsencode("\0".join(map("=".join, outer.items()))))
    assert "OMPI_MCA_orte_default_hostfile" not in inner
    assert (inner["OMPI_MCA_orte_set_default_slots"], inner["OMPI_MCA_plm_rsh_agent"]) == ("1", "ssh")


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="Open MPI is not installed: apt install openmpi-bin")
def test_open_mpi_starts_a_rank_for_each_task(rig):
    def ranks(tasks, options=""):
        command = f"mpirun.openmpi --allow-run-as-root {options} printenv OMPI_COMM_WORLD_SIZE"
        return rig.run(command, buckets=(Bucket("h1", tasks, tasks),), stderr="e")[1].split()

    assert (ranks(1), ranks(3), ranks(1, "-np 2")) == ([b"1"], [b"3"] * 3, [b"2"] * 2)
    rig.configure(strict_lsf=True)
    assert (ranks(3), ranks(1, "-np 2")) == ([b"3"] * 3, [])
