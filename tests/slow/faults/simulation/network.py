"""NATS, at its worst: it loses, repeats and delays messages, and JetStream's requests and answers too."""

import asyncio
from collections import defaultdict
from contextvars import copy_context
from random import Random
from types import SimpleNamespace

from nats.js.errors import APIError

from tests.slow.faults.simulation.kernel import here

_NO_MESSAGE, _NO_STREAM, _WRONG_SEQUENCE = 10037, 10059, 10071


class Network:
    def __init__(self, world):
        self._loop, self._random = world.loop, Random(world.random.random())
        self.loss = self.repeats = self.lateness = 0.0  # each a share of the messages
        self.election_until = 0.0  # JetStream answers nothing, and plain messages flow
        self.listeners = defaultdict(dict)  # by subject and process
        self.streams = Streams()

    def delays(self, machine):
        """Of each copy that gets through between this machine and NATS."""
        random = self._random.random
        if self._loop.now < machine.cut_off_until or random() < self.loss:
            return []
        copies = 2 if random() < self.repeats else 1
        return [8 * random() if random() < self.lateness else 0.002 for _ in range(copies)]

    def publish(self, sender, subject, payload):
        for delay in self.delays(sender.machine):
            self._loop.call_later(delay, self._route, subject, payload, context=sender.machine.world.outside)

    def _route(self, subject, payload):
        for pattern in (subject, subject.rpartition(".")[0] + ".*"):
            for process in self.listeners[pattern]:
                for delay in self.delays(process.machine) if process.is_alive else ():
                    process.call_later(delay, self._deliver, process, pattern, subject, payload)

    def _deliver(self, process, pattern, subject, payload):
        if listener := self.listeners[pattern].get(process):
            listener(subject, payload)

    def ask(self, process, request):
        answer, context = self._loop.create_future(), copy_context()

        def serve():
            if self._loop.now < self.election_until:
                return
            try:
                result = (answer.set_result, request())
            except APIError as error:
                result = (answer.set_exception, error)
            for delay in self.delays(process.machine):
                self._loop.call_later(delay, lambda: answer.done() or result[0](result[1]), context=context)

        for delay in self.delays(process.machine):
            self._loop.call_later(delay, serve, context=process.machine.world.outside)
        return answer


class Bus:
    """Stands for `xce.cluster.transport.bus.Bus`, and for the client and the JetStream context behind it."""

    problem = None

    def __init__(self, node, *_):
        self.node, self.client, self.streams = node, self, self
        self._network = here().machine.world.network

    def listen(self, subject, listener):
        self._network.listeners[subject][here()] = listener

    def send(self, subject, payload):
        here().machine.world.may_crash("before a message")
        self._network.publish(here(), subject, payload)

    def expect_answer(self, timeout):
        pass

    def change_server(self):
        pass

    def note_answer(self):
        pass

    async def run(self):
        await asyncio.Future()

    def __getattr__(self, name):
        method = getattr(self._network.streams, name)
        return lambda *args, **options: self._network.ask(here(), lambda: method(*args, **options))


class Streams:
    """The part of JetStream that XCE uses. What it has acknowledged, it keeps."""

    def __init__(self):
        self._streams = {}

    def _named(self, name):
        if name not in self._streams:
            raise APIError(err_code=_NO_STREAM)
        return self._streams[name]

    def add_stream(self, config):
        self._streams.setdefault(config.name, SimpleNamespace(config=config, messages={}, last=0, size=0, seen={}))

    def delete_stream(self, name):
        self._named(name)
        del self._streams[name]

    def purge_stream(self, name, seq):
        stream = self._named(name)
        for number in [number for number in stream.messages if number < seq]:
            stream.size -= len(stream.messages.pop(number).data)

    def stream_info(self, name):
        stream = self._named(name)
        first, count = next(iter(stream.messages), 0), len(stream.messages)
        state = SimpleNamespace(first_seq=first, last_seq=stream.last, messages=count, bytes=stream.size)
        return SimpleNamespace(config=stream.config, state=state)

    def get_msg(self, name, seq, subject):
        messages = self._named(name).messages
        found = messages.get(seq) or next((m for m in reversed(messages.values()) if m.subject == subject), None)
        if found is None:
            raise APIError(err_code=_NO_MESSAGE)
        return found

    def publish(self, subject, data, headers):
        stream = self._named(next((name for name, s in self._streams.items() if subject in s.config.subjects), None))
        identity = headers["Nats-Msg-Id"]
        if identity not in stream.seen:
            if int(headers["Nats-Expected-Last-Sequence"]) != stream.last:
                raise APIError(err_code=_WRONG_SEQUENCE)
            stream.last, stream.size = stream.last + 1, stream.size + len(data)
            stream.seen[identity] = stream.messages[stream.last] = SimpleNamespace(
                seq=stream.last, subject=subject, data=data
            )
            if stream.config.max_msgs > 0:
                self.purge_stream(stream.config.name, stream.last + 1 - stream.config.max_msgs)
        return stream.seen[identity]
