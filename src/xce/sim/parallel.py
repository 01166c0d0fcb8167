"""Runs replays side by side, in a forked process each."""

import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, BinaryIO

from xce.model.errors import XceError
from xce.sim.replay import Setup
from xce.sim.study import ReplayResults, run_replay
from xce.sim.workload import Progress, Workload
from xce.util.parent_death import signal_when_parent_dies

Extract = Callable[[ReplayResults], Iterable[object]]

_POLL = 0.2  # seconds between two reports of progress
_REFUSED = 3  # the exit code of a process whose file holds the message of an XceError


def replay_all(
    workload: Workload, setups: Sequence[Setup], extract: Extract, progress: Progress | None = None
) -> list[Iterator[Any]]:
    """Replay a workload under each setup, as many at once as there are cores. No process outlives the call.

    `extract` runs in a replay's process. Return, for each setup, what it yielded, which is read from a temporary file.
    """
    context, cores = multiprocessing.get_context("fork"), len(os.sched_getaffinity(0))
    parts: Any = context.RawArray("d", len(setups))
    outputs = [_Output() for _ in setups]
    waiting = list(range(len(setups)))
    running: dict[int, BaseProcess] = {}
    iter(workload.arrivals)  # this writes the last batch, which each process would otherwise add to the shared file
    try:
        while waiting or running:
            while waiting and len(running) < cores:
                place = waiting.pop(0)
                replay = partial(_replay, workload, setups[place], extract, parts, place)
                _start(context.Process(target=_main, args=(replay, outputs[place].file, os.getpid())), running, place)
            wait([process.sentinel for process in running.values()], _POLL)
            for place in [place for place, process in running.items() if process.exitcode is not None]:
                _check_exit(running.pop(place), outputs[place])
                parts[place] = 1
            if progress:
                progress(sum(parts) / len(setups))
    finally:
        for process in running.values():
            process.kill()
        for process in running.values():
            process.join()
    return [output.items() for output in outputs]


class _Output:
    """The temporary file to which one process writes its pickled items."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def items(self) -> Iterator[Any]:
        end = self.file.seek(0, os.SEEK_END)
        self.file.seek(0)
        while self.file.tell() < end:
            yield pickle.load(self.file)


def _start(process: BaseProcess, running: dict[int, BaseProcess], place: int) -> None:
    """Start a process with SIGINT blocked for good: on Ctrl-C the parent kills it, and only the parent reports."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process.start()
        running[place] = process
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _check_exit(process: BaseProcess, output: _Output) -> None:
    code = process.exitcode or 0
    process.close()
    if code == _REFUSED:
        raise XceError(list(output.items())[-1])
    if code == -signal.SIGKILL:
        raise XceError("A replay was killed, perhaps for lack of memory; 'taskset -c 0 xce ...' runs one at a time")
    if code:
        raise XceError(f"A replay failed with {f'signal {-code}' if code < 0 else f'exit code {code}'}")


def _replay(
    workload: Workload, setup: Setup, extract: Extract, parts: MutableSequence[float], place: int
) -> Iterable[object]:
    return extract(run_replay(workload, setup, keep_results=True, progress=partial(parts.__setitem__, place)))


def _main(replay: Callable[[], Iterable[object]], file: BinaryIO, parent: int) -> None:
    signal_when_parent_dies(signal.SIGKILL)
    if os.getppid() != parent:
        return
    gc.freeze()  # or each full collection would walk the parent's objects, and copy their pages
    try:
        for item in replay():
            pickle.dump(item, file)
    except XceError as error:
        pickle.dump(str(error), file)
        raise SystemExit(_REFUSED) from None
    finally:
        file.flush()
