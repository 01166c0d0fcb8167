"""Asks a client to list or run the site's esubs and epsubs. `xce.client.esub` answers."""

import json
import os
from dataclasses import asdict

import msgspec

from xce.client import wire
from xce.commands.effects import HookListing, HookResult, ListHooks, RunHooks
from xce.model.errors import XceError
from xce.server.clients.connection import Connection

HookAnswer = HookListing | list[HookResult] | str


async def ask_client(client: Connection, effect: ListHooks | RunHooks) -> HookAnswer:
    client.post(*encode_effect(effect))
    return decode_answer(effect, *await client.receive(wire.ANSWER + wire.ERROR))


def encode_effect(effect: ListHooks | RunHooks) -> tuple[bytes, bytes]:
    if isinstance(effect, ListHooks):
        return wire.LIST_HOOKS, os.fsencode(effect.folder)
    return wire.RUN_HOOKS, json.dumps(asdict(effect)).encode()  # unlike msgspec, json can carry text that is not UTF-8


def decode_answer(effect: ListHooks | RunHooks, kind: bytes, payload: bytes) -> HookAnswer:
    if isinstance(effect, ListHooks):
        method, *names = os.fsdecode(payload).split("\0")
        return method if kind == wire.ERROR else HookListing(frozenset(names), method)
    try:
        results = msgspec.convert(json.loads(payload), list[HookResult])
    except (ValueError, RecursionError):
        raise XceError("This is not XCE's protocol") from None
    return results[: len(effect.programs)]
