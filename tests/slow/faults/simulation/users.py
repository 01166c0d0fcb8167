"""Users at the daemon's socket, who type real commands."""

import asyncio
import json
import os
import re
from collections import deque
from functools import partial

import msgspec

from xce.client import wire
from xce.model.sweep import Piece
from xce.protocol.sweeps import SweepSubmission
from xce.server.clients.connection import Connection, ConnectionClosed


class _Pipe(asyncio.Transport):
    """One direction of a connection."""

    def __init__(self, writer, reader, protocol):
        super().__init__()
        self._reader, self._protocol, self._is_closing = reader, protocol, False
        self._in_flight = deque()
        writer.open_files.append(self)

    def write(self, data):
        self._deliver(self._protocol.data_received, bytes(data))

    def _deliver(self, callback, argument):
        """Keep the order of a stream, which the loop alone does not when a frozen reader is frozen again."""
        self._in_flight.append(partial(callback, argument))
        self._reader.call_later(0, lambda: self._in_flight.popleft()())

    def close(self):
        if not self._is_closing:
            self._is_closing = True
            self._deliver(self._protocol.connection_lost, None)

    abort = close

    def is_closing(self):
        return self._is_closing

    def resume_reading(self):
        pass


class Users:
    def __init__(self, world):
        self._world, self._checks, self._random = world, world.checks, world.random
        self._count = 0
        self.at_work = 0

    def act(self):
        random, ids = self._random, list(self._checks.acknowledged.values())
        self._count += 1
        if ids and random.random() < 0.25:
            verb, job_id = random.choice(["bkill", "bstop", "bresume", "brequeue", "btop"]), random.choice(ids[-4:])
            {"bkill": self._checks.killed, "brequeue": self._checks.requeued}.get(verb, set()).add(job_id)
            self.type(verb, *["-a"] * (verb == "brequeue"), str(job_id))
        elif random.random() < 0.08:
            self._submit_sweep(f"j{self._count}")
        else:
            self._submit(f"j{self._count}", ids)

    def _submit(self, name, ids):
        random = self._random
        words = ["-J", name + random.choice(["", "", "", "", "[1-3]", "[1-3]%1"])]
        for share, option in (
            (0.4, ["-r"]),
            (0.2, ["-R", "rusage[lic=1]"]),
            (0.15, ["-n", "2"]),
            (0.2, ["-q", "low"]),
            (0.15 * bool(ids), ["-w", f"ended({random.choice(ids or [0])})"]),
        ):
            words += option * (random.random() < share)
        seconds = random.choice(["0", "0.5", "0.5", "2", "6", "25"] if "[" not in words[1] else ["0", "1"])
        self.type("bsub", *words, "sleep", seconds, random.choice("0003"), name=name)

    def _submit_sweep(self, name):
        sweep = SweepSubmission((b"sleep", b"0.3", b"0"), b"/", b"", name=name, pieces=(Piece(6, start=1),))
        message = {"name": "sweep_submit", "arguments": {"sweep": msgspec.to_builtins(sweep), "key": name}}
        self._begin(f"xce map {name}", wire.REQUEST, json.dumps(message).encode(), name)

    def type(self, command, *words, name=None):
        fields = [wire.VERSION.decode(), command, name or "key", "/", "18", "00", str(len(words)), *words, f"N={name}"]
        self._begin(" ".join([command, *words]), wire.CALL, "\0".join(fields).encode(), name)

    def _begin(self, line, kind, payload, name):
        hosts = [each for each in self._world.machines if each.name.startswith("h")]
        machine = self._random.choice([each for each in hosts if each.name not in self._checks.revoked_hosts])
        self.at_work += 1
        user = machine.spawn("user")
        user.start(self._converse(user, line, kind, payload, name))

    async def _converse(self, user, line, kind, payload, name):
        """A submission is repeated, with its key, until it is answered."""
        while (reply := await ask(user, kind, payload)) is None and name:
            await asyncio.sleep(2)
        self._world.note(f"{line}: {reply and reply.strip().replace(str(self._world.folder), '')}")
        if name and (found := re.match(r"(?:Job <)?(\d+)(>|$)", reply)):
            self._checks.acknowledged[name] = int(found[1])
        self.at_work -= 1


def connect(user):
    listener = user.machine.listeners.get(user.machine.folder / wire.SOCKET_NAME)
    if listener is None or listener.is_closed or listener.protocol_factory is None:
        return None
    daemon, ours, theirs = listener.owner, Connection(lambda _: None), listener.protocol_factory()
    theirs.uid = os.geteuid()
    daemon.call_later(0, theirs.connection_made, _Pipe(daemon, user, ours))
    ours.connection_made(_Pipe(user, daemon, theirs))
    return ours


async def ask(user, kind, payload):
    if (ours := connect(user)) is None:
        return None
    ours.post(kind, payload)
    said = b""
    try:
        while True:
            kind, text = await ours.receive(wire.OUT + wire.ERR + wire.READ + wire.EXIT + wire.REPLY + wire.ERROR)
            if kind == wire.READ:
                ours.post(wire.ERROR, b"No such file")
            elif kind in wire.OUT + wire.ERR:
                said += text
            else:
                return (said if kind == wire.EXIT else text).decode()
    except ConnectionClosed:
        return None
    finally:
        ours.close()
