"""Where a command connects and what it sends. `make test-front-ends` runs these against each kind of command."""

import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fast.client.mock_daemon import DONE, HAND_OVER, outcome
from tests.fast.server.helpers import attempt
from xce import testing
from xce.client import installed, wire

BSUB = testing._commands_folder() / "bsub"
PYTHON_BSUB = sys.executable, "-c", "from xce.client.command import main; main('bsub')"

compiled_only = pytest.mark.skipif(installed.command_kind(BSUB) != installed.COMPILED, reason="needs the C front end")
without_site = pytest.mark.skipif(os.path.exists("/etc/xce"), reason="this machine belongs to a shared cluster")


def call_of(daemon, *words, **options):
    """The fields of a command's call, without its key."""
    with daemon.serve(*words, **options) as (command, peer):
        peer.send(DONE)
        assert outcome(command)[0] == 0
    version, name, key, *rest = peer.call.split(b"\0")
    assert len(key) == 32
    return version, name, *rest


@pytest.mark.parametrize("where", ["cd link", "mkdir gone; cd gone; rmdir ../gone", "ulimit -f 0; umask 027"])
def test_the_call_is_that_of_the_python_client(daemon, where):
    Path("link").symlink_to(daemon.home)
    environment = {b"XCE_HOME": bytes(daemon.home), b"LANG": b"C", b"ODD": b"\xff\n=%s", b"EMPTY": b""}
    words = "-J", "", b"\xfe \xc3\xa9", "%n", "x" * 100_000
    ours, pythons = (
        call_of(daemon, "/bin/sh", "-c", f'{where}; exec "$@"', "sh", *program, *words, env=environment)
        for program in ([BSUB], PYTHON_BSUB)
    )
    assert ours == pythons
    assert b"ODD=\xff\n=%s" in ours
    assert not any(field.startswith(b"LC_") for field in ours)


def test_the_call_says_which_streams_are_terminals(daemon):
    screen, terminal = pty.openpty()
    said = [call_of(daemon, "bsub", **{stream: terminal})[4] for stream in ("stdin", "stdout", "stderr")]
    os.close(screen)
    os.close(terminal)
    assert said == [b"1r0", b"0r0", b"0r1"]


@pytest.mark.parametrize("make", [os.symlink, shutil.copy])
def test_a_link_or_a_copy_with_another_name_is_the_same_command(daemon, make):
    make(BSUB, "bsub.real")
    path = "/nowhere" if make is os.symlink else os.environ["PATH"]
    with daemon.serve("./bsub.real", "-x", env={**os.environ, "PATH": path}) as (command, peer):
        peer.send(HAND_OVER, (wire.ERROR, b"No"))
        assert outcome(command) == (255, b"", b"bsub: No\n")
    assert peer.call.startswith(b"1\0bsub\0")


@compiled_only
def test_a_copy_that_cannot_find_the_python_client_says_so(daemon):
    shutil.copy(BSUB, "bsub")
    with daemon.serve("./bsub", env={**os.environ, "PATH": "/nowhere"}) as (command, peer):
        peer.send(HAND_OVER)
        code, _, err = outcome(command)
    assert code == 255
    assert b"Cannot run xce-client" in err
    assert b"whether the request took effect" in err


@compiled_only
@without_site
@pytest.mark.parametrize(
    ("variable", "value", "home"),
    [
        ("XCE_HOME", "a", "a"),
        ("XCE_HOME", "long " * 30, "long " * 30),
        ("XCE_SERVER", "a/daemon.sock", "a"),
        ("XDG_STATE_HOME", "a", "a/xce/{host}"),
        ("HOME", "a/", "a/.local/state/xce/{host}"),
    ],
)
def test_an_ordinary_command_needs_no_python(listen, tmp_path, variable, value, home):
    daemon = listen(tmp_path / home.format(host=os.uname().nodename))
    Path("script").write_text("text")
    environment = {**os.environ, variable: f"{tmp_path}/{value}", "PYTHONHOME": "/nowhere"}
    with daemon.serve("bsub", env=environment) as (command, peer):
        assert (peer.read(9), peer.read(9, "script")) == ((wire.ANSWER, b""), (wire.NOT_EXECUTABLE, b"text"))
        assert peer.read(9, "absent") == (wire.ERROR, b"No such file or directory")
        peer.send((wire.OUT, b"out"), (wire.ERR, b"err"), (wire.EXIT, b"255"))
        assert outcome(command) == (255, b"out", b"err")


@pytest.mark.parametrize("named", ["~/home", "home", "{tmp}/link/../home", "{tmp}//home/."])
def test_any_spelling_of_the_home_leads_to_the_same_cluster(daemon, tmp_path, named):
    Path("other/below").mkdir(parents=True)
    Path("link").symlink_to("other/below")
    assert call_of(daemon, "bjobs", env={**os.environ, "XCE_HOME": named.format(tmp=tmp_path)})[1] == b"bjobs"


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as another user needs root")
def test_another_users_daemon_gets_nothing(daemon):
    code = "import os, socket; os.seteuid(65534); socket.socket(fileno=0).listen()"
    subprocess.run([sys.executable, "-c", code], stdin=daemon.server, check=True)
    refused = attempt("bsub", "true")
    assert (refused.returncode, "is another user's" in refused.stderr) == (255, True)
    assert daemon.has_caller
    while daemon.has_caller:
        with daemon.server.accept()[0] as accepted:
            assert accepted.recv(1) == b""


@pytest.fixture
def with_site(listen):
    """The words that run a command with the test's folder etc as its /etc."""
    Path("etc/xce").mkdir(parents=True)
    words = "unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -n --bind etc /etc && exec "$@"', "sh"
    if not shutil.which("unshare") or attempt(*words, "true").returncode:
        pytest.skip("needs a mount namespace")
    return words


@pytest.mark.parametrize("text", ["{}\n", "{}", "\ufeff{}\r\n", "\n {} \n\n"])
def test_the_sites_file_names_the_socket(listen, tmp_path, with_site, text):
    daemon = listen(tmp_path / "node")
    Path("etc/xce/server").write_text(text.format(daemon.socket))
    is_ordinary = text in ("{}\n", "{}") and installed.command_kind(BSUB) == installed.COMPILED
    no_python = {"PYTHONHOME": "/nowhere"} if is_ordinary else {}
    assert call_of(daemon, *with_site, "bsub", env={**os.environ, **no_python})[1] == b"bsub"


def test_a_site_file_that_cannot_be_read_leads_to_no_private_cluster(listen, tmp_path, with_site):
    daemon = listen(tmp_path / ".local/state/xce" / os.uname().nodename)
    Path("etc/xce/server").mkdir()
    assert "Cannot read /etc/xce/server" in attempt(*with_site, "bjobs").stderr
    assert not daemon.has_caller


def test_a_site_warns_of_a_private_cluster_and_bans_it(daemon, with_site):
    Path("etc/xce/server").write_text(f"{daemon.home}/absent.sock\n")
    with daemon.serve(*with_site, "bsub") as (command, peer):
        peer.send(HAND_OVER, DONE)
        assert outcome(command)[2].count(b"XCE_HOME is set") == 1
    Path("etc/xce/no-private-clusters").touch()
    assert "not allowed" in attempt(*with_site, "bsub").stderr
    assert not daemon.has_caller


def test_each_submission_has_a_key_of_its_own_and_the_keys_rise(daemon):
    keys = []
    for _ in range(3):
        with daemon.serve("bsub") as (_, peer):
            peer.send(DONE)
            keys.append(peer.call.split(b"\0")[2])
    assert keys == sorted(keys)
    assert len({key[16:] for key in keys}) == 3
