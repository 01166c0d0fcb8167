"""What a request handler is given, and how it is bound to its request."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_type_hints

from xce.protocol.requests import Request
from xce.server.clients.connection import Caller
from xce.server.service import Service


@dataclass(frozen=True)
class Context:
    """The daemon that serves a request, and the caller who made it."""

    service: Service
    caller: Caller

    @property
    def user(self) -> str:
        return self.caller.user

    async def commit(self) -> None:
        """Wait until all changes so far are durable, or raise the error that undid them."""
        if failure := await self.service.engine.committed():
            raise failure


Handler = Callable[[Context, Any], Awaitable[object]]
Handlers = Mapping[type[Request], Handler]


def handlers_in(*namespaces: object) -> Handlers:
    """Find the handlers in modules or objects: each public `async def name(context: Context, request: SomeRequest)`.

    A handler's result is sent as JSON, and an XceError as an error reply.
    """
    return {
        get_type_hints(function)["request"]: function
        for namespace in namespaces
        for name, function in inspect.getmembers(namespace, inspect.iscoroutinefunction)
        if not name.startswith("_") and list(inspect.signature(function).parameters) == ["context", "request"]
    }
