"""Every host's pick for a sweep's next lease."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from xce.sched.ranking import Score

UNSCORED = Score()


class Way(NamedTuple):
    """One of the sweep's programs, as a host would run it."""

    program: str
    words: tuple[bytes, ...] = ()
    needs: tuple[str, ...] | None = None  # requirements; None: it declares no needs


class Candidate(NamedTuple):
    system: int  # the host's id
    ways: tuple[Way, ...]  # most wanted first
    absence: str = ""  # why it is not alive
    exclusion: str = ""  # why it is no member
    lack: str = "runs none of the sweep's programs"
    busy: str = ""  # why its owner needs it


class Rejection(NamedTuple):
    why: str
    lasting: bool = False  # the end of other jobs would not change it


class Judge(Protocol):
    def judge(self, system: int, needs: tuple[str, ...]) -> Score | Rejection: ...


class Pick(NamedTuple):
    system: int
    score: Score | None  # None: it is rejected
    rejection: str = ""
    busy: str = ""
    ways: tuple[Way, ...] = ()  # those in which it may get a lease, now or once it has room

    @property
    def text(self) -> str:
        if self.score is None:
            return self.rejection
        return f"{self.score} busy: {self.busy}" if self.busy else str(self.score)

    def __str__(self) -> str:
        return f"pick system {self.system} {'rejected:' if self.score is None else 'eligible'} {self.text}"


def select(candidates: Iterable[Candidate], judge: Judge | None = None) -> list[Pick]:
    """Best score first, ties to the lower id, and the rejected last.

    A busy host stays eligible, but has no way to a lease while an idle member could do the work.
    """
    picks = [_pick(candidate, judge) for candidate in candidates]
    if any(pick.ways and not pick.busy for pick in picks):
        picks = [pick._replace(ways=()) if pick.busy else pick for pick in picks]
    return sorted(picks, key=lambda pick: (pick.score is None, -pick.score.total if pick.score else 0, pick.system))


def _pick(candidate: Candidate, judge: Judge | None) -> Pick:
    system, ways = candidate.system, candidate.ways
    if why := candidate.absence or candidate.exclusion or ("" if ways else candidate.lack):
        return Pick(system, None, why, candidate.busy)
    verdicts = {way: UNSCORED if judge is None or way.needs is None else judge.judge(system, way.needs) for way in ways}
    refused = {way: verdict for way, verdict in verdicts.items() if isinstance(verdict, Rejection)}
    usable = tuple(way for way in ways if way not in refused or not refused[way].lasting)
    for verdict in verdicts.values():
        if isinstance(verdict, Score):
            return Pick(system, verdict, "", candidate.busy, usable)
    why = "; ".join(f"{way.program}: " * (len(ways) > 1) + rejection.why for way, rejection in refused.items())
    return Pick(system, None, why, candidate.busy, usable)
