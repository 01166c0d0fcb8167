import pytest

from xce.commands.effects import Wait

REACHED = "Pending job threshold reached"


def test_the_defaults_refuse_nothing(sh):
    sh.submit(*["-J 'a[1-1000000]' work"] * 3)
    assert "MAX_JOB_ARRAY_SIZE = 1000000" in sh("bparams -a").out
    assert "MAX_PEND_JOBS = 2147483647" in sh("bparams -a").out


def test_array_size(sh):
    sh.set(max_array_size=3)
    reply = sh("bsub -J 'a[1-4]' work")
    assert reply.err.startswith("Job array index too large") and reply.err.endswith("Job not submitted.\n")
    sh.submit("-J 'a[100-300:100]' work")
    assert "MAX_JOB_ARRAY_SIZE = 3" in sh("bparams -a").out


def test_held_jobs_and_elements_count_until_they_start_or_end(sh):
    sh.set(max_pending_jobs_per_user=3, user_max_pending_jobs={"bob": 4})
    sh.submit("-H work")
    assert "user ann may have 3, has 1, and this would add 3" in sh("bsub -J 'a[1-3]' work").err
    sh.submit("-J 'a[1-2]' work")
    assert REACHED in sh("bsub work").err
    sh.submit("-H -J 'b[1-4]' work", user="bob")
    sh.cluster.session()
    sh("bkill 1")
    sh.submit("-H -J 'c[1-3]' work")
    assert [row[-1] for row in sh("busers -w ann bob").rows] == ["MPEND", "3", "4"]
    assert REACHED in sh("brequeue -e 1").err
    assert sh("brequeue 2").code == 0  # its elements run


def test_a_group_and_the_cluster(sh):
    sh.configure('[groups.lab]\nmembers = ["ann", "bob"]\nmax_pending_jobs = 2')
    sh.set(max_pending_jobs=3)
    for user in ("ann", "bob", "eve"):
        sh.submit("work", user=user)
    assert "group lab may have 2" in sh("bsub work").err
    assert "the cluster may have 3" in sh("bsub work", user="eve").err
    assert sh("busers -w lab").rows[1][-1] == "2"


def test_a_pack_stops_at_the_limit_and_a_repeated_submission_is_no_new_job(sh):
    sh.set(max_pending_jobs_per_user=2)
    sh.save("pack", "work\n" * 5)
    for _ in range(2):
        reply = sh("bsub -pack pack", key="k")
        assert reply.err.startswith(f"Line#3 {REACHED}") and "2 jobs submitted" in reply.out


@pytest.mark.parametrize(("strict", "environment"), [(True, {}), (False, {"LSB_NTRIES": "3"})])
def test_bsub_tries_again(sh, strict, environment):
    sh.set(max_pending_jobs_per_user=1, strict_lsf=strict)
    sh.submit("-H work")
    sh.while_waiting = [
        lambda: sh.cluster.advance(60),
        lambda: (sh.cluster.advance(60), sh.set(max_pending_jobs_per_user=2)),
    ]
    reply = sh("bsub work", environment=environment)
    assert (reply.code, reply.err) == (0, f"{REACHED}. Retrying in 60 seconds...\n" * 2)


def test_bsub_gives_up(sh):
    sh.set(max_pending_jobs_per_user=1, strict_lsf=True)
    assert sh("bsub -J 'a[1-2]' work").code and not any(isinstance(effect, Wait) for effect in sh.effects)
    sh.submit("-H work")
    sh.while_waiting = [lambda: sh.cluster.advance(60)]
    assert sh("bsub work", environment={"LSB_NTRIES": "2"}).err.endswith("Job not submitted.\n")
