"""Run windows: the hours of the week in which a queue's jobs may run."""

from xce.model.config import WEEK, Queue

_EPOCH_WEEKDAY = 3 * 24 * 3600  # 1 January 1970 was a Thursday


def is_open(queue: Queue, local_time: float) -> bool:
    return not queue.run_windows or is_within(queue.run_windows, local_time)


def is_within(windows: tuple[tuple[int, int], ...], local_time: float) -> bool:
    moment = (local_time + _EPOCH_WEEKDAY) % WEEK
    return any(start <= moment < end for start, end in windows)


def until_next_edge(queue: Queue, local_time: float) -> float:
    """Seconds until one of the queue's windows opens or closes."""
    return until_edge(queue.run_windows, local_time)


def until_edge(windows: tuple[tuple[int, int], ...], local_time: float) -> float:
    moment = (local_time + _EPOCH_WEEKDAY) % WEEK
    return min((edge - moment) % WEEK or WEEK for window in windows for edge in window)
