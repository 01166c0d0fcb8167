"""Each file in scenarios/ is a transcript: `$ command`, then what it prints, errors with `! ` in front."""

import os
import select
import subprocess
import sys
from pathlib import Path

import pytest
from prompt_toolkit.document import Document

from xce.model.job import Term
from xce.model.selection import JobRef
from xce.sim.configs import load_config
from xce.sim.shell.shell import Shell
from xce.sim.shell.terminal import ShellCompleter
from xce.sim.virtual import VirtualCluster

SCENARIOS = Path(__file__).parent / "scenarios"
XCE_SHELL = (sys.executable, "-m", "xce.cli", "sim", "shell", "--config", SCENARIOS / "cluster.toml")


def new_shell(extra=None):
    return Shell(VirtualCluster(load_config(SCENARIOS / "cluster.toml")), extra, user="ann", read_config=load_config)


def play(transcript):
    shell, lines = new_shell(), []
    for line in transcript.splitlines():
        if line.startswith(("$ ", "# ")):
            out, err, _ = shell.execute(line.removeprefix("$ "))
            lines += [line, *map(str.rstrip, out.splitlines()), *(f"! {each}" for each in err.splitlines())]
    return "\n".join([*lines, ""])


@pytest.mark.parametrize("path", sorted(SCENARIOS.glob("*.txt")), ids=lambda path: path.stem)
def test_scenario(path, monkeypatch):
    monkeypatch.chdir(SCENARIOS)
    assert play(path.read_text()) == path.read_text()


def test_words_are_quoted_as_for_sh_and_nothing_is_expanded():
    reply = new_shell().execute("""echo a\\ b 'c "d' "e'f" select[mem<5] g#h $HOME '<' # a remark""")
    assert reply.out == "a b c \"d e'f select[mem<5] g#h $HOME <\n"


def test_an_extra_command_gets_the_cluster_the_user_and_its_words():
    shell = new_shell({"show": lambda cluster, user, words: f"{cluster.controller.config.name} {user} {words}"})
    assert shell.execute("user bob show 1 --json") == ("scenes bob ['1', '--json']\n", "", 0)
    assert shell.execute("xce show").out == "scenes ann []\n"


def test_a_piped_script_gets_no_prompt_and_goes_on_after_a_mistake():
    script = b"\xef\xbb\xbfbsub -n 5 x\r\nnonsense\r\n\r\nsession\r\nbjobs -noheader -o exec_host\r\nexit\r\nbjobs"
    done = subprocess.run(XCE_SHELL, input=script, capture_output=True, check=True)
    assert done.stdout == b"Job <1> is submitted to default queue <normal>.\n4*h1:h2\n"
    assert done.stderr.startswith(b"nonsense: No such command")


def test_a_terminal_has_completion_and_history_and_tells_of_starts(tmp_path):
    ours, theirs = os.openpty()
    environment = {**os.environ, "XDG_STATE_HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}

    def answer(keys, wanted):
        os.write(ours, keys)
        seen = b""
        while wanted not in seen:
            assert select.select([ours], [], [], 30)[0], seen
            seen += os.read(ours, 4096)

    process = subprocess.Popen(XCE_SHELL, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    try:
        answer(b"", b"00:00:00>")
        answer(b"bsub work\r", b"Job <1> is submitted")
        answer(b"sess\t", b"ion")
        answer(b"\r", b"Job <1> starts on h1")
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    assert "+session" in (tmp_path / "xce/sim-shell-history").read_text()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("adv", ["advance"]), ("bsub -q n", ["normal", "night"]), ("user bob finish ", ["1"]), ("host h1 f", ["fail"])],
)
def test_completion(typed, offered):
    shell = new_shell()
    for line in ("bsub -n 8 first", "bsub second", "session"):
        shell.execute(line)
    assert [each.text for each in ShellCompleter(shell).get_completions(Document(typed), None)] == offered


def test_a_peak_over_the_memory_limit_ends_a_job_for_its_memory():
    shell = new_shell()
    for line in ("bsub -M 100 a", "session"):
        shell.execute(line)
    shell.cluster.finish(JobRef(1), 0, peak_mem=101 * 2**20)
    assert shell.cluster.controller.find(JobRef(1))[0].outcome.term is Term.MEMLIMIT
