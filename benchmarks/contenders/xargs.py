"""No scheduler at all: what starting the processes costs."""

from contextlib import nullcontext

from harness import SLOTS, seconds


class Xargs:
    title = "xargs"

    @classmethod
    def running(cls, folder):
        return nullcontext(cls())

    def array(self, jobs):
        return seconds("xargs", f"-P{SLOTS}", "-n1", "true", input="x\n" * jobs)
