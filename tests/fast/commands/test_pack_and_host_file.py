import re

import pytest

from xce.commands import registry as commands
from xce.commands.effects import Call, Out, Read, ReadFiles
from xce.commands.submit.pack import LINES_IN_COMMIT
from xce.model.selection import JobRef

PACK = """# a comment
-q short -J "a[1-2]" -R 'rusage[mem=1] span[hosts=1]' cp in.$LSB_JOBINDEX "a b" >log  # another

-P p \\
  "make && test"
./job.sh x
"""


@pytest.mark.parametrize(
    "saved", [PACK.encode(), PACK.replace("\n", "\r\n").encode("utf-8-sig"), PACK.encode("utf-16")]
)
def test_each_line_of_a_pack_is_a_job(sh, saved):
    sh.files["pack"] = saved
    sh.save("./job.sh", "#BSUB -n 2\nwork\n")
    assert sh("bsub -pack pack") == (
        "Job <1> is submitted to queue <short>.\n"
        "Job <2> is submitted to default queue <normal>.\n"
        "Job <3> is submitted to default queue <normal>.\n"
        "3 lines parsed, 3 jobs submitted, 0 errors found.\n",
        "",
        0,
    )
    commands = [sh.spec(job).program.command for job in (1, 2, 3)]
    assert commands == [b'cp in.$LSB_JOBINDEX "a b" >log', b"make && test", b"./job.sh x"]
    assert (len(sh.spec(1).array), sh.spec(2).request.project, sh.spec(3).request.tasks) == (2, "p", (2, 2))


@pytest.mark.parametrize("line", ["-K true", "-Is sh", "-pack other true", "-q nosuch true", "-n 2", "echo 'a", "-h"])
def test_a_pack_stops_at_a_bad_line_unless_told_to_skip_it(sh, line):
    sh.save("pack", f"true\n\n{line}\ntrue\n")
    stopped, skipped = sh("bsub -pack pack"), sh("bsub -pack pack", environment={"LSB_PACK_SKIP_ERROR": "Y"})
    assert stopped.out.endswith("2 lines parsed, 1 jobs submitted, 1 errors found.\n")
    assert skipped.out.endswith("3 lines parsed, 2 jobs submitted, 1 errors found.\n")
    for reply in (stopped, skipped):
        assert reply.err.startswith("Line#3 ")
        assert reply.code == 255


@pytest.mark.parametrize(
    ("line", "text", "cause"),
    [
        ("-pack pack true", "true", "takes no command"),
        ("-q short -pack pack", "true", "no other option"),
        ("-pack pack", "# nothing\n", "has no jobs"),
        ("-pack pack", "\x7fELF\0", "not text"),
        ("-pack pack", "a\n" * 100_001, "may have 100,000 jobs"),
    ],
    ids=range(5),
)
def test_a_bad_pack_submits_nothing(sh, line, text, cause):
    sh.save("pack", text)
    assert cause in sh(f"bsub {line}").err
    assert sh("bjobs -a").out == ""


def test_a_retried_pack_submits_each_line_once_and_repeats_its_output(sh):
    count = 2 * LINES_IN_COMMIT + 1
    sh.save("pack", "/bin/true\n" * count)
    interrupted = commands.run(Call("bsub", ["-pack", "pack"], "ann", "login", key="k"), sh.cluster.controller)
    next(interrupted)
    first_chunk = interrupted.send(sh.files["pack"])
    assert len(sh("bjobs -noheader").rows) == LINES_IN_COMMIT
    assert sh("bsub -pack pack", key="k").code == 0
    assert next(effect for effect in sh.effects if isinstance(effect, Out)) == first_chunk
    assert len(sh("bjobs -noheader").rows) == count


def placed(sh, job):
    [record] = sh.cluster.controller.find(JobRef(job))
    return [bucket.host for bucket in record.run.allocation.buckets for _ in range(bucket.tasks)]


@pytest.mark.parametrize(
    ("text", "hosts"),
    [("# ranks\r\nh2 2\r\nh1\r\nh1 1 # more\r\n\r\nh2\r\n", ["h2", "h2", "h1", "h1", "h2"]), ("h2\t3", ["h2"] * 3)],
)
def test_a_host_file_gives_exact_hosts_in_order(sh, text, hosts):
    sh.save("hosts", text)
    sh.start("-hostfile hosts work")
    assert placed(sh, 1) == hosts


def test_a_host_file_waits_for_its_own_hosts_and_bmod_can_change_it(sh):
    sh.save("one", "h1 2")
    sh.save("other", "h2 3")
    sh.start("-m h1 -n 3 work", "-hostfile one work")
    assert sh.state(2) == "PEND"
    assert sh("bmod -hostfile other 2").code == 0
    sh.cluster.session()
    assert placed(sh, 2) == ["h2"] * 3


@pytest.mark.parametrize(
    ("options", "text", "cause"),
    [
        ("-n 2", "h1", "cannot be used with -n"),
        ("-R cs", "h1", "cannot be used with -R"),
        ("", "h1\nh3 2", "hosts: Line 2: h3: No such host"),
        ("", "h1 0", "Line 1: Expected a whole number"),
        ("", "h1 slots 2", "Line 1: Expected a host's name"),
        ("", "# none", "names no host"),
        ("", "h1\nh2\n" * 129, "may have 256 entries"),
    ],
    ids=range(7),
)
def test_a_bad_host_file_is_refused(sh, options, text, cause):
    sh.save("hosts", text)
    assert cause in sh(f"bsub {options} -hostfile hosts work").err


def test_the_programs_of_a_pack_are_read_in_one_round_trip(sh):
    sh.files["pack"] = b"./a\n-q nosuch ./b\n-bad ./c\n./d x\n./a\n"
    sh.save("./a", "#BSUB -n 2\nwork\n")
    sh.save("./d", "#BSUB -n 3\nwork\n")
    reply = sh("bsub -pack pack", environment={"LSB_PACK_SKIP_ERROR": "Y"})
    assert re.findall(r"Line#\d", reply.err) == ["Line#2", "Line#3"]
    assert [sh.spec(job).request.tasks for job in (1, 2, 3)] == [(2, 2), (3, 3), (2, 2)]
    assert [type(each) for each in sh.effects if isinstance(each, Read | ReadFiles)] == [Read, ReadFiles]
