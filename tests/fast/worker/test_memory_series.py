import random

import pytest
from msgspec import msgpack

from xce.worker.shepherd.memory_series import SHORTEST, MemoryRecorder


@pytest.mark.parametrize("length", [6, 120, 121, 3600, 400 * 86400])
def test_a_series_is_small_and_loses_no_peak(length):
    dice, recorder = random.Random(length), MemoryRecorder()
    taken = [(moment, dice.randrange(2**30)) for moment in sorted(dice.uniform(0, length) for _ in range(2000))]
    taken[700] = (taken[700][0], 2**34)
    for moment, memory in taken:
        recorder.add(moment, memory)
    series = recorder.series()
    samples = series.samples()
    assert len(msgpack.encode(series)) < 150 and len(samples) >= min(length, 60)
    assert (samples[0][0], samples[-1][1]) == (0, taken[-1][0])
    for moment, memory in taken:
        start, end, shown = samples[int(moment / series.interval)]
        assert start <= moment <= end and shown >= memory - 2**34 / 255
    assert [shown for _, _, shown in samples if shown > 2**31] == [2**34]


def test_a_short_job_has_no_series():
    recorder = MemoryRecorder()
    recorder.add(SHORTEST - 0.1, 2**20)
    assert recorder.series() is None
