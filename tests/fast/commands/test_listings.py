import json
import re
from datetime import datetime

import pytest

from xce.commands.command import ROWS_IN_CHUNK
from xce.commands.conf_files import conf_files
from xce.commands.lsf.output import text
from xce.commands.lsf.output.job_fields import JOB_FIELDS
from xce.commands.registry import COMMANDS
from xce.model.items import parse_ranges
from xce.model.job import Usage
from xce.model.orders import AttemptId, Running
from xce.model.selection import JobRef
from xce.protocol.sweeps import SweepSubmission


def test_the_standard_layout(sh):
    sh.start("-n 6 -J a_very_long_name work", "-n 8 -J short work")
    when = text.short_time(sh.cluster.controller.now)
    assert sh("bjobs").out == (
        "JOBID   USER    STAT  QUEUE      FROM_HOST   EXEC_HOST   JOB_NAME   SUBMIT_TIME\n"
        f"1       ann     RUN   normal     login       4*h1        *long_name {when}\n"
        "                                             2*h2\n"
        f"2       ann     PEND  normal     login                   short      {when}\n"
    )
    assert [row[5:7] for row in sh("bjobs -w -noheader").rows] == [["4*h1:2*h2", "a_very_long_name"], ["-", "short"]]


def test_a_big_array_streams_in_chunks(sh):
    sh.submit("-J 'a[1-5000]' work")
    assert [row[5] for row in sh("bjobs -noheader").rows] == [f"a[{index}]" for index in range(1, 5001)]
    assert max(effect.text.count("\n") for effect in sh.effects) == ROWS_IN_CHUNK


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("", "one a[1] a[2] a[3] held"),
        ("-a", "one a[1] a[2] a[3] held old"),
        ("-d", "old"),
        ("-r", "one a[1]"),
        ("-p", "a[2] a[3] held"),
        ("-s", "held"),
        ("2[2-3] 4", "a[2] a[3] old"),
        ("5", "theirs"),
        ("-J 'a[3]'", "a[3]"),
        ("-aJ 'o*'", "one old"),
        ("-u bob", "theirs"),
        ("-u all -m h2", "theirs"),
        ("-q short 0", "held"),
        ("-g /top", "one"),
        ("-P p", "held"),
    ],
)
def test_choosing_jobs(sh, choice, names):
    sh.start("-J one -g /top/sub work", "-J 'a[1-3]%1' work", "-J held -H -q short -P p work", "-J old work")
    sh.start("-J theirs -m h2 work", user="bob")
    sh.finish(4)
    assert sh(f"bjobs -noheader -o name {choice}").out.split() == names.split()


def test_an_old_job_leaves_listings_but_not_its_id(sh):
    sh.start("sleep 5")
    sh.cluster.advance(4000)
    assert sh("bjobs -a") == ("", "No job found\n", 0)
    assert sh.state(1) == "DONE"


def test_pending_reasons_have_lsf_words_and_xce_text(sh):
    sh.start("-n 8 work", "work")
    assert sh("bjobs -p").out.splitlines()[2] == " Job slot limit reached: 2 hosts;"
    assert re.search(r" PENDING REASONS:\n Job slot limit reached: 2 hosts;\n   \w.*\.\n", sh("bjobs -l 2").out)


def test_widths_and_bad_fields(sh):
    sh.submit("-J abcdef work")
    assert (
        sh("bjobs -o 'id:-3 name:4 exec_host: delimiter=\"|\"'").out == "JOB|JOB_|EXEC_HOST  \n  1|*def|-          \n"
    )
    assert sh("bjobs -o jobname").err.endswith("did you mean job_name?\n")


def test_every_field_prints_in_every_state(sh):
    sh.start("-W 9 -M 1G -gpu num=1 work", "-J 'a[1-2]' -H work", "work", "work")
    sh.finish(3, 7)
    sh("bstop 4")
    records = json.loads(sh("bjobs -a -json -o all").out)["RECORDS"]
    assert [record["STAT"] for record in records] == ["RUN", "PSUSP", "PSUSP", "USUSP", "EXIT"]
    assert all(set(record) == {field.name.upper() for field in JOB_FIELDS.fields} for record in records)
    assert (records[0]["MEMLIMIT"], records[0]["RUNTIMELIMIT"], records[-1]["EXIT_CODE"]) == ("1 G", "9.0", "7")


def test_a_name_cannot_add_rows_or_steer_the_terminal(sh):
    sh(["bsub", "-J", "a\n9 x RUN\x1bc", "work"])
    for command in ("bjobs -w", "bjobs -o name"):
        assert "a;9 x RUN\\x1bc" in sh(command).out


@pytest.mark.parametrize("command", ["bjobs -w", "bjobs -UF", "bjobs -o all", "bhist -w", "bhist -UF", "bacct -UF"])
def test_commands_are_for_their_owner_and_administrators(sh, command):
    sh.start("-E 'login s3cret' curl s3cret")
    sh.finish(1)
    assert "s3cret" in sh(f"{command} 1").out
    assert "s3cret" in sh(f"{command} 1", user="root").out
    assert "ann" in sh(f"{command} 1", user="bob").out
    assert "s3cret" not in sh(f"{command} 1", user="bob").out
    assert sh("bjobs -a -u all -J 'curl s*'", user="bob").out == ""


def test_array_summary(sh):
    sh.start("-J 'prepare[1-200]%3' work")
    sh.finish("1[1]")
    assert sh("bjobs -A").out == (
        "JOBID       ARRAY_SPEC  OWNER   NJOBS PEND DONE  RUN EXIT SSUSP USUSP PSUSP\n"
        "1           prepare[   ann        200  197    1    2    0     0     0     0\n"
    )


def test_history_counts_the_seconds_in_each_state(sh):
    sh.submit("-H -J n work")
    for command, seconds in (("bjobs", 10), ("bresume 1", 20), ("bstop 1", 40), ("bresume 1", 5)):
        assert sh(command).code == 0
        sh.cluster.session()
        sh.cluster.advance(seconds)
    sh.finish(1, 3)
    assert (
        sh("bhist 1").out.splitlines()[2]
        == "1       ann     n         0       10      25      40      0       0       75"
    )
    story = sh("bhist -UF 1").out
    assert re.search("Submitted.*Released.*Dispatched to <h1>.*Suspended.*Resumed.*exit code 3.*<exit>", story, re.S)


def test_accounting(sh):
    sh.start("sleep 10", "sleep 30", "work", "work")
    sh.finish(3, 1)
    sh.cluster.advance(60)
    summary = " ".join(sh("bacct").out.split())
    assert "done jobs: 2 Total number of exited jobs: 1" in summary
    assert "Total run time: 40.00" in summary
    assert "exited jobs: 0" in " ".join(sh("bacct -d -C .-1,").out.split())
    assert sh("bacct -C 1999/01/01,1999/12/31").code == 255


def test_hosts_queues_users_and_limits(sh):
    sh.start("-n 4 work", "-n 2 -P small -R rusage[lic=3] work", "-P small work")
    assert sh("bhosts").out == (
        "HOST_NAME          STATUS       JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV\n"
        "h1                 closed          -      4      4      4      0      0      0\n"
        "h2                 ok              -      4      2      2      0      0      0\n"
    )
    assert sh("bhosts -w h1").rows[1][1] == "closed_Full"
    assert sh("bhosts -s").rows[1] == ["lic", "1", "3", "ALL"]
    assert sh("bqueues normal").out == (
        "QUEUE_NAME      PRIO STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN  SUSP\n"
        "normal           30  Open:Active       -    -    -    -     7     1     6     0\n"
    )
    assert sh("busers").rows[1] == ["ann", "-", "-", "7", "1", "6", "0", "0", "0"]
    assert sh("blimits").rows[1] == ["few", "-", "-", "-", "-", "small", "slots", "2/2"]
    assert sh("blimits -P other").err == "No resource usage found.\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("lshosts h1", "h1           X86_64  generic   1.0     4    16G    16G    Yes (cs)\n"),
        ("lsload h2", "h2                  ok   0.0   0.0   0.0   0%   0.0   0     0  100G   16G   64G\n"),
        ("lsclusters", "demo           ok       h1                         root        2        2\n"),
        ("lsid", "My cluster name is demo\n"),
        ("lsinfo", "cs            Boolean   N/A\n"),
        ("bhosts -l h2", "HOST  h2\n"),
        ("bhosts -gpu", "h2                 1 "),
        ("bqueues -l normal", "This is the default queue.\n"),
        ("bparams", "Default Queues:  normal\n"),
    ],
)
def test_descriptions_of_the_cluster(sh, line, expected):
    assert expected in sh(line).out


def test_the_files_agree_with_the_commands(sh):
    files = conf_files(sh.cluster.controller.config, "/conf")

    def settings(text):
        return dict(re.findall(r"(\w+) ?= ?(.*)", text))

    assert settings(files["lsf.conf"]) == settings(sh("badmin showconf mbd").out)
    assert settings(files["lsf.conf"]) == settings(sh("lsadmin showconf lim").out)
    assert settings(files["lsbatch/demo/configdir/lsb.params"]) == settings(sh("bparams -a").out)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_unknown_options(sh, command):
    assert sh(f"{command} -h").err.startswith(f"Usage: {command} ")
    assert sh(f"{command} -h").code == 0
    assert sh(f"{command} -zz").err.startswith("-zz: Illegal option")
    assert sh(f"{command} -zz").code == 255


def test_a_job_is_unknown_only_while_its_host_is_long_silent(sh):
    sh.start("-m h1 done", "-m h1 work", "-m h2 work", "-H work")
    sh.finish(1)
    controller, known = sh.cluster.controller, ["DONE", "RUN", "RUN", "PSUSP"]
    controller.set_unavailable("h1", "It is joining")
    assert sh.state("1 2 3 4").split() == known
    controller.set_unavailable("h1", "It does not answer", for_long=True)
    assert sh.state("1 2 3 4").split() == ["DONE", "UNKWN", "RUN", "PSUSP"]
    for form in ("", "-w", "-W", "-r"):
        assert sh(f"bjobs {form}").rows[1][:3] == ["2", "ann", "UNKWN"]
    assert '"STAT":"UNKWN"' in sh("bjobs -json -o stat 2").out
    assert "Status <UNKWN>" in sh("bjobs -l 2").out
    assert "unable to reach the execution host" in sh("bjobs -l 2").out
    assert sh("bjobs -sum").rows[1] == ["1", "0", "0", "1", "1", "0"]
    assert (sh("bacct -l 2"), sh("bacct -l 9").code) == (("", "No matching job found\n", 0), 255)
    controller.set_unavailable("h1", None, for_long=True)
    assert sh.state("1 2 3 4").split() == known


def test_bjobs_with_usage_has_fifteen_words_in_every_state(sh):
    sh.start("-P 'two words' -n 6 work", "-J a_rather_long_name work", "-H work")
    running = sh.cluster.controller.find(JobRef(1))[0]
    sh.cluster.controller.report(Running(AttemptId.of(running), Usage(3659.999, 300 * 2**20, 2**30, 1, 77)))
    sh.cluster.advance(5)
    sh.finish(2)
    header, *rows = sh("bjobs -a -W", environment={"LSB_BJOBS_FORMAT": "jobid"}).rows
    wide, held, done = (dict(zip(header, row, strict=True)) for row in rows)
    assert " ".join(header[7:]) == "SUBMIT_TIME PROJ_NAME CPU_USED MEM SWAP PIDS START_TIME FINISH_TIME"
    assert [wide[name] for name in header[8:13]] == ["two_words", "001:01:00.00", "300", "0", "77"]
    assert (held["EXEC_HOST"], held["START_TIME"], wide["FINISH_TIME"]) == ("-", "-", "-")
    started, ended = (datetime.strptime(f"2024/{done[name]}", "%Y/%m/%d-%H:%M:%S") for name in header[-2:])
    assert (done["JOB_NAME"], (ended - started).seconds) == ("a_rather_long_name", 5)


def test_bjobs_with_time_left(sh):
    sh.start("-W 2:00 work")
    sh.cluster.advance(30 * 60)
    for flag, title, cell in (("-WL", "TIME_LEFT", "1:30"), ("-WP", "%COMPLETE", "25.00%")):
        header, row = sh(f"bjobs {flag}").rows
        assert (header[-1], row[-2:]) == (title, [cell, "L"])


def test_lshosts_lists_gpus(sh):
    assert [row[:-4] for row in sh("lshosts -gpu").rows] == [["HOST_NAME", "gpu_id"], ["h2", "0"], ["1"]]


@pytest.mark.parametrize("line", ["bjobs -sla 1", "bjobs -aff 1", "bjobs -Jd 1", "bkill -Jd 1", "bmod -env A=1 1"])
def test_an_option_that_only_lsf_has_is_not_read_as_fused_ones(sh, line):
    sh.submit("-J d work")
    reply = sh(line)
    assert (reply.out, reply.code, "does not support it" in reply.err, sh.state(1)) == ("", 255, True, "PEND")


def test_a_sweep_in_full_counts_its_items_and_no_processes(sh):
    sweep = SweepSubmission((b"work",), b"/", b"", pieces=parse_ranges("1-20").pieces())
    sh.cluster.controller.submit(sweep.spec("ann", "h1"), {})
    assert " 20 in all, 0 done, 0 failed;" in sh("bjobs -l 1").out
    sh.cluster.session()
    assert "PID" not in sh("bjobs -l 1").out
