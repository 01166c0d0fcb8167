"""Start estimates once similar jobs have finished."""

import pytest

from tests.fast.explain.desk import ONE_HOST, Desk
from xce.commands.effects import EstimateStarts
from xce.explain.estimates import estimate_starts
from xce.model.selection import JobRef, Selection

MINUTE = 60


def desk_with_history(options, toml=ONE_HOST):
    """Three jobs with these options have each taken 20 minutes."""
    desk = Desk(toml)
    for _ in range(3):
        job = desk.start(options)
        desk.do("advance 20m", f"finish {job}")
    return desk


def minutes_to_start(desk, job):
    """What `xce why` and `bjobs` agree on."""
    start = desk.why(job)["start_estimate"]
    assert start == estimate_starts(desk.controller, EstimateStarts(Selection(), (JobRef(job),), 10)).get((job, 0))
    return start and (start - desk.cluster.now) / MINUTE


@pytest.mark.parametrize("limit", ["", "-W 600"])
def test_running_and_pending_jobs_end_as_predicted(limit):
    desk = desk_with_history(f"-J align_1 -n 4 {limit}")
    desk.start(f"-J align_2 -n 4 {limit}")
    desk.start(f"-J 'align_3[1-2]' -n 4 {limit}")
    desk.start("-n 4 -W 7", user="bob")
    job = desk.start("-n 4", user="bob")
    desk.do("advance 5m")
    assert minutes_to_start(desk, job) == 15 + 2 * 20 + 7
    assert "3 jobs end as predicted from similar finished jobs and 1 at -We or -W" in desk.why(job)["estimate_basis"]


@pytest.mark.parametrize(("limit", "left"), [("", 40), ("-W 160", 40), ("-W 90", 20)])
def test_a_job_that_has_outlived_its_prediction_goes_on_for_a_while_within_its_limit(limit, left):
    desk = desk_with_history(f"-J align -n 4 {limit}")
    desk.start(f"-J align -n 4 {limit}")
    job = desk.start(user="bob")
    desk.do("advance 40m")
    assert minutes_to_start(desk, job) == left


def test_the_simulated_scheduler_backfills_by_limits_as_the_real_one_does():
    desk = desk_with_history("-J short -W 600")
    desk.start("-n 3 -W 60", user="bob")
    desk.start("-n 4 -W 30", user="bob")
    assert minutes_to_start(desk, desk.start("-J short -W 600")) == 90  # though its 20 minutes would fit now


def test_an_estimate_of_the_user_wins_and_unrelated_jobs_predict_nothing():
    desk = desk_with_history("-J align -n 4")
    running = desk.start("-J align -n 4 -We 50")
    job = desk.start("-n 4", user="bob")
    assert minutes_to_start(desk, job) == 50
    desk.do(f"bmod -Wen -J other {running}")
    assert minutes_to_start(desk, job) is None


def test_time_in_suspension_does_not_count():
    queues = '[queues.normal]\ndefault = true\n[queues.high]\npriority = 50\npreempts = ["normal"]\n'
    desk = desk_with_history("-J align -n 4", ONE_HOST + queues)
    desk.start("-J align -n 4")
    desk.start("-q high -n 4 -W 30 -b 1:05", user="bob")
    assert minutes_to_start(desk, desk.start("-n 4", user="bob")) == 50


def test_simulated_ends_teach_the_predictor_nothing():
    desk = Desk(ONE_HOST)
    for _ in range(4):
        desk.start("-J align -n 4 -W 10")
    desk.start("-J align -n 4")
    assert minutes_to_start(desk, desk.start("-n 4", user="bob")) is None
