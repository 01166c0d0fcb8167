import os
import select
import shutil
import signal
import subprocess
from random import Random

import pytest

from xce.model.orders import Signal
from xce.worker.job_setup.shell import command_argv, direct_command


@pytest.mark.parametrize(
    "command", [b"./run.sh", b"python -c 'a; b' \"c|$D(\" e\\;f", b"/bin/x $HOME/*.c > log 2>&1\n", b"~/bin/x"]
)
def test_a_single_program_replaces_its_shell(command):
    assert command_argv(command)[-1] == b"exec " + command


@pytest.mark.parametrize(
    "command",
    [
        *(b"a; b", b"a\nb", b"a | b", b"a && b", b"a &", b"a &> f", b"a \\>& b", b"f () { a; }", b"(a)"),
        *(b"X=1 a", b"$X a", b"'a' b", b"cd /", b"exit 3", b"time a", b"module load x", b""),
        *(b'a "$(b "\'")"; c "\'"', b"a # it's\nb # it's", b"a 'unclosed"),
    ],
)
def test_anything_else_is_left_as_it_is(command):
    assert command_argv(command, {b"BASH_FUNC_module%%"})[-1] == command


def test_a_program_that_handles_a_signal_goes_on(rig):
    program = rig.work / "program"
    program.write_text("trap 'sleep 0.4; exit 0' USR1; echo $$; sleep 60 & wait")
    program.chmod(0o755)
    job = rig.start("./program")
    rig.pids(job)
    rig.send(Signal, job, signal.SIGUSR1)
    assert rig.ended(job).outcome.exit_code == 0


needs_bash = pytest.mark.skipif(not shutil.which("bash", path="/bin:/usr/bin"), reason="bash is not installed")
FOR_BASH = "source ./setup; [[ $TOOL == r* ]] && a=(x $TOOL) && echo ${a[1]}"


@needs_bash
def test_every_kind_of_shell_text_runs_in_bash(rig):
    (rig.work / "setup").write_text("TOOL=ready")
    (rig.work / "program").write_text(FOR_BASH)
    (rig.work / "program").chmod(0o755)
    for script in (FOR_BASH, f"\n#!/bin/bash\n{FOR_BASH}"):
        assert rig.run("script", text=script.encode())[1] == b"ready\n"
    assert rig.run("./program")[1] == b"ready\n"
    assert rig.run(FOR_BASH, pre_exec=FOR_BASH, post_exec=FOR_BASH)[1] == b"ready\n" * 3


@needs_bash
def test_bash_is_in_its_sh_mode(rig):
    for name in (".bashrc", "setup"):
        (rig.work / name).write_text("echo read")
    env = b"SSH_CLIENT=x\0HOME=%s\0BASH_ENV=%s/setup" % (bytes(rig.work), bytes(rig.work))
    assert rig.run("shopt -qo posix && echo yes", env=env)[1] == b"yes\n"
    outcome, _ = rig.run("name=setup; source $name; true")
    assert outcome.exit_code == 1
    assert "write ./setup" in outcome.detail
    assert rig.run("source setup", env=b"PATH=/bin:.")[1] == b"read\n"


@needs_bash
def test_process_substitution(rig):
    if subprocess.run(["bash", "--posix", "-c", ": <(:)"], check=False).returncode:
        pytest.skip("before version 5.1, bash has none in its sh mode")
    assert rig.run("cat <(echo ready)")[1] == b"ready\n"
    for background in ("", "(sleep 0.5; echo late) &"):
        outcome, output = rig.run(f"exec > >(cat); {background} sh -c 'exit 3'", wait_for_background=True)
        assert (outcome.exit_code, output) == (3, b"late\n" if background else b"")


def test_job_shell_chooses_another_shell(rig):
    rig.configure(job_shell="/bin/echo")
    assert rig.run("date", pre_exec="before", post_exec="after")[1] == b"-c before\n-c date\n-c after\n"
    assert rig.run("script", text=b"date")[1].endswith(b"/script\n")
    rig.configure(job_shell="/no/shell")
    assert "/no/shell: No such file" in rig.run("date")[0].detail


@needs_bash
def test_a_command_starts_without_a_shell_only_if_bash_would_give_it_the_same_words():
    random = Random(1)
    pieces = [*"ab1./=,:@%+-", " ", " ", " ", "'", "'", "''", *'"\\$*?~{}[]#!;&|<>()\t\n', "é"]
    pieces += ["$LSB_JOBINDEX", "${LSB_JOBID}", '"$LSB_JOBID"'] * 2
    env = {b"LSB_JOBID": b"7", b"LSB_JOBINDEX": b"12"}
    commands = ["./a " + "".join(random.choices(pieces, k=random.randint(1, 6))) for _ in range(10_000)]
    direct = {command: direct_command(command.encode(), env) for command in commands}
    plain = {command: found[0] for command, found in direct.items() if found and not found[1]}
    assert len(plain) > 200
    script = "".join(f"printf '%s\\0' {command}; printf '\\1'\n" for command in plain)
    printed = subprocess.check_output(["/bin/bash", "--posix"], input=script.encode(), env=env)
    assert [each.split(b"\0")[:-1] for each in printed.split(b"\1")[:-1]] == list(plain.values())
    for command in (b"echo a", b"time a", b"X=1 a", b"module load x", b"pushd a", b"true --help"):
        assert direct_command(command, {b"BASH_FUNC_module%%": b""}) is None


def files_in(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mode) for path in folder.iterdir()}


@needs_bash
def test_redirections_without_a_shell_do_what_bash_does(rig):
    random, program = Random(2), rig.work / "program"
    program.write_text('#!/bin/sh\necho "out $*"; echo err >&2; read -r line; echo "$line"\n')
    program.chmod(0o755)
    pieces = [" ", " ", " ", " ", " >", " >", " >>", " <", " 2>", " 2>&1", " >&2", *"12ab<>&", "'a b'", "$LSB_JOBINDEX"]
    tails = {"".join(random.choices(pieces, k=random.randint(2, 7))) for _ in range(20_000)}
    found = {tail: direct_command(f"./a{tail}".encode(), {b"LSB_JOBINDEX": b"0"}) for tail in sorted(tails)}
    tails = [tail for tail, direct in found.items() if direct and direct[0][0] == b"./a" and direct[1]]
    for number, tail in enumerate(random.sample(tails, 60)):
        results = []
        for prefix in ("", "exec "):  # the second needs a shell
            (folder := rig.work / f"{number}{prefix.strip()}").mkdir()
            (folder / "a").write_text("earlier\n")
            outcome, _ = rig.run(
                f"{prefix}../program{tail}", cwd=str(folder), stdout="out", stderr="err", mail_report=True
            )
            results.append((outcome.exit_code, files_in(folder)))
        assert results[0] == results[1], tail


def test_only_a_redirection_that_needs_a_shell_gets_one(rig):
    def has_shell(redirection, file="log", **options):
        output = rig.run(f"env {redirection}", **options)[1] or (rig.work / file).read_bytes()
        assert b"LSB_JOBID=" in output
        return b"SHLVL=" in output

    (rig.work / "link").symlink_to("/dev/stdout")
    assert not has_shell("> log 2> /dev/null < /dev/null")
    assert has_shell("> /dev/stdout") == has_shell("> link") == has_shell("> /dev/fd/1") == has_shell("; :")
    assert "missing/log: No such file" in rig.run("env > missing/log")[1].decode()


@needs_bash
def test_an_exported_noclobber_protects_a_file(rig):
    (rig.work / "log").write_text("kept")
    assert rig.run("env > log", env=b"PATH=/usr/bin:/bin\0SHELLOPTS=noclobber")[0].exit_code == 1
    assert (rig.work / "log").read_text() == "kept"


def test_a_redirection_to_a_fifo_waits_for_its_reader_and_for_room(rig):
    os.mkfifo(rig.work / "pipe")
    for is_reader_first in (True, False):
        holder = os.open(rig.work / "pipe", os.O_RDWR) if is_reader_first else None
        job = rig.start("head -c 1000000 /dev/zero > pipe")
        rig.worker._flush()
        with open(rig.work / "pipe", "rb") as pipe:
            assert len(pipe.read(1_000_000)) == 1_000_000
        assert rig.ended(job).outcome.exit_code == 0
        if holder:
            os.close(holder)


@pytest.mark.parametrize("command", ["./script > pipe", "seq 1 > pipe 2> /dev/stderr"])
def test_a_fifos_reader_sees_no_early_end_when_the_command_needs_a_shell_after_all(rig, command):
    (rig.work / "script").write_text("echo 1\n")  # without #!
    (rig.work / "script").chmod(0o755)
    os.mkfifo(rig.work / "pipe")
    for _ in range(5):
        with open(os.open(rig.work / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
            job = rig.start(command)
            rig.worker._flush()
            select.select([pipe], [], [], 60)
            assert pipe.read(9) == b"1\n"
            assert rig.ended(job).outcome.exit_code == 0
