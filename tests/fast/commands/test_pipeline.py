"""The one submission pipeline, and what derives from the declarations of job attributes."""

import asyncio
import json
from datetime import timedelta
from types import SimpleNamespace

import pytest

from xce.api.options import encode_keywords
from xce.model.spec import COMPILED_FIELDS, Request
from xce.server.clients.connection import Caller
from xce.server.rpc.context import Context
from xce.server.rpc.dispatch import Envelope, answer

CALLER = {"scripts": ["#BSUB -R cs -n 3 -J s[1-2]\nwork\n"], "variables": [], "cwd": "/home/ann", "umask": 0o022}
HOME = {"HOME": "/home/ann"}

# Keywords, and bsub's options for the same.
EQUIVALENTS = [
    ({"queue": "short"}, "-q short"),
    ({"project": "small"}, "-P small"),
    ({"tasks": 2}, "-n 2"),
    ({"tasks": "2,4"}, "-n 2,4"),
    ({"requirement": "'rusage[mem=1G]'"}, "-R rusage[mem=1G]"),
    ({"gpus": 2}, "-gpu num=2"),
    ({"run_limit": timedelta(seconds=89.5)}, "-W 1.5"),
    ({"mem_limit": "2GB"}, "-M 2GB"),
    ({"cwd": "~/caf\u00e9"}, "-cwd ~/caf\u00e9"),
    ({"stdout": "out.%J", "stderr": "err"}, "-o out.%J -e err"),
    ({"name": "a[1-4]%2"}, "-J a[1-4]%2"),
    ({"array": range(1, 8, 2), "name": "a"}, "-J a[1-7:2]"),
    ({"array": 3}, "-J [1-3]"),
    ({"after": [1]}, "-w done(1)"),
    ({"hold": True}, "-H"),
    ({"hold": False, "gpus": 0, "queue": "", "after": [], "name": None}, ""),
]


async def committed():
    pass


def ask(sh, name, **arguments):
    """Run one request's real handler on the simulated cluster."""
    controller = sh.cluster.controller
    journal = SimpleNamespace(submitted_as=lambda key: None)
    engine = SimpleNamespace(controller=controller, current=lambda: controller, journal=journal, committed=committed)
    context = Context(SimpleNamespace(engine=engine, is_one_machine=True), Caller("ann", "login", "", False))
    return json.loads(asyncio.run(answer(context, Envelope(name, json.loads(json.dumps(arguments))))))


def submit(sh, row, name="submit_jobs", key="a"):
    return ask(sh, name, key=key, jobs=[row], environment=HOME, **CALLER)


@pytest.mark.parametrize(("keywords", "options"), EQUIVALENTS)
def test_keywords_and_the_first_releases_request_give_the_job_that_bsub_gives(sh, keywords, options):
    sh.submit("first", f"{options} work", environment=HOME)
    submit(sh, [[], ["work"], None, None, encode_keywords(keywords)])
    submit(sh, [options.encode().decode("latin-1").split(), ["work"], None, None], "submit", key="b")
    assert sh.spec(2) == sh.spec(3) == sh.spec(4)


def test_extra_args_win_over_keywords_and_those_over_the_script(sh):
    keywords = {"requirement": "mem>1", "name": "k", "queue": "normal"}
    submit(sh, [["-q", "short", "-R", "mem>2"], ["job.sh"], 0, None, keywords])
    spec, request = sh.spec(1), sh.spec(1).request
    assert (request.queue, request.requirements, request.tasks) == ("short", ("mem>1", "mem>2"), (3, 3))
    assert (spec.name, spec.array) == ("k", None)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"user": "root"}, "no job option 'user'"),
        ({"run_limit": -1}, "whole number of seconds"),
        ({"run_limit": 10**12}, "100 years"),
        ({"array": "9-1"}, "array='9-1'"),
        ({"array": "1-2", "name": "a[1]"}, "Bad job name"),
    ],
)
def test_the_daemon_checks_keywords(sh, keywords, message):
    reply = submit(sh, [[], ["work"], None, None, keywords])
    assert reply["ids"] == [] and message in reply["refusal"][1]


def test_a_field_of_a_request_is_in_the_compilers_key_unless_it_is_declared_not_to_be():
    left_out = {"user", "project", "group", "run_limit", "run_estimate", "mem_limit", "priority"}
    assert set(Request.__struct_fields__) - set(COMPILED_FIELDS) >= left_out
    assert {"origin", "avoided_hosts", "excluded_hosts"} <= set(COMPILED_FIELDS)  # these have no annotations
