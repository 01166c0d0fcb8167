"""`xce export acct`, read as XDMoD reads it and by the simulator."""

import csv
import json
import os
from contextlib import closing

from msgspec.structs import replace

from tests.fast.core.scheduler.site import Site
from tests.fast.server.helpers import attempt, bsub, finish, run
from xce.journal import Journal
from xce.model.changes import Changes, ClusterState
from xce.model.lsb_acct import finish_records
from xce.server.rpc.exports import redacted
from xce.sim.readers import lsbacct
from xce.sim.workload import Workload

# The positions, from 0, of the fields before the lists of hosts, and of those after them.
HEAD = {"end": 2, "id": 3, "uid": 4, "processors": 6, "start": 10, "user": 11, "requirement": 13, "cwd": 17, "out": 19}
TAIL = {"status": 0, "name": 2, "command": 3, "project": 24, "exit": 25, "index": 29, "reservation": 34}
TAIL |= {"exit_info": 38, "application": 43, "group": 46, "description": 52}


def parse(line):
    fields = next(csv.reader([line], delimiter=" ", strict=True))
    hosts_at = 23 + int(fields[22])
    tail_at = hosts_at + 1 + int(fields[hosts_at])
    record = {name: fields[at] for name, at in HEAD.items()} | {name: fields[tail_at + at] for name, at in TAIL.items()}
    return record | {"hosts": fields[hosts_at + 1 : tail_at]}


def test_a_record_has_each_value_in_its_place_and_the_simulator_reads_it():
    site = Site()
    options = "-n 10 -m 'h1 h2' -R 'rusage[mem=1G]' -W 5 -P chip -g /a/b -J 'x\" \"y' -o out -Jd why"
    job = site.job(site.start(options, "sleep 900", user="ann"))
    site.do("advance 600")
    job = site.job(job.id)
    hostile = replace(job.spec.program, command=b'echo "a\\"\n"JOB_FINISH" "10.1" \r\xff')
    request = replace(job.spec.request, application="sim", advance_reservation="night")
    (line,) = finish_records(replace(job, spec=replace(job.spec, program=hostile, request=request)), 1001)
    assert line.splitlines() == [line[:-1]]
    expected = {"uid": "1001", "processors": "10", "user": "ann", "hosts": ["8*h1", "2*h2"], "status": "32"}
    expected |= {"name": 'x" "y', "command": 'echo "a\\";"JOB_FINISH" "10.1" \\r\\xff', "project": "chip", "out": "out"}
    expected |= {"exit_info": "5", "reservation": "night", "application": "sim", "group": "/a/b", "description": "why"}
    assert {name: parse(line)[name] for name in expected} == expected
    (arrival,) = lsbacct.read([line], Workload("lsb.acct"))
    read = (arrival.tasks, arrival.length, arrival.run_limit, arrival.requirement, arrival.ending)
    assert read == (10, 300, 300, "rusage[mem=1G]", "TERM_RUNLIMIT")
    hidden = parse(next(finish_records(redacted(job), 1001)))
    assert (hidden["command"], hidden["cwd"], hidden["out"], hidden["project"]) == ("-", "/", "", "chip")


def test_every_finished_job_is_exported_once_and_replays(home, tmp_path):
    site = Site()
    site.start("", "sleep 60")
    site.do("advance 100")
    old = site.job(1)
    home.mkdir(parents=True)
    with closing(Journal(home / "journal.db")) as journal:  # several pages of jobs that ended at the same moment
        journal.commit(Changes([replace(old, id=n) for n in range(1, 1201)], cluster_state=ClusterState(1201)))
    (home / "xce.toml").write_text('[cluster]\nkeep_history = "36500d"\n')
    failed, array = bsub("exit 3"), bsub("-H", "-J", "a[1-5:2]", "true")
    finish(failed)
    run("bkill", array)
    bsub("-H", "true")
    (tmp_path / "lsb.acct").write_text(text := run("xce", "export", "acct"))
    records = [parse(line) for line in text.splitlines()]
    assert [int(record["id"]) for record in records] == [*range(1, 1202), 1202, 1202, 1202]
    assert records[1200].items() >= {"exit": "768", "uid": str(os.geteuid()), "cwd": str(tmp_path)}.items()
    assert [(each["index"], each["start"], each["exit_info"]) for each in records[1201:]] == [
        (n, "0", "14") for n in "135"
    ]
    assert json.loads(run("xce", "sim", "run", "lsb.acct", "--json"))["jobs"] >= 1200
    moment = "2000-01-01"
    assert run("xce", "export", "acct", "--until", moment) == ""
    assert run("xce", "export", "acct", "--since", "10m").splitlines() == text.splitlines()[1200:]
    assert "neither a date" in attempt("xce", "export", "acct", "--since", "soon").stderr
