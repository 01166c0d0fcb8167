import subprocess
from pathlib import Path

import pytest

from xce.commands.effects import Attach, Read
from xce.commands.submit.bsub_parser import FIRST_READ
from xce.model.attributes import Rule
from xce.model.selection import JobRef
from xce.model.spec import ATTRIBUTES, JobSpec, Program, Request


def test_the_reply_names_the_queue(sh):
    assert sh("bsub true") == ("Job <1> is submitted to default queue <normal>.\n", "", 0)
    assert sh("bsub -q short true") == ("Job <2> is submitted to queue <short>.\n", "", 0)


def test_several_words_reach_the_job_as_they_were(sh):
    words = ["a b", "$HOME", "it's", "", "*", "\udcff", "-n"]
    sh(["bsub", "printf", "<%s>", *words])
    printed = subprocess.run(["sh", "-c", sh.spec(1).program.command], capture_output=True, check=True).stdout
    assert printed == b"<a b><$HOME><it's><><*><\xff><-n>"


def test_one_word_is_shell_text_and_costs_no_read(sh):
    sh(["bsub", "make && ./test > log"])
    assert sh.spec(1).program.command == b"make && ./test > log"
    assert not any(isinstance(effect, Read) for effect in sh.effects)


def test_every_field_of_a_spec_can_be_set(sh):
    sh.save("job.sh", "#BSUB -J 'a[1-3]%2'\ntrue\n")
    sh.save("/proc/self/limits", Path("/proc/self/limits").read_text())
    sh.while_waiting += [sh.cluster.session, lambda: sh.finish(1)]
    lines = (
        "-Is -tty true",
        "-q short -P p -G g -n 2 -R cs -m h1 -nnodes 1 -x -W 9 -We 5 -M 1G -sp 70 -cwd d -i i -oo o -eo e -outdir od "
        "-L /bin/bash -E pre -Ep post -c 3 -wa URG -wt 2 -w 'done(1)' -ti -H -b 2099:1:1:0:0 -t 2099:1:2:0:0 -r "
        "-g /g -Jd text -B -u me -app x job.sh argument '&'",
        "-gpu num=1 -Q 9 -N -C 1 -D 1 -F 1 -S 1 -v 1 -p 1 -T 1 -ul -is job.sh -f 'a > b' -s USR1 -ptl 1 -eptl 1 true",
    )
    sh.submit(*lines, umask=0o077)
    given = set(" ".join(lines).split())
    # Set by XCE, or declared with an option of their own that the lines above leave to the attribute's test.
    others = {
        name
        for name, each in ATTRIBUTES.items()
        if (each.option.name not in given if each.option else Rule.FIXED in each.rules)
    }
    specs = [sh.spec(job) for job in (1, 2, 3)]
    for kind, parts in ((JobSpec, specs), (Request, [s.request for s in specs]), (Program, [s.program for s in specs])):
        names = kind.__struct_fields__[-len(kind.__struct_defaults__) :]
        defaults = dict(zip(names, kind.__struct_defaults__, strict=True))
        unset = {name for name, default in defaults.items() if all(getattr(part, name) == default for part in parts)}
        unset -= {"application", "mem_reservation"}  # they need a profile, and right-sizing
        unset -= {"esubs", *others}
        assert unset <= {"origin", "inherited", "sweep", "avoided_hosts", "excluded_hosts"}  # no option sets those


def test_the_command_line_beats_the_script_option_by_option(sh):
    sh("bsub -n 3 -R cs -oo new", stdin="#BSUB -n 2 -q short -o old\n#BSUB -R rusage[mem=1]\n#BSUB -R order[ut]\ntrue")
    request, program = sh.spec(1).request, sh.spec(1).program
    assert (request.tasks, request.queue, request.requirements) == ((3, 3), "short", ("cs",))
    assert (program.stdout, program.overwrite_stdout) == (b"new", True)


@pytest.mark.parametrize(
    ("path", "text", "executable", "spooled"),
    [
        ("./job", "#BSUB -n 2\ndate\n", True, True),
        ("./job", "#!/bin/sh\ndate\n", True, False),
        ("./job", "date\n", False, True),
        ("job.sh", "date\n", False, True),
        ("sort", "some data\n", False, False),
        ("./tool", "\x7fELF\0" + "#BSUB -n 2\n" * 10**5, True, False),
    ],
    ids=["directives", "runs in place", "not executable", "bare name", "data file", "binary"],
)
def test_which_files_are_spooled(sh, path, text, executable, spooled):
    sh.save(path, text, executable=executable)
    sh.submit(f"{path} 'a b'")
    assert [effect.limit for effect in sh.effects if isinstance(effect, Read)] == [FIRST_READ]
    program = sh.spec(1).program
    assert program.command == f"{path} 'a b'".encode()
    if spooled:
        assert (sh.cluster.controller.content(program.script), program.arguments) == (text.encode(), (b"a b",))
    else:
        assert (program.script, program.arguments) == (None, ())


def test_a_long_script_is_spooled_whole(sh):
    text = "#BSUB -n 2\n" + "echo\n" * FIRST_READ + "#BSUB -q short\n"
    sh.save("long.sh", text)
    sh.submit("long.sh")
    assert (sh.cluster.controller.content(sh.spec(1).program.script), sh.spec(1).request.queue) == (
        text.encode(),
        "short",
    )


def test_equal_environments_are_stored_once_and_bytes_survive(sh):
    sh("bsub true", environment={"A": "\udcff", "B": "2"})
    sh(["bsub", "-J", "n\udcff", "-o", "o\udcff", "true"], environment={"B": "2", "A": "\udcff"})
    first, second = sh.spec(1), sh.spec(2)
    assert first.program.environment == second.program.environment
    assert sh.cluster.controller.content(first.program.environment) == b"A=\xff\0B=2"
    assert (second.name, second.program.stdout) == ("n\\xff", b"o\xff")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-nodes 2 true", "did you mean -nnodes?"),
        ("-n 4,2 true", "-n 4,2"),
        ("-M lots true", "MEMLIMIT value <lots> is not valid"),
        ("-J 'a[3-1]' true", "Bad job name"),
        ("-J 'a[1-2000000]' true", "1,000,000"),
        ("-R 'rusage[mem=]' true", "^"),
        ("-w 'done(99)' true", "99"),
        ("-I -K true", "interactive"),
        ("-n 2", "No command"),
        ("-pack jobs.txt", "jobs.txt: No such file"),
        ("-jsdl job.xml", "does not read the file of -jsdl"),
        ("-n", "-n needs a value"),
    ],
)
def test_a_refusal_is_one_message_and_no_job(sh, line, cause):
    reply = sh(f"bsub {line}")
    assert (reply.out, reply.code) == ("", 255)
    assert cause in reply.err
    assert reply.err.endswith("Job not submitted.\n")
    assert reply.err.count("Job not submitted") == 1
    assert sh("bjobs -a").out == ""


def test_notices_go_only_to_a_terminal(sh):
    assert sh("bsub -n 99 -app x true").err == ""
    notes = sh("bsub -n 99 -app x true", stderr_is_terminal=True).err.splitlines()
    assert notes[0] == "Note: -app x is ignored."
    assert len(notes) == 2


def test_a_dependency_that_can_never_be_met_gets_a_notice(sh):
    for line in ("bsub -H -J 'a[1-5]' true", "bkill '1[3]'"):
        sh(line)
    whole = sh("bsub -w 'done(1)' true", stderr_is_terminal=True).err
    paired = sh("bsub -J 'b[1-5]' -w 'done(1[*])' true", stderr_is_terminal=True).err
    assert whole.startswith("Note: Job 2 will never start: its dependency done(1) can never be met")
    assert paired.startswith("Note: Job 3[3] will never start: its dependency done(1[3]) can never be met")
    assert sh("bsub -w 'ended(1)' true", stderr_is_terminal=True).err == ""


def test_a_retry_gives_the_same_job(sh):
    assert sh("bsub true", key="k") == sh("bsub true", key="k")


@pytest.mark.parametrize("code", [0, 42])
def test_waiting_gives_the_exit_code(sh, code):
    sh.while_waiting = [lambda: None, sh.cluster.session, lambda: sh.finish(1, code)]
    reply = sh("bsub -K work")
    assert reply.err == "<<Waiting for dispatch ...>>\n<<Starting on h1>>\n<<Job is finished>>\n"
    assert reply.code == code


def test_an_interactive_job_is_attached_once_it_starts(sh):
    sh.while_waiting = [sh.cluster.session, lambda: sh.finish(1, 3)]
    assert sh("bsub -Is bash").code == 3
    assert [effect.job.id for effect in sh.effects if isinstance(effect, Attach)] == [1]


@pytest.mark.parametrize("saved", ["#!/bin/sh\r\nwork\r\n", "\ufeff#!/bin/sh\nwork\n"])
def test_an_executable_script_from_windows_runs_converted_even_without_directives(sh, saved):
    sh.save("./job.sh", saved)
    sh.submit("./job.sh")
    assert sh.cluster.controller.content(sh.spec(1).program.script) == b"#!/bin/sh\nwork\n"


@pytest.mark.parametrize(
    ("written", "path"),
    [("~/o", b"/h/o"), ("$HOME/o", b"/h/o"), ("${HOME}", b"/h"), ("~o", b"~o"), ("$HOMES/o", b"$HOMES/o")],
)
def test_a_path_in_a_directive_may_start_at_home(sh, written, path):
    script = f"#BSUB -o {written} -cwd {written} -J ~\nwork"
    reply = sh("bsub", stdin=script, environment={"HOME": "/h"}, stderr_is_terminal=True)
    assert (sh.spec(1).program.stdout, sh.spec(1).program.cwd, sh.spec(1).name) == (path, path, "~")
    assert ("is taken as written" in reply.err) == (b"$" in path)


@pytest.mark.parametrize("quote", ["'", '"'])
def test_a_requirement_may_come_in_literal_quotes(sh, quote):
    assert sh(["bsub", "-R", f"{quote}rusage[lic=1:duration=1] select[hname!='h1']{quote}", "true"]).code == 0
    assert sh.spec(1).request.requirements == ("rusage[lic=1:duration=1] select[hname!='h1']",)


def test_waiting_for_a_job_that_is_killed_while_pending_gives_126(sh):
    sh.while_waiting = [lambda: sh.cluster.controller.kill("ann", JobRef(1))]
    reply = sh("bsub -K -H work")
    assert reply.code == 126
    assert "<<Terminated while pending>>" in reply.err


def test_a_bsub_line_that_starts_with_no_option_is_a_comment(sh):
    reply = sh("bsub", stdin="#BSUB options follow -n 9\n#BSUB -n 2\nwork", stderr_is_terminal=True)
    assert sh.spec(1).request.tasks == (2, 2)
    assert "Line 1: '#BSUB options follow -n 9' is a comment" in reply.err


@pytest.mark.parametrize("text", ["", "\n", "#!/bin/sh\n#BSUB -n 2\n"])
@pytest.mark.parametrize("path", ["empty.sh", "./empty.sh"])
def test_a_script_without_commands_is_refused(sh, text, path):
    sh.save(path, text)
    assert sh(f"bsub {path}") == (
        "",
        f"{path}: No command is specified in the script file. Job not submitted.\n",
        255,
    )
