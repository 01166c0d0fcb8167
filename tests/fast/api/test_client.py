import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import xce
from tests.fast.server.helpers import attempt, crash, described, gated, release, run, started
from tests.waiting import until
from xce.client.requests import request
from xce.client.wire import SOCKET_NAME
from xce.worker.os.sockets import listen

ROOT = Path(__file__).parents[3]


def test_the_manual(client):
    Path("examples").symlink_to(ROOT / "examples")
    path, names = ROOT / "docs/user/python.md", {}
    manual = path.read_text()
    for example in re.finditer(r"```python\n(.*?)```", manual, re.DOTALL):
        in_place = "\n" * manual.count("\n", 0, example.start(1)) + example[1]  # so that a failure shows its line
        try:
            exec(compile(in_place, path, "exec"), names)
        except Exception as error:
            error.add_note("\n".join(map(repr, client.jobs())))
            raise
    assert len(names["today"].jobs) >= names["today"].summary["jobs"] > 0
    assert {type(value) for job in names["today"].jobs for value in job.values()} <= {str, int, float, type(None)}


def test_importing_the_package_loads_nothing():
    program = "import sys; before = set(sys.modules); import xce; print(*set(sys.modules) - before)"
    assert run(sys.executable, "-c", program).split() == ["xce"]
    assert [getattr(xce, name).__name__ for name in xce.__all__] == xce.__all__
    assert not hasattr(xce, "Link")


def test_what_a_job_is_given(client):
    awkward = ["a b", "$HOME", "'", "-n", "ü"]
    Path("my tool").write_text("#!/bin/sh\necho ran\n")
    Path("my tool").chmod(0o700)
    Path("job.sh").write_bytes(b'#BSUB -J scripted\r\n#BSUB -P one\r\necho "$1"\r\n')
    Path("below").mkdir()
    jobs = client.submit_many(
        [
            ["printf", "%s\\n", *awkward],
            [Path("my tool").absolute()],
            {"command": 'echo "$A"; pwd -P', "env": {"A": "1, $PATH"}, "cwd": "below"},
            {"script": "job.sh", "command": ["x y"], "project": "two"},
            {"command": "echo out; echo err >&2", "stderr": "errors"},
        ]
    )
    finished = client.wait(jobs)
    expected = ["\n".join(awkward) + "\n", "ran\n", f"1, $PATH\n{os.getcwd()}/below\n", "x y\n", "out\n"]
    assert [client.output(job) for job in finished] == expected
    assert (finished[3].name, finished[3].project) == ("scripted", "two")
    assert client.output(jobs[4], stream="stderr") == "err\n"
    assert (client.output(jobs[4], last=2), client.output(jobs[4], last=99)) == ("t\n", "out\n")


def test_bytes_that_are_not_utf8_arrive_unchanged(client, monkeypatch):
    odd = os.fsdecode(b"\xff\xc3\xbc")
    Path(odd).mkdir()
    monkeypatch.chdir(odd)
    monkeypatch.setenv("ODD", odd)
    client.wait(client.submit(["sh", "-c", 'echo "$0$ODD$MORE" > seen', odd], env={"MORE": odd}, name=odd))
    assert Path("seen").read_bytes() == b"\xff\xc3\xbc" * 3 + b"\n"


def test_options_mean_what_bsub_means(client):
    ours = client.submit(
        "true", name="x", array=range(1, 8, 2), tasks=2, mem_limit="2GB", run_limit=timedelta(hours=1), hold=True
    )
    run("bsub", "-J", "x[1-7:2]", "-n", "2", "-M", "2GB", "-W", "60", "-H", "true")
    fields = "jobindex job_name stat nreq_slot memlimit runtimelimit sub_cwd command"
    assert run("bjobs", "-o", fields, str(ours)) == run("bjobs", "-o", fields, str(ours + 1))
    assert (client.job(ours).state, client.job(ours).elements) == ("PSUSP", {"PSUSP": 4})


def test_errors_are_typed_and_say_what_the_commands_say(client):
    done, held = client.wait(client.submit("true")).id, client.submit("true", hold=True)
    for kind, call, words in [
        (xce.NoSuchJob, lambda: client.kill(99), "bkill 99"),
        (xce.NoSuchJob, lambda: client.job(99), "bjobs 99"),
        (xce.NoSuchJob, lambda: client.wait([held, 99]), "bjobs 99"),
        (xce.NoSuchJob, lambda: client.output(99), "bpeek 99"),
        (xce.NoSuchJob, lambda: client.why(99), "xce why 99"),
        (xce.WrongState, lambda: client.kill(done), f"bkill {done}"),
        (xce.WrongState, lambda: client.modify(done, tasks=2), f"bmod -n 2 {done}"),
        (xce.WrongState, lambda: client.output(held), f"bpeek {held}"),
        (xce.XceError, lambda: client.submit("true", requirement="rusage[mme=1]"), "bsub -R rusage[mme=1] true"),
        (xce.XceError, lambda: client.submit("true", tasks=0), "bsub -n 0 true"),
    ]:
        with pytest.raises(xce.XceError) as raised:
            call()
        assert type(raised.value) is kind
        assert str(raised.value) in attempt(*words.split()).stderr
    for wrong in (0, "00", "-u", "all"):
        with pytest.raises(xce.XceError, match="Illegal job ID"):
            client.kill(wrong)
    for options in ({"extra_args": ["-I"]}, {"extra_args": ["stray"]}, {"env": {"A=": "1"}}, {"script": "missing"}):
        with pytest.raises(xce.XceError):
            client.submit(["true"], **options)
    with pytest.raises(xce.XceError, match="NUL"):
        client.submit("a\0b")
    with pytest.raises(TypeError, match="did you mean 'queue'"):
        client.submit("true", qeue="normal")
    with pytest.raises(TimeoutError, match=f"Job <{held}>"):
        client.wait([done, held], timeout=0.05)
    assert [job.state for job in client.jobs()] == ["PSUSP", "DONE"]


def test_one_wrong_job_stops_the_whole_call(client):
    with pytest.raises(xce.XceError, match="No such queue") as raised:
        client.submit_many(["true"] * 700 + [{"command": "true", "queue": "nope"}])
    assert raised.value.submitted == () and "index 700" in raised.value.__notes__[0]
    assert not list(client.jobs())

    with pytest.raises(xce.XceError) as raised:
        client.submit_many([{"command": "true", "after": job} for job in (None, 1, 999, None)], hold=True)
    assert raised.value.submitted == (1, 2) == tuple(job.id for job in client.jobs())[::-1]
    assert client.submit_many([]) == []


def test_changing_jobs(client):
    job = client.submit(gated("work"))
    started("work")
    client.suspend(job)
    assert client.job(job).state == "USUSP"
    client.resume(job)
    client.modify(job, run_limit=90)
    assert "1.5 min" in described(str(job))
    with pytest.raises(xce.NoSuchJob):
        client.kill([99, job], signal="USR1")
    assert client.wait(job).exit_code == 138


@pytest.mark.xce_cluster(hosts=2, slots=2, config='[cluster]\nunit_for_limits = "GB"\n')
def test_mem_is_reserved_and_keeps_the_rest_of_the_requirement(client):
    def requirement(job):
        return client.job(job).requirement

    Path("job.sh").write_text("#BSUB -R 'rusage[mem=9] span[hosts=1]'\ntrue\n")
    assert requirement(client.submit(script="job.sh", mem="2GB")) == "rusage[mem=2048MB] span[hosts=1]"
    assert requirement(client.submit_sweep(["true"], [1], mem="1G", requirement="order[ut]")) == (
        "order[ut] rusage[mem=1024MB]"
    )
    rows = [{"requirement": "{hname==host1} || {rusage[mem=1/task]}"}, {"mem": "5"}]
    either, plain = client.submit_many([{"command": "true", **row} for row in rows], mem="3MB", hold=True)
    assert requirement(either) == "{select[hname==host1] rusage[mem=3MB]} || {rusage[mem=3MB/task]}"
    assert requirement(plain) == "rusage[mem=5MB]"
    client.modify(either, mem="7MB", requirement="span[hosts=1]")
    assert requirement(either) == "rusage[mem=7MB] span[hosts=1]"

    for wrong in ({"mem": "lots"}, {"mem": ""}, {"mem": "0"}, {"mem": "1G", "requirement": "rusage[mme=1]"}):
        for call, *arguments in [(client.submit, "true"), (client.modify, plain), (client.submit_sweep, ["true"], [1])]:
            with pytest.raises(xce.XceError, match=r"mem value <.*> is not valid|mme"):
                call(*arguments, **wrong)
    with pytest.raises(TypeError, match="4GB"):
        client.submit("true", mem=4)

    job = client.submit(gated("big"), mem="20GB", requirement="hname==host2")
    with pytest.raises(TimeoutError, match=f"Job <{job}> has not finished in time. Job {job} can never run.*20 GB"):
        client.wait(job, timeout=0)
    client.modify(job, mem="10GB")
    started("big")
    client.wait([1, 2])
    full = {"status": "ok", "slots": 2, "mem": 16 * 2**30, "gpus": 0, "free_gpus": 0}
    assert client.hosts() == [
        xce.Host(name="host1", free_slots=2, free_mem=16 * 2**30, **full),
        xce.Host(name="host2", free_slots=1, free_mem=6 * 2**30, **full),
    ]


@pytest.mark.xce_cluster(hosts=1, slots=1, config="[queues.normal]\n[queues.urgent]\npriority = 90\n")
def test_a_timeout_says_why_and_queues_count_their_jobs(client):
    running = client.submit(gated("work"), queue="normal")
    started("work")
    array, after = client.submit("true", array=3, queue="urgent"), client.submit("true", after=running, queue="normal")
    held, sweep = client.submit("true", hold=True, queue="normal"), client.submit_sweep(["true"], [1], queue="normal")
    reasons = {running: "has been running", array: "slot", after: f"done({running})", held: "on hold", sweep: "slot"}
    for job, reason in reasons.items():
        with pytest.raises(TimeoutError) as raised:
            client.wait(job, timeout=0)
        assert type(raised.value) is TimeoutError and reason in str(raised.value)

    run("badmin", "qclose", "urgent")
    urgent, normal = client.queues()
    assert (urgent.name, urgent.priority, urgent.open, urgent.active) == ("urgent", 90, False, True)
    assert (urgent.jobs["PEND"], normal.jobs) == (3, {"PEND": 2, "PSUSP": 1, "RUN": 1, "USUSP": 0, "SSUSP": 0})
    assert [host.status for host in client.hosts()] == ["closed_Full"]


def test_requeue(client):
    job, array = client.submit(gated("work")), client.submit("exit $((LSB_JOBINDEX == 2))", array=2)
    started("work")
    client.requeue(job, hold=True)
    until(lambda: client.job(job).state == "PSUSP")
    with pytest.raises(xce.WrongState):
        client.requeue(job)
    release("work")
    client.resume(job)
    assert [each.state for each in client.wait([job, array])] == ["DONE", "EXIT"]

    client.requeue(array, state="EXIT")
    client.requeue(job)
    assert [each.starts for each in client.wait([job, f"{array}[1]", f"{array}[2]"])] == [3, 1, 2]
    with pytest.raises(ValueError, match="state is"):
        client.requeue(job, state="PEND")


def test_a_crash_during_a_submission_doubles_nothing(client):
    with ThreadPoolExecutor() as pool:
        submitted = pool.submit(client.submit_many, [f"echo {number}" for number in range(4000)], hold=True)
        until(lambda: next(client.jobs(id=1), None))
        crash()
        assert submitted.result() == list(range(1, 4001))
    assert [job.command for job in client.jobs()] == [f"echo {number}" for number in reversed(range(4000))]


def test_waiting_and_events_outlast_restarts(client):
    stream, seen = client.events(), []

    def follow():
        for event in stream:
            seen.append(event)
            if event.state == "EXIT":
                return

    with ThreadPoolExecutor() as pool:
        job = client.submit(gated("work", "exit 3"))
        following, waiting = pool.submit(follow), pool.submit(client.wait, job)
        started("work")
        crash()
        client.suspend(job)
        client.resume(job)
        run("xce", "down")
        release("work")
        assert json.loads(attempt("xce", "status", "--json").stdout)["running"] is False  # waiting starts no daemon
        run("xce", "up")
        assert waiting.result().exit_code == 3
        following.result()
    assert [event.state for event in seen] == ["PEND", "RUN", "USUSP", "RUN", "EXIT"]
    assert seen[-1].exit_code == 3
    for place, event in enumerate(seen):
        assert list(xce.Client().events(after=event.cursor, timeout=0)) == seen[place + 1 :]


def test_events_of_arrays_and_wrong_cursors(client):
    start = client.events().cursor
    array = client.submit("true", array=1000, hold=True)
    client.resume(f"{array}[2]")
    client.wait(f"{array}[2]")
    client.kill(array)
    told = [(event.label, event.state) for event in client.events(after=start, timeout=0)]
    assert told[0] == ("1[1-1000]", "PSUSP") and told[-2:] == [("1[2]", "DONE"), ("1[1,3-1000]", "EXIT")]
    assert client.job(array).elements == {"DONE": 1, "EXIT": 999}

    others = client.events(after=start, user="someone", timeout=0)
    assert not list(others) and others.cursor == client.events().cursor
    for cursor in ("2-00000000", "999-00000000"):
        with pytest.raises(xce.StaleCursor):
            next(client.events(after=cursor))
    with pytest.raises(xce.XceError, match="is not a cursor"):
        next(client.events(after="yesterday"))


def test_sweeps(client):
    sweep = client.submit_sweep(
        ["sh", "-c", 'test "$0" = quiet || echo "$0"; test "$0" != bad', "{}"], ["a b", "quiet", "bad"]
    )
    results = [(item.ok, item.exit_code, item.stdout) for item in client.sweep_results(sweep)]
    assert results == [(True, 0, "a b\n"), (True, 0, ""), (False, 1, "bad\n")]
    assert client.job(sweep).items == {"total": 3, "done": 2, "failed": 1}
    with pytest.raises(xce.WrongState, match="delivered before"):
        client.sweep_results(sweep)

    endless = client.submit_sweep(["sleep", "{}"], [600] * 9)
    until(lambda: request("census")["queues"][0]["slots"] == 4)
    behind = client.submit_sweep(["true"], range(5), requirement="rusage[mem=900T]")
    assert [request("census")["jobs"][state] for state in ("RUN", "PEND")] == [1, 1]
    client.kill([endless, behind])
    with pytest.raises(xce.WrongState, match="9 items to go"):
        client.sweep_results(endless)


def test_no_cluster_at_the_named_socket(tmp_path, monkeypatch):
    monkeypatch.setenv("XCE_SERVER", str(tmp_path / "socket"))
    with pytest.raises(xce.Unreachable, match="named by XCE_SERVER"):
        xce.Client().submit("true")


def test_a_connection_dropped_by_an_orderly_stop_starts_no_daemon(tmp_path, monkeypatch):
    monkeypatch.setenv("XCE_HOME", str(tmp_path))
    monkeypatch.delenv("XCE_SERVER", raising=False)
    with listen(tmp_path / SOCKET_NAME) as stopping, ThreadPoolExecutor() as pool:
        asked = pool.submit(xce.Client(reconnect_timeout=0).job, 1)
        with stopping.accept()[0]:
            (tmp_path / SOCKET_NAME).unlink()
        with pytest.raises(xce.Unreachable, match="not running"):
            asked.result()
    assert not list(tmp_path.iterdir())


def test_a_path_is_a_program_and_a_slip_is_named(client, tmp_path):
    program = tmp_path / "my work"
    program.write_text("#!/bin/sh\necho ran\n")
    program.chmod(0o755)
    job = client.wait(client.submit(program))
    assert client.output(job) == "ran\n"
    with pytest.raises(ValueError, match="'stdout' or 'stderr'"):
        client.output(job, stream="err")
    with pytest.raises(TypeError, match="a count, a range or text"):
        client.submit("true", array=[1, 2, 3])
    for wrong in ({"requirement": ["mem>1", "ut<1"]}, {"env": {"A": None}}, {"run_limit": "1:00"}):
        with pytest.raises(TypeError):
            client.submit("true", **wrong)
    with pytest.raises(ValueError, match="more than 0"):
        client.submit("true", run_limit=0)


def test_a_job_stands_for_its_id_and_a_timedelta_for_seconds(client):
    hour = timedelta(hours=1)
    array = client.job(client.submit(b"echo $LSB_JOBINDEX", array=2))
    sweep = client.job(client.submit_sweep(["echo", "{}"], ["ab"], after=array, run_limit=hour))
    assert client.sweep_results(sweep) == [xce.SweepItem(1, stdout="ab\n")]
    assert {client.output(job) for job in set(client.jobs(id=array))} == {"1\n", "2\n"}
    with pytest.raises(xce.WrongState, match="name one"):
        client.output(client.wait(array, timeout=hour))
    brief = client.submit("true", after=[array, sweep], run_limit=0.2, hold=True)
    run("bsub", "-H", "-W", "0.0167", "true")
    assert len(set(run("bjobs", "-noheader", "-o", "runtimelimit", str(brief), str(brief + 1)).splitlines())) == 1
