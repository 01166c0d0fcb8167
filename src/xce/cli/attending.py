"""`xce map` while it waits: what signals and a closed pipe do to its sweep, and how it exits."""

import signal
import sys
from collections.abc import Callable
from json import dumps

from xce.api import sweeps
from xce.api.link import Connection
from xce.cli.following import Screen, summary
from xce.model.errors import XceError

NOT_FOUND = 127


class _Detached(BaseException):
    pass


def attend(link: Connection, job: int, *, in_order: bool, tags: bool, json: bool, is_ours: bool) -> int:
    """As with xargs, Ctrl-C ends the work that this command began. Other signals leave it running.

    After Ctrl-C it follows to the end, since a rerun leaves out the items that are done but not yet printed.
    """
    screen, was_stopped = Screen(job, keeps_every_failure=json, tags=tags), False

    def stop(*_: object) -> None:
        nonlocal was_stopped
        was_stopped = True
        _catch(signal.SIGINT, _detach)
        link.ask("sweep_kill", job=job)

    def way_back() -> str:
        if was_stopped:
            return f"Sweep {job} is being stopped. 'xce map --attach {job}' prints all its output."
        return f"Sweep {job} goes on. 'xce map --attach {job}' follows it, and 'bkill {job}' stops it."

    _catch(signal.SIGINT, stop if is_ours else _detach)
    _catch(signal.SIGQUIT, _detach)
    _catch(signal.SIGTERM, _detach)
    try:
        for update in sweeps.follow(link, job, in_order=in_order, output=not json, is_waiting=is_ours):
            screen.show(update)
    except _Detached as detached:
        screen.say(way_back())
        return _exit_for(*detached.args)
    except BrokenPipeError:
        if is_ours:
            link.ask("sweep_kill", job=job)
        raise
    except OSError as error:
        raise XceError(f"Cannot write the output: {error.strerror}. {way_back()}") from None
    finally:
        screen.clear()
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            _catch(number, signal.SIG_DFL)
    progress = update.progress
    if json:
        print(dumps(summary(progress, screen.failures)))
    else:
        screen.conclude(progress)
    if was_stopped:
        return _exit_for(signal.SIGINT)
    return NOT_FOUND if progress.exit_code == NOT_FOUND else int(progress.done < progress.items)


def _catch(number: int, handler: Callable[[int, object], None] | signal.Handlers) -> None:
    if signal.getsignal(number) is not signal.SIG_IGN:  # as it is for a command that a script runs with &
        signal.signal(number, handler)


def _detach(number: int, _: object) -> None:
    raise _Detached(number)


def _exit_for(number: int) -> int:
    """A shell leaves a loop or a script only if the command has died of the interrupt."""
    if number == signal.SIGINT:
        sys.stdout.flush()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    return 128 + number
