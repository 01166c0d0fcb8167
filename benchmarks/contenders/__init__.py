"""The schedulers that peers.py compares. Each has those of these methods that it can offer.

- `array(jobs)` and `loop(jobs)` return the seconds until all the jobs have finished.
- `start(text)` submits by a command, and `start_from_program(text)` by a library. Both return the time before.
- `fill(jobs)` makes a queue of separate jobs that wait, which the command `listing` prints and process `pid` holds.
"""


class NotInstalled(Exception):
    """The message says what to install."""
