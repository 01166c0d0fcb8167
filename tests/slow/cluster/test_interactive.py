"""A terminal session and waiting commands, while each part of the cluster between them and their jobs is replaced."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import sys
import termios
from contextlib import ExitStack

from tests.slow.cluster.harness import Cluster, Machine
from tests.slow.cluster.test_hosts import background, field, gated, starts, submit
from tests.waiting import until

MACHINES = [Machine("s", server=True), Machine("a", controller=True), Machine("b", controller=True)]
SESSION = """
trap 'stty size' WINCH; trap 'echo interrupted' INT; stty -echo; echo ready
while :; do read -r line || continue; [ "$line" = end ] && exit 6; echo "<$line>"; done
"""


def test_a_session_and_waiting_commands_survive_changes_of_leader_and_restarts_of_agents(tmp_path):
    ours, theirs = pty.openpty()
    seen, typed = bytearray(), []

    def expect(text):
        def has_come():
            while select.select([ours], [], [], 0.05)[0]:
                seen.extend(os.read(ours, 65536))
            return text in seen

        until(has_come)

    def type_lines():
        for _ in range(20):
            typed.append(b"%d" % len(typed))
            os.write(ours, typed[-1] + b"\n")

    def through(fault):
        type_lines()
        fault()
        type_lines()
        with open(tmp_path / "log", "a") as log:
            log.write(f"{len(typed)}\n")
        expect(b"<%s>" % typed[-1])
        assert follower.stdout.readline() == b"%d\n" % len(typed)

    def replace_leader(how):
        leader = cluster[until(user.leader)]
        leader.stop("controller", how=how)
        leader.start("controller")

    def restart_agent(host, how):
        host.stop("agent", how=how)
        host.start("agent")

    with Cluster(tmp_path, MACHINES) as cluster, ExitStack() as stack:
        user = cluster["s"].start("agent", "server")
        for name in "ab":
            cluster[name].start("agent", "controller")
        cluster.start()
        batch = submit(user, "-m", "b", "-o", "log", gated(cluster, "batch"))
        until(lambda: starts(cluster, "batch"))
        user.run("xce", "trace", "on", batch)
        follower = stack.enter_context(background(user, "bpeek", "-f", batch))
        assert follower.stdout.readline() == b"<< output from stdout >>\n"
        waits = [
            ("bwait", "-w", f"done({batch})"),
            ("bsub", "-K", "-w", f"done({batch})", "true"),
            (sys.executable, "-c", f"import xce; xce.Client().wait({batch})"),
        ]
        waiting = [stack.enter_context(background(user, *words)) for words in waits]
        waiting[1].stdout.readline()
        terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        terminal |= {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
        session = stack.enter_context(background(user, "bsub", "-Is", "-m", "a", SESSION, **terminal))
        expect(b"ready")

        through(lambda: replace_leader(signal.SIGTERM))
        through(lambda: replace_leader(signal.SIGKILL))
        through(lambda: restart_agent(cluster["a"], signal.SIGKILL))
        through(lambda: restart_agent(cluster["b"], signal.SIGTERM))
        user.stop("agent")
        termios.tcsetwinsize(ours, (40, 120))
        expect(b"Waiting to reconnect")
        through(lambda: user.start("agent"))
        expect(b"40 120")
        os.write(ours, b"\x03")
        expect(b"interrupted")
        os.write(ours, b"end\n")
        assert session.wait(60) == 6
        assert re.findall(rb"<(\d+)>", bytes(seen).partition(b"ready")[2]) == typed

        assert json.loads(user.run("xce", "trace", "--json"))["settings"]["jobs"] == [batch]
        (tmp_path / "batch").touch()
        assert [each.wait(60) for each in (follower, *waiting)] == [0] * 4
        assert field(user, "stat", batch) == "DONE"
    os.close(ours)
    os.close(theirs)
