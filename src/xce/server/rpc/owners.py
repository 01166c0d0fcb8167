"""Handlers of `xce owner` and `xce program`: a workstation's busy state, and the programs it offers to sweeps."""

import os
from math import inf

from xce.model.errors import XceError
from xce.protocol import requests
from xce.server.rpc.context import Context


def _named_hosts(context: Context, hosts: list[str]) -> list[str]:
    here = context.caller.host
    if not hosts and here not in context.service.engine.controller.config.hosts:
        raise XceError(f"This machine, {here}, is not a host of the cluster. Name one with --host")
    return hosts or [here]


async def owner(context: Context, request: requests.Owner) -> object:
    controller, say = context.service.engine.current(), request.say
    if say:
        seconds = request.seconds or inf
        controller.claim_hosts(context.user, _named_hosts(context, request.hosts), seconds if say == "busy" else 0)
    config, standing = controller.config, controller.cluster_state
    named = config.expand_hosts(tuple(_named_hosts(context, request.hosts))) if say else None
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
    await context.commit()
    return hosts


async def program(context: Context, request: requests.Program) -> object:
    controller, name = context.service.engine.current(), request.name
    if name:
        controller.advertise(context.user, _named_hosts(context, request.hosts), name, request.offer)
    offers = [
        {"program": name, "host": host, "command": list(map(os.fsdecode, offer.words)), "needs": offer.needs}
        for host in controller.config.hosts
        for name, offer in controller.cluster_state.programs.get(host, {}).items()
    ]
    await context.commit()
    return offers
