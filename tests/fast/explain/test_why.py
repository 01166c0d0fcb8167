"""`why` as a user reads it, for each part of the policy."""

import re

import pytest

from tests.fast.explain.desk import GB, ONE_HOST, THREE_HOSTS, Desk
from xce.explain import questions, why
from xce.explain.forking import in_copy
from xce.model.selection import JobRef

TWO_QUEUES = ONE_HOST + '[queues.normal]\ndefault = true\n{}\n[queues.high]\npriority = 50\npreempts = ["normal"]\n'


def test_the_whole_answer_for_a_job_that_lacks_memory():
    desk = Desk()
    desk.start('-W 60 -R "rusage[mem=23G]"', user="bob")
    desk.start('-R "select[bigmem] rusage[mem=64G]"')
    assert desk.do("advance 10m", "why 2").splitlines() == [
        "Job 2 is pending: it needs 64 GB of mem; the most free is 41 GB, on h2.",
        "",
        "Why",
        "  2 hosts  select[bigmem] is false",
        "  1 host   needs 64 GB of mem; the most free is 41 GB, on h2",
        "",
        "In its way",
        "  job 1  bob  23 GB of mem on h2  ends in 50 min (01:00)",
        "",
        "Waited  10 min for mem",
        "Place   first in line; it has a reservation, which no later job may delay",
        "        queue normal (priority 30) picks by fcfs: project priority 0, job priority 50",
        "Start   in 50 min (01:00)",
        "        if jobs run until their -We or -W (or else for ever), succeed, and no new job goes first",
        "Expect  unknown: too few similar jobs have finished, so its request stands",
        "",
        "To start it now (tried on a copy of the cluster)",
        "  Ask for 41 GB of memory instead of 64 GB:",
        "    bmod -R 'select[bigmem] rusage[mem=41GB]' 2",
        "",
        "Even with no other jobs, it could use only h2.",
    ]
    assert desk.job(2).state == "PEND" and desk.job(2).events == ()


def test_never_is_told_from_not_now():
    desk = Desk()
    desk.start("-n 20")
    told = desk.why(desk.start('-R "rusage[mem=100G]"'))
    assert told["summary"] == "Job 2 can never run on this cluster: it needs 100 GB of mem; the most is 64 GB, on h2."
    assert (told["never"], told["advice"], told["start_estimate"]) == (True, [], None)
    assert "bmod -R 'rusage[mem=64GB]' 2" in told["notes"][0]
    assert "it needs 5 of lic; the cluster has 4." in desk.do(f"why {desk.start('-R rusage[lic=5]')}")
    assert not desk.why(desk.start('-R "rusage[mem=64G]"'))["never"]


def test_hosts_are_listed_best_first_and_rejected_last():
    desk = Desk()
    desk.start("-n 6 -m h1")
    desk.do('bsub -R "rusage[mem=10G]" work')
    assert desk.do("why 2 --hosts").splitlines()[-3:] == [
        "  h2  pick system 1 eligible 1.462 = perf 1.00 load 0.26 mem 0.20 spread 0.00 (cpuf 1, cpu after 0.12)",
        "  h1  pick system 0 eligible 1.238 = perf 1.00 load 0.04 mem 0.20 spread 0.00 (cpuf 1, cpu after 0.88)",
        "  h3  pick system 2 rejected: needs 10 GB of mem; free: 8 GB",
    ]


def test_each_branch_and_term_has_its_reasons():
    desk = Desk()
    desk.start("-n 8 -m h2 -R rusage[lic=4]")
    told = desk.why(desk.start('-n 3 -R "{1*{select[bigmem]} + 2*{select[model==A]}} || {rusage[lic=1]}"'))
    assert [(each["where"], each["code"]) for each in told["reasons"]] == [
        ("branch 1, term 1", "select"),
        ("branch 1, term 1", "slots"),
        ("branch 2", "shared"),
    ]
    assert [holder["holds"] for holder in told["holders"]] == ["8 slots on h2, 4 of lic"]


def test_a_reservation_is_named_and_a_shorter_limit_passes_it():
    desk = Desk(ONE_HOST)
    desk.start("-n 3 -W 60")
    desk.start("-n 4 -W 60", user="bob")
    job = desk.start("-W 120")
    text = desk.do(f"why {job} --hosts")
    assert "reserved for job 2" in text.splitlines()[0] and "h1  pick system 0 rejected: reserved for job 2" in text
    assert "Job 2 of bob is due to start in 1 h (01:00)" in text
    assert desk.commands(job) == ["bmod -W 59 3"]
    assert desk.why(job)["start_estimate"] == desk.cluster.now + 7200
    desk.do("advance 50s", "bmod -W 59 3", "session")  # there is time to paste
    assert desk.job(job).state == "RUN"


def test_any_limit_passes_a_job_that_waits_for_jobs_of_unknown_length():
    desk = Desk(ONE_HOST)
    desk.start("-n 3")
    wide, job = desk.start("-n 4", user="bob"), desk.start()
    assert desk.commands(job) == ["bmod -W 24:00 3"]
    assert desk.why(wide)["start_estimate"] is None
    assert "Start   unknown: it depends on jobs of unknown length" in desk.do(f"why {wide}")


def test_a_job_that_has_outlived_its_estimate_is_expected_to_end_at_its_limit():
    desk = Desk(ONE_HOST)
    desk.start("-n 4 -We 10 -W 60")
    job = desk.start()
    desk.do("advance 20m")
    assert desk.why(job)["start_estimate"] == desk.cluster.now + 40 * 60


def test_strict_order_names_the_job_ahead():
    desk = Desk('[cluster]\nbackfill = "none"\n' + ONE_HOST)
    desk.start("-n 3"), desk.start("-n 4")
    told = desk.why(desk.start())
    assert "job 2 is ahead of it" in told["summary"] and told["place"]["ahead"] == 1
    assert [advice["command"] for advice in told["advice"]] == ["btop 3"]


def test_a_limit_is_explained_with_those_who_use_it():
    desk = Desk(THREE_HOSTS + '[limits.each]\nper = "user"\nslots = 4\n')
    desk.start("-n 3", user="bob"), desk.start("-n 4", user="cy")
    told = desk.why(desk.start("-n 2", user="bob"))
    assert told["summary"].endswith("it needs 2 slots; limit each for user bob allows 4 slots, with 3 in use.")
    assert [(holder["job"], holder["holds"]) for holder in told["holders"]] == [("1", "3 slots under limit each")]


def test_both_sides_of_a_preemption():
    desk = Desk(TWO_QUEUES.format(""))
    victim, job = desk.start("-n 4", user="bob"), desk.start("-n 2")
    (advice,) = desk.why(job)["advice"]
    assert advice == {"text": "Move it to queue high, which preempts 1 job", "command": "bmod -q high 2"}
    desk.do("advance 5m", advice["command"], "session")
    told = desk.why(victim)
    assert told["state"] == "SSUSP" and "preempted by job 2 of me in queue high" in told["summary"]


def test_a_requeued_victim_is_told_who_displaced_it():
    desk = Desk(TWO_QUEUES.format('when_preempted = "requeue"'))
    desk.start("-n 4", user="bob"), desk.start("-q high")
    assert "Displaced by job 2 of me in queue high" in desk.do("user bob why 1")


def test_a_job_that_its_run_window_ended_is_not_called_preempted():
    desk = Desk(ONE_HOST + '[queues.night]\ndefault = true\nrun_windows = "0:00-1:00"\nterminate_when = "window"\n')
    job = desk.start(command="sleep 9000")
    desk.cluster.advance(7200)
    assert desk.state(job) == "EXIT"
    assert desk.why(job)["summary"].endswith("its queue's run window closed.")


def test_run_windows_and_inactive_queues():
    desk = Desk(ONE_HOST + '[queues.day]\ndefault = true\n[queues.night]\nrun_windows = "22:00-23:00"\n')
    job = desk.start("-q night")
    assert "The next run window of queue night opens in 22 h (22:00)." in desk.do(f"why {job}")
    assert desk.why(job)["start_estimate"] == desk.cluster.now + 22 * 3600
    assert desk.commands(job) == ["bmod -q day 1"]
    desk.do("badmin qinact day")
    told = desk.why(desk.start())
    assert (told["reasons"][0]["code"], told["never"], told["start_estimate"]) == ("queue_inactive", False, None)


def test_an_unknown_start_is_given_with_its_ground_though_run_windows_come_round_for_ever():
    desk = Desk(THREE_HOSTS + '[queues.day]\ndefault = true\n[queues.night]\nrun_windows = "22:00-23:00"\n')
    desk.do("host h3 close")
    desk.start("-n 8 -m h1")
    bases = [desk.why(desk.start(options))["estimate_basis"] for options in ("-m h1", "-m h3", "-w 1")]
    assert ["unknown length" in bases[0], "even if every" in bases[1], "dependency" in bases[2]] == [True] * 3
    assert desk.why(desk.start("-b 2:1:0:00"))["start_estimate"] == desk.cluster.now + 31 * 86400


def test_holds_begin_times_and_dependencies():
    desk = Desk()
    first, held, later, after = (desk.start(options) for options in ("-W 30", "-H", "-b 2:00", "-w 'done(1)'"))
    assert (desk.commands(held), desk.commands(later), desk.commands(after)) == (["bresume 2"], ["bmod -bn 3"], [])
    assert desk.why(after)["start_estimate"] == desk.cluster.now + 1800
    desk.do(f"finish {first} 1")
    told = desk.why(after)
    assert told["never"] and "done(1) can never be met: job 1 is EXIT" in told["summary"]
    assert desk.commands(after) == ["bmod -wn 4"]


def test_fair_share_shows_in_the_place_and_in_shares():
    desk = Desk('[cluster]\npicker = "fairshare"\n[users.bob]\nshares = 3\n' + ONE_HOST)
    desk.start("-n 4", user="ann")
    desk.do("advance 2h")
    ann, bob = desk.start("-n 4", user="ann"), desk.start("-n 4", user="bob")
    assert [desk.why(job)["place"]["ahead"] for job in (ann, bob)] == [1, 0]
    assert re.search(r"picks by fairshare: .*user ann 8\.6", desk.why(ann)["place"]["rule"])
    assert desk.do("shares").startswith("bob goes next: bob has 0% of the use on 75% of the shares, while ann has 100%")
    users = [row for row in desk.json("shares")["tree"] if len(row["path"]) == 3]
    assert [(row["path"][2], row["entitled"], row["running"], row["pending"]) for row in users] == [
        ("bob", 0.75, 0, 1),
        ("ann", 0.25, 4, 1),
    ]


def test_a_job_in_an_inactive_queue_is_not_said_to_go_next():
    desk = Desk(f'[cluster]\npicker = "fairshare"\n{ONE_HOST}[queues.normal]\n[queues.off]\nactive = false\n')
    desk.start("-n 4", user="ann"), desk.start("-n 4", user="ann"), desk.start("-q off", user="bob")
    assert desk.do("shares").startswith("Only ann has jobs waiting")


@pytest.mark.parametrize(("peak", "commands"), [(3, ["bmod -R 'rusage[mem=6GB]' 3"]), (7, [])])
def test_advice_never_goes_below_the_peak_of_earlier_runs(peak, commands):
    desk = Desk(ONE_HOST)
    desk.cluster.finish(JobRef(desk.start('-J fit -R "rusage[mem=16G]"')), peak_mem=peak * GB)
    desk.start('-R "rusage[mem=10G]"', user="bob")
    job = desk.start('-J fit -R "rusage[mem=16G]"')
    assert f"It asks for 16 GB of memory, but peaked at {peak} GB in 1 earlier run." in desk.do(f"why {job}")
    assert desk.commands(job) == commands


def test_a_queues_default_memory_and_span_can_be_overridden():
    desk = Desk(THREE_HOSTS + '[queues.normal]\nrequirement = "rusage[mem=8G] span[hosts=1]"\n')
    desk.start('-m h1 -R "rusage[mem=12G]"')
    assert desk.commands(desk.start("-m h1")) == ["bmod -mn 2", "bmod -R 'rusage[mem=4GB]' 2"]
    desk.do("bkill 2")
    assert desk.commands(desk.start("-n 9")) == ["bmod -R 'span[hosts=-1]' 3", "bmod -n 8 3"]


def test_changes_are_combined_where_none_is_enough_alone():
    desk = Desk(ONE_HOST)
    desk.start('-n 2 -R "rusage[mem=10G]"')
    assert desk.commands(desk.start('-n 4 -R "rusage[mem=12G]"')) == ["bmod -n 2 -R 'rusage[mem=6GB]' 2"]


def test_an_array_is_explained_by_its_waiting_elements():
    desk = Desk(ONE_HOST)
    desk.start("-J 'a[1-9]' -W 10")
    assert "Array 1 has 5 PEND and 4 RUN." in desk.do("why 1")
    told = desk.why("1[9]")
    assert (told["job"], told["place"]["ahead"], told["start_estimate"]) == ("1[9]", 4, desk.cluster.now + 1200)
    assert desk.why("1[2]")["state"] == "RUN"


def test_a_receipt_outlives_the_controller():
    desk = Desk(ONE_HOST)
    desk.start("-n 4 -W 30")
    desk.start('-H -W 120 -M 9G -R "rusage[mem=8G]"')
    desk.do("advance 10m", "bresume 2", "advance 50m")
    desk.cluster.finish(JobRef(2), peak_mem=10 * GB)
    later = Desk(ONE_HOST, now=desk.cluster.now, snapshot=desk.controller.snapshot(), history=desk.cluster.history)
    assert later.do("why 2").splitlines() == [
        "Job 2 ended after 30 min on h1: it went over its memory limit.",
        "",
        "Waited  30 min",
        "          20 min  for free slots",
        "          10 min  on hold",
        "Host    h1 ranked best of the hosts that fit",
        "        score 1.425 = perf 1.00 load 0.22 mem 0.20 spread 0.00 (cpuf 1, cpu after 0.25)",
        "Memory  asked for 8 GB, peaked at 10 GB (125%)",
        "Time    asked for 2 h, used 30 min (25%)",
        "Events  00:10 released by me",
        "Ended   at 01:00 (TERM_MEMLIMIT): The job reached 10 GB of memory; its limit is 9 GB.",
        "",
        "Run it again, with a memory limit of 16 GB (all the memory of the largest host that it can use) instead of "
        "9 GB and a reservation of 16 GB instead of 8 GB:",
        "  xce rerun 2",
        "",
        "For what it printed: bpeek 2",
    ]


def test_other_users_learn_no_command_and_get_no_advice():
    desk = Desk(ONE_HOST)
    desk.do("user bob bsub -n 3 echo hunter2", "user bob bsub -n 2 echo hunter2", "session")
    for question in ("why 1", "why 2 --hosts", "trace 2", "shares"):
        assert "hunter2" not in desk.do(f"user eve {question}") + desk.do(f"user eve {question} --json")
    assert desk.json("user bob why 2")["advice"] and not desk.json("user eve why 2")["advice"]


def test_a_question_that_runs_out_of_time_says_how_far_it_got(monkeypatch):
    for name in ("ADVICE_CPU_TIME", "ANSWER_DUE", "_MIN_CPU_TIME"):
        monkeypatch.setattr(why, name, -1)
    desk = Desk(ONE_HOST)
    desk.start("-n 3 -W 10")
    told = desk.why(desk.start("-n 2"))
    assert (told["advice"], told["start_estimate"]) == ([], None)
    assert "time to simulate" in told["estimate_basis"] and "There was no time to try every change." in told["notes"]


def test_plugins_that_watch_hear_nothing_of_trials(tmp_path):
    class Watcher:
        def job_updated(self, job):
            with open(tmp_path / "heard", "a") as file:
                print(job.id, job.state, file=file)

    desk = Desk('[cluster]\nobservers = ["w"]\n' + ONE_HOST, plugins={"observers": {"w": Watcher}})
    desk.start("-n 3 -W 10")
    assert desk.commands(desk.start("-n 2"))
    assert (tmp_path / "heard").read_text().splitlines() == ["1 PEND", "1 RUN", "2 PEND"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("why", "Usage: why JOB"),
        ("why 1 --nope", "--nope"),
        ("why 99", "Job <99> is not found"),
        ("why 1[2]", "Job <1[2]> is not found"),
        ("why x", "neither an id nor one of your jobs' names"),
        ("trace 99", "Job <99> is not found"),
        ("trace on --lines -1", "--lines must be from 0 to 100,000"),
        ("trace on --level deep", "deep"),
        ("trace off 1", "takes no job"),
        ("user eve trace on", "Only an administrator"),
    ],
)
def test_bad_words_are_refused_with_their_cause(line, message):
    desk = Desk()
    desk.start()
    assert message in desk.refusal(line)


def test_bjobs_tells_a_job_that_never_fits_from_one_that_waits_for_slots():
    desk = Desk()
    desk.start("-n 20")
    desk.start('-R "select[bigmem] rusage[mem=100G]"')
    desk.start()
    notice = "This job cannot run even on the idle cluster: needs 100 GB of mem; the most is 64 GB, on h2"
    for form in ("-p", "-l"):
        assert notice in desk.do(f"bjobs {form} 2")
        assert "idle cluster" not in desk.do(f"bjobs {form} 3")
    assert "idle cluster" not in desk.do("bjobs -p -w 2")


def test_a_sweep_that_will_never_start_says_so():
    desk = Desk()
    desk.start()
    desk.do('map --items 1-9 -R "rusage[mem=1T]" -- work', "map --items 1-9 -- work", 'bmod -w "done(1)" 3')
    desk.do("finish 1 1", "session")
    assert [desk.why(job)["never"] for job in (2, 3)] == [True, True]
    assert "cannot run even on the idle cluster: needs 1 TB of mem" in desk.do("why 2")


def test_no_command_shows_a_jobs_paths_to_another_user():
    desk = Desk()
    desk.start("-cwd /secret/a -i secret.in -o secret.out -e secret.err -outdir /secret/b", user="bob")
    for command in ("bjobs -l 1", "bjobs -o all 1", "bhist -l 1", "why 1"):
        assert "secret" not in desk.do(f"user ann {command}")
    assert desk.do("user ann bjobs -noheader -o 'sub_cwd exec_cwd' 1") == "(hidden) (hidden)\n"
    assert desk.do("user bob bjobs -noheader -o 'exec_cwd output_file' 1") == "/secret/a secret.out\n"


def test_a_job_is_told_when_the_one_it_waits_for_will_never_start():
    desk = Desk()
    desk.start("-J 'part[1-3]'")
    desk.start("-J 'pack[1-3]' -w 'done(part[*])'")
    merge = desk.start("-w 'done(pack)'")
    assert "never" not in desk.do(f"why {merge}")
    desk.do("finish '1[2]' 1", "finish 1", "session")
    assert "It waits for job 2[2], which will never start" in desk.do(f"why {merge}")
    huge = desk.start("-n 999")
    assert f"It waits for job {huge}, which will never" in desk.do(f"why {desk.start(f'-w {huge}')}")


def test_a_stuck_element_is_found_in_the_middle_of_its_array():
    desk = Desk(ONE_HOST)
    desk.start("-J 'part[1-9]'")
    desk.start("-J 'pack[11-19]' -w 'done(part[*])'")
    merge = desk.start("-w 'done(pack)'")
    desk.do("finish '1[3]' 1", "session")
    assert "It waits for job 2[13], which will never start" in desk.do(f"why {merge}")
    assert "Element 2[13] will never start: its dependency done(1[3]) can never be met" in desk.do("why 2")
    wide = desk.start("-J 'wide[1-9]'")
    desk.do(*(f"bmod -n {tasks} '{wide}[{index}]'" for index, tasks in ((1, 2), (2, 3), (3, 4), (6, 999))))
    assert f"It waits for job {wide}[6], which will never" in desk.do(f"why {desk.start(f'-w {wide}')}")


def test_the_first_sentence_names_a_branch_that_could_be_served():
    desk = Desk()
    desk.start("-R 'rusage[mem=60G]'")
    job = desk.start("-R '{select[model==C]} || {select[bigmem] rusage[mem=30G]}'")
    assert "no branch fits; in branch 2, it needs 30 GB of mem" in desk.why(job)["summary"]


def test_a_job_on_a_silent_host_is_told_what_follows():
    desk = Desk(ONE_HOST)
    once, again = desk.start(""), desk.start("-r")
    desk.controller.set_unavailable("h1", "It does not answer")
    told = desk.why(once)
    assert told["summary"].endswith("on h1, as far as is known.")
    assert told["notes"][0] == "Host h1 is unavailable. It does not answer."
    assert "until the host returns" in told["notes"][1]
    assert "starts again elsewhere" in desk.why(again)["notes"][1]


def test_one_element_does_not_pass_for_its_array():
    desk = Desk()
    desk.start("-J 'part[1-3]'")
    desk.do("finish '1[2]' 7", "finish 1")
    told = desk.why(1)
    assert told["summary"].startswith("Array 1 has 2 DONE and 1 EXIT; job 1[2] ended after")
    assert told["notes"] == [
        "These figures are of 1[2] alone, not of the whole array.",
        "For what it printed: bpeek '1[2]'",
    ]
    assert desk.why("1[3]")["summary"].startswith("Job 1[3] succeeded")


def test_a_daemon_in_trouble_says_so_and_promises_nothing():
    desk = Desk()
    desk.do("bsub a")
    text = in_copy(questions.why(desk.controller, "me", "1", problem="Cannot write the journal"))
    assert text.startswith("Job 1 waits because XCE can start no job at present.\n\nWhy\n  Cannot write the journal\n")
    assert "Start   unknown" in text


def test_the_first_sentence_says_that_every_rusage_option_failed():
    desk = Desk()
    desk.start('-R "rusage[lic=4]"')
    assert "no rusage option fits; in rusage option 1" in desk.why(desk.start('-R "rusage[lic=2||lic=1]"'))["summary"]


@pytest.mark.parametrize(
    ("ran", "advice"),
    [("5m", "(that queue limits it to 10 min)"), ("1h", "and limit its run to 1 d")],
)
def test_another_queue_is_advised_with_its_limits_and_never_below_earlier_runs(ran, advice):
    desk = Desk(TWO_QUEUES.format("") + 'default_run_limit = "10m"\n')
    earlier = desk.start("-n 2 -J work")
    desk.do(f"advance {ran}")
    desk.cluster.finish(JobRef(earlier))
    desk.start("-n 4", user="bob")
    (told,) = desk.why(desk.start("-n 2 -J work"))["advice"]
    assert told["text"] == f"Move it to queue high {advice}, which preempts 1 job"
