"""What the job's shell makes of bsub's command words, by default and under strict_lsf."""

import os
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from xce.commands.submit.command_words import join_arguments
from xce.worker.job_setup.shell import command_argv

VARIABLES = {"PATH": os.environ["PATH"], "HOME": "/h", "LSB_JOBINDEX": "3", "LS_SUBCWD": "/d", "LSB_HOSTS": "a b"}


def make_strict(sh):
    controller = sh.cluster.controller
    controller.reconfigure(replace(controller.config, strict_lsf=True))


@pytest.fixture
def run(sh, tmp_path):
    """Submit a line as a user's shell would split it, and run the stored command."""
    (tmp_path / "a.txt").write_text("text\n")

    def run(line, **facts):
        reply = sh(f"bsub {line}", **facts)
        program = sh.spec(int(reply.out.split("<")[1].split(">")[0])).program
        words = command_argv(program.command, wait=program.wait_for_background)
        return subprocess.run(words, cwd=tmp_path, env=VARIABLES, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("line", "output"),
    [
        (r"echo in.\$LSB_JOBINDEX \${LSB_JOBINDEX}x \$LS_SUBCWD/f", "in.3 3x /d/f\n"),
        (r"printf %s, \$LSB_HOSTS", "a,b,"),
        (r"echo hi \| wc -c", "3\n"),
        (r"cd / \; pwd", "/\n"),
        (r"false \|\| echo a \&\& echo b", "a\nb\n"),
        (r"echo hi \> out \; cat out", "hi\n"),
        (r"ls nothing '>out' '2>&1' \; grep -c nothing '<out'", "1\n"),
        (r"echo hi '>o.$LSB_JOBINDEX' \; cat o.3", "hi\n"),
        ("'echo a' b", "a b\n"),
        ("echo 'a $LSB_JOBINDEX' \"it's\" '(x)'", "a $LSB_JOBINDEX it's (x)\n"),
        ("sh -c 'echo $LSB_JOBINDEX | cat'", "3\n"),
        ("echo '$HOME'", "$HOME\n"),
    ],
)
def test_words_that_both_rules_read_alike(sh, run, strict, line, output):
    if strict:
        make_strict(sh)
    assert run(line).stdout == output


@pytest.mark.parametrize(
    ("line", "default", "strict"),
    [
        ("echo 'a|cat'", "a|cat\n", "a\n"),
        ("echo '*.txt'", "*.txt\n", "a.txt\n"),
        ("echo 'x$HOME'", "x$HOME\n", "x/h\n"),
        (r"echo hi '> out' \; cat out \; rm out", "hi\n", "hi > out\n"),
        (r"find a.txt -exec echo {} \; \| wc -c", "6\n", ""),
        (r"find a.txt -exec echo '>' {} + \; echo b", "> a.txt\nb\n", "b\n"),
        ("printf %s, a '' b", "a,,b,", "a,b,"),
    ],
)
def test_words_that_the_rules_read_differently(sh, run, line, default, strict):
    assert run(line).stdout == default
    make_strict(sh)
    assert run(line).stdout == strict


@pytest.mark.parametrize("word", ["<html>", ">=5", "->", "a>b", "> two words", "$LSF_X", "$LSB", "(", "{", "!", "~"])
def test_a_word_that_only_resembles_syntax_stays_literal(word):
    assert join_arguments([word], strict=False) == shlex.quote(word)


@given(st.lists(st.text("ab $'\"\\*#(){}~!`\n=-", max_size=6)))
def test_ordinary_words_are_quoted(words):
    assert shlex.split(join_arguments(words, strict=False)) == words


def test_a_first_word_with_spaces_that_names_a_program_is_quoted(sh):
    sh.save("./my tool", "\x7fELF\0")
    sh.save("/opt/on path", "\x7fELF\0")
    sh.submit("'./my tool' a", "'on path' a", "'off path' a", environment={"PATH": "/bin:/opt"})
    assert [sh.spec(job).program.command for job in (1, 2, 3)] == [b"'./my tool' a", b"'on path' a", b"off path a"]


def test_text_that_ends_in_an_ampersand_waits(sh):
    sh.submit("'a & b &'", r"a \& b \&", "'a & b'", r"'echo \&'", "echo 'a &'")
    assert [sh.spec(job).program.wait_for_background for job in range(1, 6)] == [True, True, False, False, False]
    assert sh.spec(1).program.command == b"a & b &"


def test_strict_lsf_waits_for_all_command_text_but_not_for_scripts(sh, run):
    make_strict(sh)
    result = run("'(sleep 0.1; touch late) >/dev/null 2>&1 & trap ls EXIT; (exit 7) # comment'")
    assert (result.returncode, result.stdout) == (7, "a.txt\nlate\n")
    sh("bsub", stdin="a &\n")
    assert not sh.spec(2).program.wait_for_background


def test_bmod_replaces_all_that_belongs_to_the_command(sh):
    sh.save("./job", "#BSUB -H\nwork\n")
    sh.submit(r"./job \> out")
    assert sh("bmod -Z 'a & b &' 1").code == 0
    program = sh.spec(1).program
    assert (program.script, program.script_path, program.argument_text) == (None, None, None)
    assert program.wait_for_background
    sh("bmod -Z 'a & b' 1")
    assert not sh.spec(1).program.wait_for_background


def test_the_first_n_m_and_w_win_under_strict_lsf(sh):
    script = "#BSUB -n 2 -M 2 -W 2 -J a\n#BSUB -n 3 -M 3 -W 3 -J b\ncat <<E\n#BSUB -P inner\nE\n"

    def read(job):
        spec = sh.spec(job)
        return spec.request.tasks[0], spec.request.mem_limit >> 20, spec.request.run_limit // 60, spec.name

    sh("bsub", stdin=script)
    make_strict(sh)
    sh("bsub", stdin=script)
    sh("bsub -n 4 -n 5", stdin=script)
    assert [read(job) for job in (1, 2, 3)] == [(3, 3, 3, "b"), (2, 2, 2, "b"), (4, 2, 2, "b")]
    assert [sh.spec(job).request.project for job in (1, 2)] == ["default", "inner"]
