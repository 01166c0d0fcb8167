"""Decodes a request, checks the caller's access, runs its handler and encodes the reply."""

import dataclasses
import json
from typing import Any

import msgspec
from msgspec.structs import replace

from xce.model.errors import NotPermitted, XceError, encode_error
from xce.protocol.requests import REQUESTS, Access, Request
from xce.server.rpc import daemon, events, explain, exports, jobs, owners, rerun, submit, summary, sweeps, usage
from xce.server.rpc.context import Context, Handler, Handlers, handlers_in

HANDLERS = handlers_in(daemon, events, explain, exports, jobs, owners, rerun, submit, summary, sweeps, usage)

_MAX_PAUSE = 1.0  # seconds


class Envelope(msgspec.Struct):
    """A request as it is sent, with what its client can do."""

    name: str
    arguments: dict[str, Any] = {}
    typed: bool = False  # the reply is {"result": ...}, or {"refusal": ...} as `encode_error` gives it
    hooks: bool = False  # the client runs esubs when it is asked to
    keep: bool = False  # the client would send its next request on the same connection


def read_envelope(payload: bytes) -> Envelope:
    try:
        return msgspec.json.decode(payload, type=Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise XceError(f"The request cannot be read: {error}") from None


async def answer(
    context: Context, envelope: Envelope, handlers: Handlers = HANDLERS, *, may_wait: bool = True
) -> bytes:
    """Return the reply to one request.

    Unless `may_wait`, a long poll is answered at once, and its typed reply tells the client how long to "pause".
    """
    kind = REQUESTS.get(envelope.name)
    if kind is None or kind.arguments not in handlers:
        raise XceError(f"The daemon has no request {envelope.name[:40]!a}. If XCE was upgraded, restart it")
    if not envelope.hooks:
        context = dataclasses.replace(context, client=None)
    try:
        if kind.access is Access.ADMINISTRATORS and context.user not in context.service.engine.controller.config.admins:
            raise NotPermitted("User permission denied: only the cluster's administrators may do that")
        request, extra = kind.decode(envelope.arguments), {}
        if kind.long_poll and not may_wait:
            extra["pause"] = min(getattr(request, kind.long_poll), _MAX_PAUSE)
            request = replace(request, **{kind.long_poll: 0.0})
        result = await _handle(handlers[kind.arguments], context, request)
        result = {"result": result, **extra} if envelope.typed else result
    except XceError as error:
        if not envelope.typed:
            raise
        result = {"refusal": encode_error(error)}
    return json.dumps(msgspec.to_builtins(result)).encode()  # unlike msgspec, json can carry a path that is not UTF-8


async def _handle(handler: Handler, context: Context, request: Request) -> object:
    """Run a handler. Its refusal waits for the commit, since its cause may be a change that a failure will undo."""
    try:
        return await handler(context, request)
    except XceError:
        await context.commit()
        raise
