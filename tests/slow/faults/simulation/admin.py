"""An administrator, who adds and revokes hosts and changes the configuration while things break."""

import asyncio
import json

from tests.slow.faults.simulation.users import ask
from xce.client import wire
from xce.cluster.leader.membership import Members, config_text

LICENCES = 2
_FOUNDERS = ("h1", "c3")  # which stay, so that every job has a host


def draw_configuration(random, slots=None, licences=LICENCES):
    return f"""
[cluster]
root_jobs = true
picker = "{random.choice(["fcfs", "fairshare"])}"
{random.choice(["", "", 'keep_history = "1m"'])}
[resources]
lic.shared = {licences}
[queues.normal]
preempts = ["low"]
[queues.low]
priority = 10
when_preempted = "requeue"
{f"[hosts.h1]{chr(10)}slots = {slots}" if slots else ""}
"""


class Administrator:
    """It does one thing at a time, and repeats each until it has a definite answer."""

    def __init__(self, world, users):
        self._world, self._checks, self._random, self._users = world, world.checks, world.random, users
        self._is_cluster = len(world.machines) > 1
        self._head = world.machines[0]
        self._process, self._turn = self._head.spawn("administrator"), asyncio.Lock()
        self._joined = []
        self._text, self._edits = None, 0

    def act(self):
        actions = [self._reconfigure, *[self._add_host, self._add_host, self._revoke_host] * self._is_cluster]
        self._users.at_work += 1
        self._process.start(self._in_turn(self._random.choice(actions)))

    async def _in_turn(self, action):
        async with self._turn:
            await action()
        self._users.at_work -= 1

    async def _request(self, name, *answers, **arguments):
        """Returns the answer: "null" for success, or an error that contains one of `answers`."""
        payload = json.dumps({"name": name, "arguments": arguments}).encode()
        while True:
            reply = await ask(self._process, wire.REQUEST, payload)
            self._world.note(f"{name} {arguments}: {reply and reply.replace(str(self._world.folder), '')}")
            if reply == "null" or (reply and any(each in reply for each in answers)):
                return reply
            await asyncio.sleep(2)

    async def _add_host(self):
        name = f"h{len(self._world.machines) + 1}"
        machine = self._world.add_node(name, ("host",))
        self._world.down_until[machine, "agent"] = self._world.loop.now + self._random.choice([0, 0, 5])
        await self._request("add_host", host=name, token=name, roles=["host"])
        self._joined.append(name)

    async def _revoke_host(self):
        staying = (*_FOUNDERS, *self._checks.revoked_hosts)
        if names := [each.name for each in self._world.machines if each.name not in staying]:
            self._checks.revoked_hosts.add(name := self._random.choice(names))
            await self._request("revoke_host", "has no host", host=name)

    async def _reconfigure(self):
        random = self._random
        self._edits += 1
        slots = None if self._is_cluster else random.choice([None, 2])
        text = f"# Edit {self._edits}\n" + draw_configuration(random, slots, random.randint(1, LICENCES))
        if self._is_cluster and random.random() < 0.3:  # a private daemon would not start with it
            await self._reload(text + "[queues.low]\n", "not valid TOML")
        await self._reload(text, "edited on c3 or h1")
        self._text = text

    async def _reload(self, text, answer):
        (self._head.folder / "xce.toml").write_text(text)
        await self._request("reload", answer)

    def unfinished(self):
        """The hosts that were added, and cannot be given jobs yet."""
        engine = self._checks.leader()
        names = [name for name in self._joined if engine and name not in self._checks.revoked_hosts]
        return [f"{name}: {why}" for name in names if (why := engine._hosts.unavailable_reason(name))]

    def check_the_end(self):
        engine, require = self._checks.leader(), self._checks.require
        if self._text and self._is_cluster:
            require(config_text(engine.journal) == self._text.encode(), "change lost", "the configuration")
        if self._text:
            picker = engine.controller.config.picker
            require(f'"{picker}"' in self._text, "change lost", f"the picker is {picker}")
        for name in self._checks.revoked_hosts:
            require(name not in Members(engine.journal, "sim").by_name, "change lost", f"{name} is still a member")
        self._checks.raise_first()
