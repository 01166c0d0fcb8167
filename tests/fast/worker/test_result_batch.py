"""Results of very short jobs wait for each other, and no others do."""

from xce.model.orders import AttemptId
from xce.worker.launcher.result_batch import ResultBatch

A, B, C = (AttemptId(number, 0, 1) for number in (1, 2, 3))


def started(*starts, window=10):
    batch = ResultBatch()
    for attempt, now in starts:
        batch.note_start(attempt, now, window)
    return batch


def delay_after(batch, attempt, now):
    batch.note_result(attempt)
    return batch.delay(now)


def test_results_leave_together_when_the_last_new_job_ends():
    batch = started((A, 0), (B, 1), (C, 2))
    assert batch.delay(2) is None
    assert [delay_after(batch, *end) for end in ((C, 3), (A, 4), (B, 5))] == [8, 6, 0]
    assert batch.delay(5) is None


def test_later_starts_delay_no_result_beyond_its_own_window():
    batch = started((A, 0), (B, 1))
    assert delay_after(batch, A, 2) == 8
    batch.note_start(C, 9, 10)
    assert [batch.delay(now) for now in (9, 10, 11)] == [1, 0, None]


def test_no_result_waits_unless_its_job_and_another_are_new():
    assert delay_after(started((A, 0)), A, 1) == 0
    assert delay_after(started((A, 0), (B, 20)), A, 21) == 0
    assert delay_after(started((A, 0), (B, 20)), B, 21) == 0
    assert delay_after(started((B, 0)), A, 1) == 0  # adopted from an earlier launcher
    assert delay_after(started((A, 0), (B, 0), window=0), A, 0) == 0


def test_the_launcher_sends_results_without_waiting_out_the_window(rig):
    rig.configure(result_window=1000)
    assert rig.run("exit 3")[0].exit_code == 3
    jobs = [rig.start(f"exit {code}") for code in range(4)]
    assert [rig.ended(job).outcome.exit_code for job in jobs] == [0, 1, 2, 3]


def test_results_wait_only_while_enough_new_jobs_run():
    batch = started((A, 0), (B, 1), (C, 2))
    batch.note_result(C)
    assert batch.delay(3, min_new_jobs=2) == 7  # until A is no longer new
    batch.note_result(A)
    assert batch.delay(4, min_new_jobs=2) == 0
