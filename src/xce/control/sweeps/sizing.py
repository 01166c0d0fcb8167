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
class _Record:
    items: float = 0.0
    seconds: float = 0.0
    succeeded: int = 0
    leases: int = 0
    widest: int = 0  # the most leases at once
    due: float = 0.0  # by when its latest lease should long have ended

    @property
    def speed(self) -> float:
        return self.items / self.seconds if self.seconds else 0.0


class Pace:
    """The measured speed of each host on one sweep, in items a second for each of its slots."""

    def __init__(self) -> None:
        self._records: dict[Runner, _Record] = {}
        self._total = 0.0  # items a second on all measured slots
        self._unmeasured = 0  # slots
        self._longest = 0.0  # seconds for an item, on the slowest host

    def size(self, runner: Runner, left: int) -> int:
        """What the host can do in half the time that the whole sweep still needs, or in LEASE_SECONDS if less."""
        record = self._records.get(runner)
        if record is None or not record.speed:
            return FLOOR
        total = max(self._total + self._unmeasured * record.speed, record.speed)
        seconds = min(LEASE_SECONDS, left / total / 2)
        return max(FLOOR, min(int(record.speed * seconds), _GROWTH * record.succeeded, MAX_LEASE))

    def patience(self, runner: Runner, count: int) -> float:
        """Seconds after which a lease that turns out slow hands the rest of its items back."""
        record = self._records.get(runner)
        return min(LONGEST_LEASE, 2 * count / record.speed + 1) if record and record.speed else LONGEST_LEASE

    def laggards(self, left: int, now: float) -> tuple[frozenset[Runner], float]:
        """The hosts that need longer for one item than the others for all that are left, and until when that holds.

        It rests on a fast host that is at work. If that is held up, the slow ones are better than none.
        """
        if not left or left >= self._longest * self._total:
            return frozenset(), now
        measured = {runner: record for runner, record in self._records.items() if record.speed}
        at_work = [record for record in measured.values() if record.widest and record.due > now]
        if not at_work:
            return frozenset(), now
        fastest = max(at_work, key=lambda record: record.speed)
        rest = left / sum([record.speed * record.widest for record in at_work]) + 2 / fastest.speed
        return frozenset(runner for runner, each in measured.items() if 1 / each.speed > max(rest, 1)), fastest.due

    def granted(self, runner: Runner, count: int, now: float) -> None:
        record = self._records.setdefault(runner, _Record())
        if record.speed:
            record.due = max(record.due, now + 2 * count / record.speed + 1)
        self._count(record, -1)
        record.leases += 1
        record.widest = max(record.widest, record.leases)
        self._count(record, 1)

    def ended(self, runner: Runner, ran: int = 0, failed: int = 0, seconds: float = 0) -> None:
        record = self._records[runner]
        self._count(record, -1)
        record.leases -= 1
        if ran:
            record.items = _MEMORY * record.items + ran
            record.seconds = _MEMORY * record.seconds + max(seconds, 1e-6)
            record.succeeded += ran - failed
            self._longest = max(self._longest, 1 / record.speed)
        self._count(record, 1)

    def keep_only(self, is_usable: Callable[[Runner], bool]) -> None:
        """The others no longer count towards the speed of the whole."""
        for runner, record in self._records.items():
            if not is_usable(runner):
                self._count(record, -1)
                record.widest = 0

    def _count(self, record: _Record, sign: int) -> None:
        self._total += sign * record.widest * record.speed
        self._unmeasured += sign * record.widest * (not record.speed)
