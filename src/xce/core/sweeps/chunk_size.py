"""Sizes a sweep's chunks from each host's measured speed."""

from collections.abc import Callable
from dataclasses import dataclass

MIN_CHUNK_ITEMS = 1
CHUNK_SECONDS = 10.0
MAX_CHUNK_SECONDS = 2 * CHUNK_SECONDS + 1  # a host starts no item after this
MAX_CHUNK_ITEMS = 100_000
_GROWTH = 8  # a chunk has at most this many times the items that the host has done
_DECAY = 0.5  # the weight that earlier chunks keep in a host's speed

Runner = tuple[str, str]  # a host and a program


@dataclass(slots=True)
class _Throughput:
    items: float = 0.0
    seconds: float = 0.0
    succeeded: int = 0
    chunks: int = 0  # that it has now
    widest: int = 0  # the most chunks at once
    due: float = 0.0  # by when its latest chunk should long have ended

    @property
    def speed(self) -> float:
        return self.items / self.seconds if self.seconds else 0.0


class Speeds:
    """The measured speed of each host on one sweep, in items a second for each of its slots."""

    def __init__(self) -> None:
        self._throughputs: dict[Runner, _Throughput] = {}
        self._total = 0.0  # items a second on all measured slots
        self._unmeasured = 0  # slots
        self._longest = 0.0  # seconds for an item, on the slowest host

    def size(self, runner: Runner, left: int) -> int:
        """The items that the host can run in half of the sweep's remaining time, and at most in CHUNK_SECONDS."""
        throughput = self._throughputs.get(runner)
        if throughput is None or not throughput.speed:
            return MIN_CHUNK_ITEMS
        total = max(self._total + self._unmeasured * throughput.speed, throughput.speed)
        seconds = min(CHUNK_SECONDS, left / total / 2)
        return max(
            MIN_CHUNK_ITEMS, min(int(throughput.speed * seconds), _GROWTH * throughput.succeeded, MAX_CHUNK_ITEMS)
        )

    def timeout(self, runner: Runner, count: int) -> float:
        """Seconds after which a chunk that turns out slow hands the rest of its items back."""
        throughput = self._throughputs.get(runner)
        return (
            min(MAX_CHUNK_SECONDS, 2 * count / throughput.speed + 1)
            if throughput and throughput.speed
            else MAX_CHUNK_SECONDS
        )

    def stragglers(self, left: int, now: float) -> tuple[frozenset[Runner], float]:
        """The hosts that need longer for one item than the others for all that are left, and until when that holds.

        This assumes that a fast host is running. If that host is delayed, the slow ones are better than none.
        """
        if not left or left >= self._longest * self._total:
            return frozenset(), now
        measured = {runner: throughput for runner, throughput in self._throughputs.items() if throughput.speed}
        active = [throughput for throughput in measured.values() if throughput.widest and throughput.due > now]
        if not active:
            return frozenset(), now
        fastest = max(active, key=lambda throughput: throughput.speed)
        rest = left / sum([throughput.speed * throughput.widest for throughput in active]) + 2 / fastest.speed
        return frozenset(runner for runner, each in measured.items() if 1 / each.speed > max(rest, 1)), fastest.due

    def started(self, runner: Runner, count: int, now: float) -> None:
        throughput = self._throughputs.setdefault(runner, _Throughput())
        if throughput.speed:
            throughput.due = max(throughput.due, now + 2 * count / throughput.speed + 1)
        self._count(throughput, -1)
        throughput.chunks += 1
        throughput.widest = max(throughput.widest, throughput.chunks)
        self._count(throughput, 1)

    def ended(self, runner: Runner, ran: int = 0, failed: int = 0, seconds: float = 0) -> None:
        throughput = self._throughputs[runner]
        self._count(throughput, -1)
        throughput.chunks -= 1
        if ran:
            throughput.items = _DECAY * throughput.items + ran
            throughput.seconds = _DECAY * throughput.seconds + max(seconds, 1e-6)
            throughput.succeeded += ran - failed
            self._longest = max(self._longest, 1 / throughput.speed)
        self._count(throughput, 1)

    def keep_only(self, is_usable: Callable[[Runner], bool]) -> None:
        """The others no longer count towards the speed of the whole."""
        for runner, throughput in self._throughputs.items():
            if not is_usable(runner):
                self._count(throughput, -1)
                throughput.widest = 0

    def _count(self, throughput: _Throughput, sign: int) -> None:
        self._total += sign * throughput.widest * throughput.speed
        self._unmeasured += sign * throughput.widest * (not throughput.speed)
