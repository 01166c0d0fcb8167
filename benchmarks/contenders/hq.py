"""HyperQueue, which runs in an environment of its own, behind hq_server.py."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import SLOTS

from contenders import NotInstalled

_PYTHON = Path(os.environ.get("HYPERQUEUE_PYTHON") or Path(__file__).parents[2] / ".venv-hyperqueue/bin/python")


class HyperQueue:
    def __init__(self, server):
        self._server = server
        self.title = f"HyperQueue {self._ask('version')}"

    @classmethod
    @contextmanager
    def running(cls, folder):
        if not _PYTHON.exists():
            raise NotInstalled("HyperQueue is left out: install it with 'make hyperqueue'")
        with tempfile.TemporaryDirectory(dir=folder) as home:
            words = (_PYTHON, "-P", Path(__file__).with_name("hq_server.py"), home, str(SLOTS))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            environment = {**os.environ, "TQDM_DISABLE": "1"}
            with subprocess.Popen(words, cwd=home, env=environment, start_new_session=True, **pipes) as server:
                yield cls(server)

    def array(self, jobs):
        return self._ask("array", jobs)

    def start_from_program(self, text):
        return self._ask("start", text)

    def _ask(self, *call):
        print(json.dumps(call), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())
