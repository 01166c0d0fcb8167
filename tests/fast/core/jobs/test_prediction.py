"""The predictor: which jobs are similar, what each kind of end teaches, its bounds, and its storage."""

import random
from contextlib import closing

import pytest

from tests.fast.explain.desk import Desk
from xce.core import Controller
from xce.core.prediction import predictor
from xce.core.prediction.predictor import Predictor
from xce.core.prediction.similarity import name_pattern, program_name
from xce.journal.store import Journal
from xce.model.changes import Changes
from xce.model.job import Allocation, Job, Outcome, Run, State, Usage
from xce.model.prediction import Similarity
from xce.model.selection import JobRef
from xce.model.spec import JobSpec, Program, Request

GB = 2**30
HOST = '[hosts.h1]\nslots = 4\nmem = "64G"\n'


def run(desk, options, minutes=12, peak=2 * GB, code=0, user="ann"):
    job = submit(desk, options, user)
    desk.do(f"advance {minutes}m")
    desk.cluster.finish(JobRef(job.id), code, peak)


def submit(desk, options, user="ann"):
    desk.do(f"user {user} bsub {options}")
    return desk.controller.find(JobRef(desk.controller.cluster_state.next_id - 1))[0]


def predicted(desk, options, user="ann"):
    return desk.controller.prediction(submit(desk, f"-H {options}", user))


def finished(user, name, seconds=60, job_id=1):
    spec = JobSpec(Request(user), Program(b"work"), name)
    usage, outcome = Usage(peak_mem=GB), Outcome(seconds, 0)
    return Job(job_id, spec, 0, state=State.DONE, run=Run(0, Allocation(())), usage=usage, outcome=outcome)


def letters(number):
    return "".join(chr(ord("g") + int(digit)) for digit in str(number))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("align_S12_2024-05-01", "align"),
        ("align-NA12878.chr7", "align"),
        ("2024-05-01T10:00_nightly-build_9f3c2ab", "nightly-build"),
        ("test_deadbeef01", "test"),
        ("align17", "align"),
        ("sim3_4", "sim"),
        ("gtf2bed_7", "gtf2bed"),
        ("nf-RNASEQ_MACS2_(liver_REP1)", "nf-RNASEQ_MACS2"),
        ("snakejob.sort.12.sh", "snakejob.sort.sh"),
        ("sort.sample=liver,unit=a", "sort"),
        ("run-6ba7b810-dead-beef-80b4-00c04fd430c8", "run"),
        ("größe_12", "größe"),
        ("123", ""),
    ],
)
def test_a_name_loses_its_varying_parts(name, pattern):
    assert name_pattern(name) == pattern


@pytest.mark.parametrize(
    ("command", "program"),
    [
        (b"/opt/bin/bwa mem ref.fa", "bwa"),
        (b"set -e;module load x;cd /data && OMP=4 python3 -u ./train_3.py --seed 1", "train.py"),
        (b"mpirun -np 4 ./solver", "solver"),
        (b"bash", "bash"),
        (b"cd /", ""),
    ],
)
def test_a_job_without_a_name_goes_by_its_program(command, program):
    assert program_name(command) == program


def test_a_prediction_falls_back_from_the_most_similar_jobs_to_all_of_the_users():
    desk = Desk(HOST)
    for sample in range(4):
        run(desk, f"-J align_S{sample} -W 60 bwa mem /data/{sample}/S{sample}.fq")
    for options, similarity in (
        ("-J align_S9 -W 60 bwa mem /other/S9.fq", Similarity.COMMAND),
        ("-J align_S9 -W 60 bwa mem liver.fq", Similarity.NAME_AND_REQUEST),
        ("-J align_S9 -W 90 bwa mem S9.fq", Similarity.NAME),
        ("-J sort -W 60 sort", Similarity.REQUEST),
        ("-J sort -W 90 sort", Similarity.USER),
    ):
        prediction = predicted(desk, options)
        assert prediction.run_time.similarity is similarity
        assert (prediction.memory is not None) == (similarity <= Similarity.NAME_AND_REQUEST)
    assert predicted(desk, "-J align_S9 -W 60 bwa mem S9.fq", user="bob").run_time is None


def test_an_array_learns_from_its_own_elements_and_leaves_no_group_of_its_own():
    desk = Desk(HOST)
    job = submit(desk, "-J 'part[1-9]%1' sleep 720")
    desk.do("advance 50m")
    assert "from 4 finished elements of this array" in desk.why(job.id)["prediction"]["text"]
    groups = len(desk.controller.snapshot().predictions)
    desk.do("advance 2h")
    assert len(desk.controller.snapshot().predictions) == groups - 1


def test_a_prediction_is_explained_without_showing_a_command_to_others():
    desk = Desk(HOST)
    job = submit(desk, "-H secret 1")
    assert "too few similar jobs have finished" in desk.do(f"why {job.id}")
    assert "PREDICTION" not in desk.do(f"bjobs -l {job.id}")
    for number in range(5):
        run(desk, f"secret {number}")
    prediction = desk.json(f"user ann why {job.id}")["prediction"]
    assert prediction["run_time"] == {"value": 720, "jobs": 5, "basis": "command"}
    assert 2 * GB <= prediction["memory"]["value"] <= 3 * GB
    for command in ("why", "bjobs -l"):
        assert "GB, from your last 5 `secret` jobs" in desk.do(f"user ann {command} {job.id}")
        shown = desk.do(f"user bob {command} {job.id}")
        assert "from ann's last 5 similar jobs" in shown
        assert "secret" not in shown


def test_killed_jobs_teach_no_run_time_and_a_suspension_does_not_count():
    desk = Desk(HOST)
    for _ in range(4):
        job = submit(desk, "work")
        desk.do("advance 1m")
        desk.do(f"user ann bkill {job.id}")
    assert predicted(desk, "work").run_time is None
    for _ in range(4):
        job = submit(desk, "work")
        for line in ("advance 12m", f"user ann bstop {job.id}", "advance 5h", f"user ann bresume {job.id}", "session"):
            desk.do(line)
        desk.cluster.finish(JobRef(job.id))
    prediction = predicted(desk, "work")
    assert (prediction.run_time.value, prediction.memory) == (720, None)  # no peak was measured


def test_a_job_that_hit_a_limit_needed_at_least_that_much():
    desk = Desk(HOST)
    for _ in range(4):
        submit(desk, "-W 30 sleep 9999")
        desk.do("advance 1h")
        run(desk, "-M 8G work", peak=GB)
    assert predicted(desk, "-W 30 sleep 9999").run_time.value == 1800
    run(desk, "-M 8G work", minutes=1, peak=9 * GB)
    prediction = predicted(desk, "-M 8G work")
    assert prediction.run_time.value == 720
    assert prediction.memory.value >= 8 * GB


def test_names_that_never_recur_evict_only_one_another(monkeypatch):
    monkeypatch.setattr(predictor, "MAX_USER_GROUPS", 50)
    learned = Predictor()
    regular = [finished("ann", "align"), finished("bob", "align")]
    learned.learn_from([*regular * 4, finished("bob", "once")])
    learned.learn_from(finished("ann", letters(number)) for number in range(2000))
    assert len(learned.everything()) < 70
    assert [learned.run_time(job).similarity for job in regular] == [Similarity.COMMAND] * 2
    assert learned.similar(finished("bob", "once"))[0][0] is Similarity.COMMAND


def test_a_restart_at_any_moment_changes_nothing_and_the_journal_stays_bounded(monkeypatch, tmp_path):
    for name, value in (("MAX_USER_GROUPS", 20), ("MAX_GROUPS", 90), ("_EVICTED_AT_ONCE", 10)):
        monkeypatch.setattr(predictor, name, value)
    dice, steady, restarted = random.Random(1), Predictor(), Predictor()
    with closing(Journal(tmp_path / "journal.db", synced=False)) as journal:
        for _ in range(600):
            job = finished(dice.choice("aaaabbcd"), letters(dice.randrange(25)), dice.randrange(1, 9000))
            for each in (steady, restarted):
                each.learn_from([job])
            journal.commit(Changes(predictions=restarted.drain()))
            if dice.random() < 0.1:
                restarted = Predictor(journal.snapshot().predictions)
        stored = set(journal.snapshot().predictions)
    assert stored == set(steady.everything())
    assert 70 < len(stored) <= 90


def test_a_journal_without_predictions_starts_from_its_history_once(tmp_path):
    config, job = Desk(HOST).controller.config, finished("ann", "align")
    with closing(Journal(tmp_path / "journal.db", synced=False)) as journal:
        journal.commit(Changes(jobs=[finished("ann", f"align_{n}", 720, n) for n in range(1, 6)]))
        for _ in range(2):
            controller = Controller(config, journal, 0, journal.snapshot())
            controller.seed_predictions(100)
            assert controller.prediction(job).run_time.jobs == 5
            journal.commit(controller.take_changes())


def test_a_request_is_the_same_however_it_is_written():
    desk = Desk(HOST)
    for options in ("-R 'rusage[mem=8GB]'", "-n 1 -R 'rusage[ mem=8192 ]'"):
        run(desk, f"-J align {options} work")
    for amount in ("8192MB", "8g", "8.0G"):
        assert predicted(desk, f"-J align -R 'rusage[mem={amount}]' work").memory.jobs == 2
    assert predicted(desk, "-J align -R 'rusage[mem=8M]' work").memory is None
