"""What a request handler is given, and how it is bound to its request."""

import inspect
import os
from collections.abc import Awaitable, Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from xce.client import wire
from xce.commands.effects import Effect, Err, ListHooks, RunHooks
from xce.model.errors import XceError
from xce.protocol.requests import Request
from xce.server.clients.connection import Caller, Connection
from xce.server.clients.hooks import ask_client
from xce.server.service import Service

T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    """The daemon that serves a request, and the caller who made it."""

    service: Service
    caller: Caller
    client: Connection | None = None  # None if it cannot run the site's esubs

    @property
    def user(self) -> str:
        return self.caller.user

    async def commit(self) -> None:
        """Wait until all changes so far are durable, or raise the error that undid them."""
        if failure := await self.service.engine.committed():
            raise failure

    async def run_hooks(self, steps: Generator[Effect, Any, T]) -> T:
        """Run steps of `xce.commands.esub.hooks` to their end, and return their result."""
        answer = None
        while True:
            try:
                effect = steps.send(answer)
            except StopIteration as end:
                result: T = end.value
                return result
            answer = await self.perform(effect)

    async def perform(self, effect: Effect) -> object:
        """Perform an effect of the site's hooks on the client: list them, run them, or print a warning."""
        if isinstance(effect, ListHooks | RunHooks):
            if self.client is None:
                raise XceError("This cluster has a server_dir, and this client cannot run its esubs. Upgrade its XCE")
            return await ask_client(self.client, effect)
        if self.client and isinstance(effect, Err) and effect.text:
            await self.client.send(wire.ERR, os.fsencode(effect.text))
        return None


Handler = Callable[[Context, Any], Awaitable[object]]
Handlers = Mapping[type[Request], Handler]


def handlers_in(*namespaces: object) -> Handlers:
    """Find the handlers in modules or objects: each public `async def name(context: Context, request: SomeRequest)`.

    A handler's result is sent as JSON, at once. An XceError is sent as an error reply, after the next commit.
    """
    return {
        get_type_hints(function)["request"]: function
        for namespace in namespaces
        for name, function in inspect.getmembers(namespace, inspect.iscoroutinefunction)
        if not name.startswith("_") and list(inspect.signature(function).parameters) == ["context", "request"]
    }
