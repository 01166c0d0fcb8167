"""XCE as a user starts it: the journal is synced, and jobs are tracked."""

import time
from contextlib import contextmanager

from harness import BIN, SLOTS, bsub, bwait, private_cluster, status

import xce

_QUIET = ("-o", "/dev/null")
_JOBS_IN_CALL = 1000


class Xce:
    listing = (BIN / "bjobs",)

    def __init__(self):
        facts = status()
        self.pid = facts["pid"]
        self.title = f"XCE {facts['version']} (tracking by {facts['tracking']})"
        self._client = xce.Client()

    @classmethod
    @contextmanager
    def running(cls, folder):
        with private_cluster(folder):
            yield cls()

    def array(self, jobs):
        began = time.perf_counter()
        bwait(bsub(*_QUIET, "-J", f"array[1-{jobs}]", "true"))
        return time.perf_counter() - began

    def loop(self, jobs):
        began = time.perf_counter()
        finished = self._client.wait([bsub(*_QUIET, "true") for _ in range(jobs)])
        assert all(job.state == "DONE" for job in finished)
        return time.perf_counter() - began

    def start(self, text):
        began = time.time()
        bsub(*_QUIET, text)
        return began

    def start_from_program(self, text):
        began = time.time()
        self._client.submit(text, stdout="/dev/null")
        return began

    def fill(self, jobs):
        bwait(bsub(*_QUIET, "-n", str(SLOTS), "sleep 3600"), "started")
        for first in range(0, jobs, _JOBS_IN_CALL):
            numbers = range(first, min(jobs, first + _JOBS_IN_CALL))
            batch = [{"command": f"true {number}", "name": f"case-{number}"} for number in numbers]
            self._client.submit_many(batch, stdout="/dev/null")
