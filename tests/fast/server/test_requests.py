"""The table of requests, and how the daemon applies it."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from xce.client.requests import ABOUT_JOBS
from xce.cluster.leader.requests import LeaderRequests
from xce.config import read_cluster_config, read_config
from xce.journal.events import KEPT_SECONDS
from xce.model.errors import NotPermitted, XceError
from xce.protocol.requests import MAX_PERIOD, REQUESTS, Access, Retry
from xce.server.clients.connection import Caller
from xce.server.rpc.context import Context, handlers_in
from xce.server.rpc.dispatch import HANDLERS, answer, read_envelope


async def echo(context, request):
    return request


def ask(user, name, *, may_wait=True, typed=False, **arguments):
    """The reply of a daemon whose handlers all return their arguments."""
    config = read_cluster_config(b'[cluster]\nadmins = ["boss"]', "xce.toml", {})
    service = SimpleNamespace(engine=SimpleNamespace(controller=SimpleNamespace(config=config)))
    payload = json.dumps({"name": name, "arguments": arguments, "typed": typed}).encode()
    context, handlers = Context(service, Caller(user, "n1", "", False)), dict.fromkeys(HANDLERS, echo)
    return json.loads(asyncio.run(answer(context, read_envelope(payload), handlers, may_wait=may_wait)))


def named(**rule):
    return {name for name, kind in REQUESTS.items() if rule.items() <= vars(kind).items()}


def test_every_request_has_a_handler():
    handled = HANDLERS.keys() | handlers_in(LeaderRequests(*[None] * 5)).keys()
    assert handled == {kind.arguments for kind in REQUESTS.values()}


def test_the_released_requests_keep_their_rules():
    assert named(access=Access.ADMINISTRATORS) >= {"add_host", "create_token", "down", "reload", "revoke_host"}
    assert named(access=Access.ANYONE) >= {"census", "cluster", "events", "hosts", "levels", "roster", "status"}
    assert "act" in named(retry=Retry.NEVER)
    assert not named(retry=Retry.AGENT) & {"down", "revoke_host"}


def test_what_is_declared_elsewhere_agrees_with_the_table():
    assert REQUESTS.keys() >= ABOUT_JOBS
    assert MAX_PERIOD == KEPT_SECONDS


def test_access_is_checked_before_the_arguments():
    assert ask("boss", "down", kill=True) == {"kill": True}
    with pytest.raises(NotPermitted):
        ask("ann", "down", kill="yes")


@pytest.mark.parametrize("name", ["newly_added", "roster"])
def test_a_request_without_a_declaration_or_a_handler_is_rejected(name):
    with pytest.raises(XceError, match=f"has no request '{name}'"):
        ask("boss", name)


@pytest.mark.parametrize(("arguments", "wrong"), [({}, "search"), ({"search": {}, "limit": 1001}, "limit")])
def test_a_wrong_or_missing_argument_is_named(arguments, wrong):
    with pytest.raises(XceError, match=f"The argument '{wrong}' is wrong"):
        ask("ann", "jobs", **arguments)


def test_arguments_have_defaults_and_unknown_ones_are_ignored():
    assert ask("ann", "why", job="7", of_a_later_release=1) == {"job": "7", "hosts": False, "json": False}


def test_a_crowded_daemon_has_the_client_pause_in_place_of_a_long_poll():
    reply = ask("ann", "wait", may_wait=False, typed=True, jobs=["7"], seconds=20)
    assert reply == {"result": {"jobs": ["7"], "seconds": 0}, "pause": 1}


def test_only_a_cluster_refuses_root_by_default():
    assert read_config(b"[hosts.a]\nslots = 1\nmem = 1024", "xce.toml").root_jobs
    assert not read_cluster_config(b"", "xce.toml", {}).root_jobs
