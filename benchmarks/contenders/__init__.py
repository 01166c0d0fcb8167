"""The schedulers that peers.py compares. Each has those of these methods that it can offer.

`array(jobs)` and `loop(jobs)` return the seconds until all the jobs have finished. `start(text)` submits shell text by a
command, and `start_from_program(text)` by a library; each returns the time at which it began. `fill(jobs)` makes a queue
of separate jobs that wait, which `listing` prints and `pid` holds in memory.
"""


class NotInstalled(Exception):
    """The message says what to install."""
