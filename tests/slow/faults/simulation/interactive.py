"""Interactive jobs that echo their input. The relay, the stream protocol and the shepherd's `ClientLink` are real."""

import asyncio
import re
import signal
from contextlib import suppress

from tests.slow.faults.simulation import host
from tests.slow.faults.simulation.users import connect
from xce.client import FAILED, wire
from xce.protocol.resumable import INPUT, MORE, OUT, RECEIVED, RESUMABLE, Stream
from xce.server.clients.connection import ConnectionClosed
from xce.worker.shepherd.client_link import ClientLink

_TICK = 0.5  # seconds between two pieces of input, or two tries to connect
_FROM_DAEMON = wire.OUT + wire.ERR + wire.READ + wire.EXIT + wire.ERROR + wire.RETRY + wire.RESUME_POINT
_FROM_DAEMON += wire.ATTACH + wire.RELEASE + RECEIVED + MORE


class _Socket:
    """A `Connection` as the non-blocking socket that a `Stream` wants."""

    def __init__(self, connection):
        self.connection, self._data = connection, None

    async def wait(self):
        """Returns whether it is readable."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_TICK * 4):
                try:
                    self._data = await self.connection.read()
                except ConnectionClosed:
                    self._data = b""
        return self._data is not None

    def recv(self, _):
        data, self._data = self._data, None
        return data

    def send(self, data, _):
        if not self.connection._transport.is_closing():
            self.connection._transport.write(data)
        return len(data)

    def setblocking(self, _):
        pass

    def close(self):
        self.connection.close()


class Echo(host.Execution):
    """A job that copies its input to its output, and then exits. It goes on while it is suspended."""

    def __init__(self, process, attempt, job):
        super().__init__(process, attempt, job)
        process.shepherd.must_exit = True
        relay = process.machine.spawn("relay")
        relay.start(self._relay(relay, ClientLink(attempt)))

    def signal(self, number):
        if number not in (signal.SIGCONT, signal.SIGSTOP):
            self._exit(number)

    async def _relay(self, relay, link):
        has_ended = False
        while not (self.empty or link.gone or (has_ended and link.is_delivered)):
            if not link.stream.socket:
                await asyncio.sleep(_TICK)
                if connection := connect(relay):
                    link.connect(_Socket(connection))
            elif await link.stream.socket.wait():
                for kind, payload in link.receive():
                    if kind == INPUT:
                        has_ended = not payload
                        link.stream.put(OUT, payload)
                link.flush()
        link.stream.detach()
        if link.gone:
            self.process.shepherd.connection.client_gone = link.gone
            self.process.wake()
        else:
            self._exit(self._code << 8)


class Session:
    """One `bsub -I`, which types for some seconds. Some are killed meanwhile."""

    def __init__(self, world, users, name):
        self._world, self._users, self._name, random = world, users, name, world.random
        self._code = random.choice([0, 3])
        self._pieces = [random.randbytes(random.randint(1, 300)) for _ in range(random.randint(1, 30))]
        self._stream, self._echoed, self._said, self._resume_point = Stream(), b"", b"", ""
        machine = random.choice([each for each in world.machines if each.name in ("h1", "h2")])
        self._process = machine.spawn("user")
        self._is_over = False
        users.at_work += 1
        self._process.start(self._run())
        if random.random() < 0.25:
            world.loop.call_later(random.uniform(0, 10), self._die)

    def _die(self):
        if not self._is_over:
            self._world.note(f"The client of {self._name} is killed")
            self._world.checks.without_client.add(self._name)
            self._process.kill()
            self._end(None)

    async def _type(self):
        for piece in (*self._pieces, b""):
            self._stream.put(INPUT, piece)
            self._stream.flush()
            await asyncio.sleep(_TICK)

    async def _run(self):
        self._process.start(self._type())
        code = None
        while code is None:
            if connection := connect(self._process):
                with suppress(ConnectionClosed):
                    code = await self._call(connection)
                self._stream.detach()
                connection.close()
            await asyncio.sleep(_TICK)
        self._end(code)

    async def _call(self, connection):
        words = ["-I", "-J", self._name, "sleep", "0", str(self._code)]
        terminals = f"0{wire.CAN_RESUME}{self._resume_point}0"
        fields = [wire.VERSION.decode(), "bsub", self._name, "/", "18", terminals, str(len(words)), *words]
        connection.post(wire.CALL, "\0".join(fields).encode())
        is_attached = False
        while True:
            kind, payload = await connection.receive(_FROM_DAEMON)
            if kind in (wire.EXIT, wire.RETRY, wire.ERROR):
                self._said += payload * (kind == wire.ERROR)
                if kind == wire.ERROR and not wire.is_without_leader(payload.decode()):
                    return FAILED
                return int(payload) if kind == wire.EXIT else None
            if kind in (wire.ATTACH, wire.RELEASE):
                if is_attached := kind == wire.ATTACH:
                    self._world.checks.require(payload.endswith(RESUMABLE), "stream differs", "it is not resumable")
                    self._stream.attach(_Socket(connection))
            elif is_attached:
                if self._stream.take(kind, payload):
                    self._echoed += payload
            elif kind == wire.RESUME_POINT:
                self._resume_point = payload.decode().partition(" ")[2]
            elif kind == wire.READ:
                connection.post(wire.ERROR, b"No such file")
            else:
                self._said += payload
                if found := re.match(rb"Job <(\d+)>", payload):
                    self._world.checks.acknowledged[self._name] = int(found[1])
            self._stream.flush()

    def _end(self, code):
        self._is_over = True
        self._users.at_work -= 1
        typed, require = b"".join(self._pieces), self._world.checks.require
        self._world.note(f"bsub -I of {self._name} exits with {code}, with {len(self._echoed)} of {len(typed)} bytes")
        require(typed.startswith(self._echoed), "stream differs", f"{self._name} got bytes that it did not type")
        # Whether XCE was right to end or forget the job is judged with the other outcomes.
        if wire.REVOKED.encode() in self._said or b"not recorded" in self._said:  # perhaps after an earlier try was
            self._world.checks.without_client.add(self._name)
        elif code is not None and not re.search(rb"<<TERM_|no longer knows|not submitted", self._said):
            require(self._echoed == typed, "stream differs", f"{self._name} lost output: {self._said}")
            require(code == self._code, "wrong outcome", f"bsub of {self._name} exits with {code}: {self._said}")


def execution(process, attempt, job):
    return (Echo if job.spec.program.interactive else host.Execution)(process, attempt, job)
