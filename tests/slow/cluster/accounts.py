"""Real accounts for a test, which it removes again, and XCE's commands as those users."""

import json
import os
import pwd
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import xce
from xce import testing
from xce.client import handover
from xce.client.command import COMMANDS

_ASK = """
import json, sys
from xce.client.requests import request
from xce.client.wire import ClientError
try:
    print(json.dumps(request(sys.argv[1], **json.loads(sys.argv[2]))))
except ClientError as error:
    sys.exit(str(error))
"""


class User:
    def __init__(self, name, site):
        self.name, self.site = name, site
        entry = pwd.getpwnam(name)
        self.uid, self.gid, self.home = entry.pw_uid, entry.pw_gid, Path(entry.pw_dir)
        self.variables = {"PATH": f"{site.folder}/bin:/usr/bin:/bin", "PYTHONPATH": str(site.folder / "lib")}

    def attempt(self, *words, env=None, **options):
        no_input = {} if "input" in options else {"stdin": subprocess.DEVNULL}
        defaults = {"cwd": self.home, "capture_output": True, "text": True, "timeout": 60, **no_input}
        ids = {"user": self.uid, "group": self.gid, "extra_groups": []}
        return subprocess.run(list(map(str, words)), env=self.variables | (env or {}), **ids, **defaults | options)

    def run(self, *words, **options):
        result = self.attempt(*words, **options)
        assert result.returncode == 0, result
        return result.stdout

    def ask(self, request, **arguments):
        return self.attempt("python-for-all", "-c", _ASK, request, json.dumps(arguments))


class Site:
    """A folder that all may enter, with the commands in it: root's checkout and root's Python may be closed to them."""

    def __init__(self, folder, undo):
        self.folder, self._undo, self._suffix = folder, undo, secrets.token_hex(3)
        shutil.copytree(Path(xce.__file__).parent, folder / "lib/xce")
        (folder / "bin").mkdir()
        python = next(filter(_all_can_run, (os.path.realpath(sys.executable), "/usr/bin/python3")), None)
        if python is None:
            pytest.skip("no Python 3.11 that every user can run")
        (folder / "bin/python-for-all").symlink_to(python)
        for installed in testing._commands_folder().iterdir():
            if installed.name in (*COMMANDS, handover.PROGRAM):
                program = re.sub(rb"\A#!.*", os.fsencode(f"#!{python}"), installed.read_bytes())
                (folder / "bin" / installed.name).write_bytes(program)
        subprocess.run(["chmod", "-R", "u=rwx,go=rx", folder], check=True)

    def group(self, stem):
        name = f"xce-{stem}-{self._suffix}"
        subprocess.run(["groupadd", name], check=True)
        self._undo.callback(subprocess.run, ["groupdel", name], check=True)
        return name

    def user(self, stem, *groups):
        name, home = f"xce-{stem}-{self._suffix}", self.folder / stem
        words = ["useradd", "--no-create-home", "--no-log-init", "--user-group", "--home-dir", home]
        subprocess.run([*words, "--groups", ",".join(groups), name], check=True)
        self._undo.callback(self.remove, name)
        user = User(name, self)
        home.mkdir(0o700)
        os.chown(home, user.uid, user.gid)
        return user

    def remove(self, name):
        assert subprocess.run(["userdel", "--force", name], capture_output=True).returncode in (0, 6)  # 6: it is gone


def _all_can_run(python):
    words = [python, "-c", "import sys; sys.exit(sys.version_info < (3, 11))"]
    try:
        return subprocess.run(words, user=65534, group=65534, extra_groups=[], cwd="/").returncode == 0
    except OSError:
        return False


@contextmanager
def site():
    if os.geteuid() != 0 or not shutil.which("useradd"):
        pytest.skip("making accounts needs root and useradd")
    with ExitStack() as undo:
        yield Site(Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="xce-"))), undo)
