"""-h, the man pages, and what a command says of an option or a queue that does not exist."""

import shutil
import subprocess

import pytest

from xce.commands.help import EXAMPLES, man_page
from xce.commands.registry import COMMANDS
from xce.commands.unsupported import lsf_options


def test_bsub_help_starts_with_examples_and_common_options(sh):
    lines = sh("bsub -h").err.splitlines()
    headings = [line for line in lines[2:] if line and not line.startswith(" ")]
    assert headings == ["Examples:", "Common options:", "Other options:", "Accepted and ignored:"]
    assert {"-n", "-R", "-M", "-W", "-o", "-q"} <= {line.split()[0] for line in lines[:25] if line}


@pytest.mark.parametrize("line", [line for examples in EXAMPLES.values() for line, _ in examples])
def test_examples_are_accepted(sh, line):
    sh.start("-J a work")
    sh.while_waiting += [sh.cluster.session, lambda: sh.finish(2)]
    reply = sh(line.replace("< job.lsf", ""), stdin="work\n")
    assert reply.code == 0, reply


@pytest.mark.skipif(not shutil.which("groff"), reason="needs groff")
@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_man_page_shows_every_option_as_it_is_typed(command):
    page = man_page(command, "1.0", COMMANDS)
    groff = ["groff", "-man", "-ww", "-Tutf8", "-P-cbou"]
    shown = subprocess.run(groff, input=page, capture_output=True, text=True, check=True)
    assert shown.stderr == ""
    text = " ".join(shown.stdout.split())
    for option in command.options:
        assert not option.help or f"{option.name} {option.value}".strip() in text
    for line, _ in EXAMPLES.get(command.name, ()):
        assert line in text


@pytest.mark.parametrize("name", [name for name in COMMANDS if lsf_options(name)])
def test_an_option_that_only_lsf_has_is_not_called_a_typing_mistake(sh, name):
    own = {option.name for option in COMMANDS[name].options}
    for option in set(lsf_options(name)) - own:
        reply = sh([name, option, "1"])
        assert reply.err.startswith(f"{option}: LSF has this option, but XCE does not support it")
        assert (reply.out, reply.code) == ("", 255)


def test_an_unsupported_option_is_found_among_fused_ones_and_never_suggested(sh):
    assert sh("bhosts -we").err.startswith("-e: LSF has this option")
    assert sh("bqueues -aloc").err.count("-alloc") == 0


@pytest.mark.parametrize("line", ["bsub -q long work", "bqueues long", "bjobs -q long"])
def test_no_such_queue_lists_the_queues(sh, line):
    first, *rest = sh(line).err.splitlines()
    assert first.startswith("long: No such queue")
    assert rest == ["The queues are normal and short."]


def test_the_line_that_refuses_a_queue_is_lsfs_own(sh):
    reply = sh("bsub -q nosuch true")
    assert (reply.out, reply.err.splitlines()[0], reply.code) == ("", "nosuch: No such queue. Job not submitted.", 255)


def test_a_private_cluster_says_how_to_add_a_queue(xce_cluster):
    refused = subprocess.run(["bsub", "-q", "long", "true"], capture_output=True, text=True)
    advice = refused.stderr.splitlines()[-1]
    assert advice.startswith("To add it, put the line [queues.long], and [queues.normal] if it is not there, in /")
    with open(advice.partition("there, in ")[2].partition(", and run")[0], "a") as file:
        file.write("\n[queues.long]\n[queues.normal]\n")
    xce_cluster.run("xce", "config", "reload")
    xce_cluster.run("bsub", "-q", "long", "true")
