"""The requests of `xce owner` and `xce program`: what hosts tell the cluster about themselves."""

import os
from math import inf
from typing import TYPE_CHECKING

from xce.model.errors import XceError
from xce.model.sweep import Offer

if TYPE_CHECKING:
    from xce.server.rpc.requests import Request


def _named_hosts(request: "Request") -> list[str]:
    hosts, here = request.argument("hosts", list[str], []), request.caller.host
    if not hosts and here not in request.service.engine.controller.config.hosts:
        raise XceError(f"This machine, {here}, is not a host of the cluster. Name one with --host")
    return hosts or [here]


async def owner(request: "Request") -> object:
    """With `say`, the owner's word first. Then those hosts, or else every one that has an owner or is busy."""
    controller, say = request.service.engine.current(), request.argument("say", str, "")
    if say:
        seconds = request.argument("seconds", float, 0.0) or inf
        controller.desk.claim(request.user, _named_hosts(request), seconds if say == "busy" else 0)
    config, standing = controller.config, controller.standing
    named = config.expand_hosts(tuple(_named_hosts(request))) if say else None
    hosts = [
        {
            "host": name,
            "busy": standing.busy_hosts.get(name),
            "until": until if (until := standing.claimed_hosts.get(name, inf)) < inf else None,
            "jobs": host.owner.jobs if host.owner else "run",
        }
        for name, host in config.hosts.items()
        if (name in named if named else host.owner or name in standing.busy_hosts)
    ]
    await request.settle()
    return hosts


async def program(request: "Request") -> object:
    """With a `name`, it is first offered or withdrawn."""
    controller, name = request.service.engine.current(), request.argument("name", str, "")
    if name:
        offer = request.argument("offer", Offer) if request.arguments.get("offer") else None
        controller.desk.advertise(request.user, _named_hosts(request), name, offer)
    offers = [
        {"program": name, "host": host, "command": list(map(os.fsdecode, offer.words)), "needs": offer.needs}
        for host in controller.config.hosts
        for name, offer in controller.standing.programs.get(host, {}).items()
    ]
    await request.settle()
    return offers
