"""Keeps the controller's members of UNIX groups up to date, without ever waiting for NSS on the event loop."""

import asyncio
import json
import logging
import sys
import time
from asyncio.subprocess import PIPE
from collections.abc import Collection, Mapping
from contextlib import suppress

from xce.config.schema import Config
from xce.model.changes import UnixMembers
from xce.model.errors import XceError
from xce.server.engine import Engine

log = logging.getLogger("xce")

LOOKUP_COMMAND = (sys.executable, "-P", "-m", "xce.util.nss")
REFRESH_INTERVAL = 300.0
RETRY_INTERVAL = 30.0  # after a lookup that failed
LOOKUP_TIMEOUT = 120.0
COMMAND_TIMEOUT = 3.0  # how long a command waits for a lookup that it depends on
_POLL_INTERVAL = 5.0  # between two checks for a new configuration


class UnixGroups:
    """Looks up UNIX groups in a child process.

    New users and the periodic refresh have separate lookups, so a slow refresh delays no command.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._config: Config | None = None  # the latest that was seen
        self._groups: set[str] = set()  # the UNIX groups that it names
        self._refresh_at = 0.0
        self._users: dict[str, asyncio.Event] = {}  # set once the user's commands need not wait for a lookup
        self._new_users: list[str] = []
        self._has_new_users = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_refreshing())
            tasks.create_task(self._keep_adding_users())

    async def wait_for_user(self, user: str) -> None:
        """Wait until the user's groups are known, for a few seconds at most. Only a user's first commands wait."""
        self._follow_config()
        if not self._groups:
            return
        if user not in self._users:
            self._users[user] = asyncio.Event()
            self._new_users.append(user)
            self._has_new_users.set()
        looked_up = self._users[user]
        if not looked_up.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(looked_up.wait(), COMMAND_TIMEOUT)
            looked_up.set()

    def _follow_config(self) -> None:
        config = self._engine.controller.config
        if config is not self._config:
            if config.unix_groups() - self._groups:
                self._users = {}
            self._config, self._groups, self._refresh_at = config, config.unix_groups(), 0.0

    async def _keep_adding_users(self) -> None:
        while True:
            await self._has_new_users.wait()
            self._has_new_users.clear()
            users, self._new_users = self._new_users, []
            events = [self._users[user] for user in users if user in self._users]
            await self._update(dict.fromkeys(self._groups, ()), users)
            for event in events:
                event.set()

    async def _keep_refreshing(self) -> None:
        while True:
            self._follow_config()
            if self._groups and time.monotonic() >= self._refresh_at:
                controller = self._engine.controller
                self._refresh_at = time.monotonic() + REFRESH_INTERVAL
                former = {name: controller.config.unix_members.get(name, ()) for name in self._groups}
                await self._update(former, {*self._users, *controller.known_users()})
            await asyncio.sleep(_POLL_INTERVAL)

    async def _update(self, candidates: Mapping[str, Collection[str]], users: Collection[str]) -> None:
        """Look up and apply memberships. Only these users can lose one, and a missing group keeps its members."""
        try:
            found = await _look_up(candidates, users)
            if missing := candidates.keys() - found.keys():
                log.warning("NSS does not know the group %s; its last members are kept", ", ".join(sorted(missing)))
            self._follow_config()
            controller = self._engine.current()
            members = dict(controller.config.unix_members)
            for name in found:
                others = set(members.get(name, ())).difference(users, candidates[name])
                members[name] = tuple(sorted({*others, *found[name]}))
            controller.set_unix_members(members)
            self._config = controller.config
        except Exception as error:  # no failure here may stop the daemon or end the leader's term
            log.warning("Cannot look up UNIX groups, so their last known members are kept: %s", error)
            self._refresh_at = min(self._refresh_at, time.monotonic() + RETRY_INTERVAL)


async def _look_up(candidates: Mapping[str, Collection[str]], users: Collection[str]) -> UnixMembers:
    process = await asyncio.create_subprocess_exec(*LOOKUP_COMMAND, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    try:
        question = json.dumps([candidates, list(users)]).encode()
        output, errors = await asyncio.wait_for(process.communicate(question), LOOKUP_TIMEOUT)
    except TimeoutError:
        raise XceError(f"NSS gave no answer in {LOOKUP_TIMEOUT:g} s") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, TimeoutError):
                process.kill()
                await asyncio.wait_for(process.wait(), 1)
    if process.returncode:
        raise XceError(errors.decode(errors="replace").strip().rpartition("\n")[2] or f"code {process.returncode}")
    # The journal stores UTF-8, and a name that is not could never be a job's user.
    return {name: tuple(filter(str.isprintable, members)) for name, members in json.loads(output).items()}
