"""The rule that decides which policy is recommended. It takes the figures of replays, and does no I/O."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xce.util.text import counted, duration

Figures = Mapping[str, Any]

PERIODS = 20  # into which a log is cut, each with as many jobs
LEAST_JOBS = 100
LEAST_GAIN, LEAST_SECONDS = 0.05, 10  # of the mean wait
CHANCE = 0.025  # the permutation test's level
LEAST_MEMORY_GAIN = 0.1  # of the memory that is reserved but unused
MOST_UNDERSIZED = 0.02  # of the jobs
LONGEST_GROWTH = 0.25
GROUP_FACTOR, GROUP_JOBS = 2, 20
TOLERATED = 3600  # seconds by which any wait may grow
AGREEMENT_FACTOR, AGREEMENT_SECONDS = 2, 60
MOST_LEFT_OUT = 0.05  # of the jobs, for a replay to agree with its log

GROUPS = {"by_user": "user {}", "by_queue": "queue {}", "by_size": "jobs of size {}"}

STATEMENT = (
    f"Nobody may starve. Every job must still complete. The longest wait may grow by {LONGEST_GROWTH:.0%}, and the "
    f"mean wait of a user, queue or job size with {GROUP_JOBS} jobs or more may at most double. A growth of up to "
    f"{duration(TOLERATED)} always passes.",
    f"The gain must exceed noise, in a log of {LEAST_JOBS} jobs or more. The mean wait must fall by {LEAST_GAIN:.0%} "
    f"and {LEAST_SECONDS} s, and so steadily over the log's {PERIODS} periods that chance would do so at most once in "
    f"{1 / CHANCE:.0f} (a permutation test). Right-sizing alone also passes if it frees {LEAST_MEMORY_GAIN:.0%} of "
    f"the reserved but unused memory. It may undersize at most {MOST_UNDERSIZED:.0%} of the jobs.",
    f"Of the policies that pass, those within {LEAST_GAIN:.0%} of the shortest mean wait are equal. One that frees "
    "memory is preferred, and then the fewest changes.",
)


def judge(current: Figures, policy: Figures) -> tuple[str, str]:
    """Return a policy's verdict, which is `starves`, `worse`, `noise` or `better`, and the reason for it."""
    if harm := next(_starvation(current, policy), None):
        return "starves", harm
    gain, least = current["mean_wait"] - policy["mean_wait"], _least_change(current)
    if -gain >= least:
        return "worse", f"the mean wait grows by {duration(-gain)}"
    undersized = (policy["memory"]["undersized"] - current["memory"]["undersized"]) / current["jobs"]
    if undersized > MOST_UNDERSIZED:
        return "worse", f"{undersized:.1%} more of the jobs would reserve less memory than they use"
    if current["jobs"] < LEAST_JOBS:
        return "noise", f"{counted(current['jobs'], 'job')} cannot show a gain"
    wins = [each > 0 for each in _period_gains(current, policy)]
    periods = f"waits are shorter in {sum(wins)} of {PERIODS} periods, and longer in {wins.count(False)}"
    if shortens_waits(current, policy):
        return "better", periods
    if frees_memory(current, policy) and policy["changes"].keys() == {"right_size"}:
        freed = 1 - unused_memory(policy) / unused_memory(current)
        return "better", f"it frees {freed:.0%} of the unused memory, and waits stay within noise"
    return "noise", periods if gain >= least else "the mean wait hardly changes"


def choose(current: Figures, policies: Sequence[Figures]) -> Figures | None:
    """The policy to recommend, among those that have their verdicts. None: keep the current one."""
    passed = [policy for policy in policies if policy["verdict"] == "better"]
    shortest = min((policy["mean_wait"] for policy in passed), default=0)
    return min(
        (policy for policy in passed if policy["mean_wait"] <= shortest * (1 + LEAST_GAIN) + 1),
        key=lambda policy: (not frees_memory(current, policy), len(policy["changes"]), policy["mean_wait"]),
        default=None,
    )


def unused_memory(policy: Figures) -> float:
    """The byte-seconds that were reserved and not used."""
    return float(policy["memory"]["reserved"] - policy["memory"]["used"])


def shortens_waits(current: Figures, policy: Figures) -> bool:
    is_large = current["mean_wait"] - policy["mean_wait"] >= _least_change(current)
    return is_large and _chance(_period_gains(current, policy)) <= CHANCE


def frees_memory(current: Figures, policy: Figures) -> bool:
    return unused_memory(policy) < unused_memory(current) * (1 - LEAST_MEMORY_GAIN)


def disagreements(logged: Figures, simulated: Figures) -> list[str]:
    """The ways in which a replay's waits differ from the log's by more than the model may."""
    found = [
        f"the {name} is {duration(logged[key])} in the log and {duration(simulated[key])} in the replay"
        for key, name in (("mean_wait", "mean wait"), ("p95_wait", "95th percentile"))
        if not _is_close(logged[key], simulated[key])
    ]
    pairs = list(zip(logged["periods"], simulated["periods"], strict=True))
    if (apart := sum(not _is_close(*pair) for pair in pairs)) > len(pairs) / 2:
        found.append(f"in {apart} of {len(pairs)} periods, one mean wait is more than twice the other")
    return found


def _period_gains(current: Figures, policy: Figures) -> list[float]:
    """The fall in each period's mean wait, where it changes by a second or more."""
    gains = (before - after for before, after in zip(current["periods"], policy["periods"], strict=True))
    return [gain for gain in gains if abs(gain) >= 1]


def _least_change(current: Figures) -> float:
    return float(max(LEAST_SECONDS, LEAST_GAIN * current["mean_wait"]))


def _is_close(one: float, other: float) -> bool:
    return max(one, other) <= max(min(one, other) * AGREEMENT_FACTOR, min(one, other) + AGREEMENT_SECONDS)


def _starvation(current: Figures, policy: Figures) -> Iterator[str]:
    if policy["broken"]:
        yield f"{counted(policy['broken'], 'job')} would no longer complete"
    before, after = current["max_wait"], policy["max_wait"]
    if after - before > max(TOLERATED, before * LONGEST_GROWTH):
        yield f"the longest wait grows from {duration(before)} to {duration(after)}"
    for key, label in GROUPS.items():
        for name, loss in policy["losers"][key].items():
            before, after = loss["mean_wait_before"], loss["mean_wait_after"]
            if loss["jobs"] >= GROUP_JOBS and after > max(before + TOLERATED, before * GROUP_FACTOR):
                yield f"the mean wait of {label.format(name)} grows from {duration(before)} to {duration(after)}"


def _chance(gains: list[float]) -> float:
    """The probability of so large a total gain if each period's were as likely a loss: a paired permutation test."""
    first, second = _signed_sums(gains[::2]), np.sort(_signed_sums(gains[1::2]))  # in halves, 2 x 2^10 sums, not 2^20
    return 1 - float(np.searchsorted(second, sum(gains) - first - 1e-6).mean()) / len(second)


def _signed_sums(values: list[float]) -> NDArray[np.float64]:
    sums = np.zeros(1)
    for value in values:
        sums = np.concatenate([sums + value, sums - value])
    return sums
