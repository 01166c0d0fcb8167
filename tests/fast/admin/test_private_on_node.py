"""A private cluster on a machine that has joined a shared one."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fast.cluster.test_setup import init, join
from tests.fast.server.helpers import attempt, job_id, run
from xce.client.site import FIXTURE_FILE


@pytest.fixture
def joined(tmp_path, monkeypatch):
    """Runs a command as on a joined machine, whose /etc/xce and /var/lib/xce are in the test's folder."""
    monkeypatch.chdir(tmp_path)
    init()
    node = join()
    Path("server").write_text(f"{node.socket}\n")
    setup = (
        f"import pathlib, xce.client.wire as wire, xce.cluster.node as node; wire.SITE_FILE = '{tmp_path}/server'; "
        f"node.DEFAULT_FOLDER = pathlib.Path('{node.folder}'); from xce import cli; from xce.client import command; "
    )

    def command(name, *words, **options):
        main = "cli.main()" if name == "xce" else f"command.main('{name}')"
        return attempt(sys.executable, "-c", setup + main, *words, **options)

    return command


def test_a_person_is_warned_and_a_script_sees_no_change(xce_cluster, joined):
    piped = joined("bsub", "-H", "true")
    assert (job_id(piped.stdout), piped.stderr) == ("1", "")  # the fixture's cluster is private on purpose
    (xce_cluster.home / FIXTURE_FILE).unlink()

    screen, terminal = pty.openpty()
    typed = joined("bsub", "-H", "true", capture_output=False, stdout=subprocess.PIPE, stderr=terminal)
    os.close(terminal)
    assert f"private cluster in {xce_cluster.home}".encode() in os.read(screen, 1000)
    os.close(screen)
    assert typed.stdout == piped.stdout.replace("<1>", "<2>")

    scripted = joined("bsub", "-H", "true")
    assert scripted.stdout == piped.stdout.replace("<1>", "<3>")
    assert re.fullmatch(r"bsub: XCE_HOME is set[^\d<>\n]+\n", scripted.stderr)
    in_a_job = run("bsub", "-I", "env")
    hostfile = re.search(r"^LSB_DJOB_HOSTFILE=(\S+)", in_a_job, re.MULTILINE)[1]
    assert joined("bsub", "-H", "true", env={**os.environ, "LSB_DJOB_HOSTFILE": hostfile}).stderr == ""

    assert "Unset XCE_HOME" in joined("xce", "doctor").stdout
    for words in (["status"], ["backup", "private.db"]):
        assert "Unset XCE_HOME" in joined("xce", *words).stderr
    cluster = joined("xce", "cluster", "stop")
    assert (cluster.stdout, "XCE_HOME is set" in cluster.stderr) == ("c1 is not running\n", True)


def test_a_site_bans_private_clusters_and_a_running_one_can_still_be_ended(xce_cluster, joined, tmp_path):
    job = job_id(run("bsub", "-H", "true"))
    Path("no-private-clusters").write_text("Use a\r\ncompute node.\r\n", encoding="utf-8-sig")
    for words in (["bsub", "true"], ["xce", "map", "echo", ":::", "a"]):
        refused = joined(*words)
        assert refused.returncode
        assert refused.stderr.endswith("Unset XCE_HOME to use the shared cluster. Use a compute node.\n")
    assert joined("bkill", job).returncode == 0
    assert joined("xce", "down").returncode == 0

    assert "not allowed" in joined("bjobs").stderr
    assert "not allowed" in joined("xce", "up", env={**os.environ, "XCE_HOME": str(tmp_path / "new")}).stderr
    assert not Path("new").exists()
    assert attempt("xce", "status").returncode == 1


def test_no_private_daemon_starts_in_a_nodes_folder(joined, monkeypatch, tmp_path):
    monkeypatch.delenv("XCE_SERVER", raising=False)
    monkeypatch.setenv("XCE_HOME", str(tmp_path / "node"))
    assert "belongs to a node" in joined("bsub", "true").stderr
    assert not Path("node/journal.db").exists()
