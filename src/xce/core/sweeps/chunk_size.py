"""How many items a lease gets."""

from collections.abc import Callable
from dataclasses import dataclass

FLOOR = 1
LEASE_SECONDS = 10.0
LONGEST_LEASE = 2 * LEASE_SECONDS + 1  # a host starts no item after this
MAX_LEASE = 100_000
_GROWTH = 8  # a lease has at most this many times the items that the host has done
_MEMORY = 0.5  # the weight that earlier leases keep in a host's speed

Runner = tuple[str, str]  # a host and a program


@dataclass(slots=True)
class _Measure:
    items: float = 0.0
    seconds: float = 0.0
    succeeded: int = 0
    leases: int = 0  # that it has now
    widest: int = 0  # the most leases at once
    due: float = 0.0  # by when its latest lease should long have ended

    @property
    def speed(self) -> float:
        return self.items / self.seconds if self.seconds else 0.0


class Speeds:
    """The measured speed of each host on one sweep, in items a second for each of its slots."""

    def __init__(self) -> None:
        self._measures: dict[Runner, _Measure] = {}
        self._total = 0.0  # items a second on all measured slots
        self._unmeasured = 0  # slots
        self._longest = 0.0  # seconds for an item, on the slowest host

    def size(self, runner: Runner, left: int) -> int:
        """What the host can do in half the time that the whole sweep still needs, or in LEASE_SECONDS if less."""
        measure = self._measures.get(runner)
        if measure is None or not measure.speed:
            return FLOOR
        total = max(self._total + self._unmeasured * measure.speed, measure.speed)
        seconds = min(LEASE_SECONDS, left / total / 2)
        return max(FLOOR, min(int(measure.speed * seconds), _GROWTH * measure.succeeded, MAX_LEASE))

    def timeout(self, runner: Runner, count: int) -> float:
        """Seconds after which a lease that turns out slow hands the rest of its items back."""
        measure = self._measures.get(runner)
        return min(LONGEST_LEASE, 2 * count / measure.speed + 1) if measure and measure.speed else LONGEST_LEASE

    def laggards(self, left: int, now: float) -> tuple[frozenset[Runner], float]:
        """The hosts that need longer for one item than the others for all that are left, and until when that holds.

        It rests on a fast host that is at work. If that is held up, the slow ones are better than none.
        """
        if not left or left >= self._longest * self._total:
            return frozenset(), now
        measured = {runner: measure for runner, measure in self._measures.items() if measure.speed}
        at_work = [measure for measure in measured.values() if measure.widest and measure.due > now]
        if not at_work:
            return frozenset(), now
        fastest = max(at_work, key=lambda measure: measure.speed)
        rest = left / sum([measure.speed * measure.widest for measure in at_work]) + 2 / fastest.speed
        return frozenset(runner for runner, each in measured.items() if 1 / each.speed > max(rest, 1)), fastest.due

    def granted(self, runner: Runner, count: int, now: float) -> None:
        measure = self._measures.setdefault(runner, _Measure())
        if measure.speed:
            measure.due = max(measure.due, now + 2 * count / measure.speed + 1)
        self._count(measure, -1)
        measure.leases += 1
        measure.widest = max(measure.widest, measure.leases)
        self._count(measure, 1)

    def ended(self, runner: Runner, ran: int = 0, failed: int = 0, seconds: float = 0) -> None:
        measure = self._measures[runner]
        self._count(measure, -1)
        measure.leases -= 1
        if ran:
            measure.items = _MEMORY * measure.items + ran
            measure.seconds = _MEMORY * measure.seconds + max(seconds, 1e-6)
            measure.succeeded += ran - failed
            self._longest = max(self._longest, 1 / measure.speed)
        self._count(measure, 1)

    def keep_only(self, is_usable: Callable[[Runner], bool]) -> None:
        """The others no longer count towards the speed of the whole."""
        for runner, measure in self._measures.items():
            if not is_usable(runner):
                self._count(measure, -1)
                measure.widest = 0

    def _count(self, measure: _Measure, sign: int) -> None:
        self._total += sign * measure.widest * measure.speed
        self._unmeasured += sign * measure.widest * (not measure.speed)
