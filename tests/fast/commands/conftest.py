"""A terminal in front of the real controller, on virtual hosts and time."""

import shlex
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from xce.client.esub import HookRunner
from xce.commands import registry
from xce.commands.effects import (
    Attach,
    Call,
    Err,
    EstimateStarts,
    ListHooks,
    NotExecutable,
    Out,
    Peek,
    Read,
    ReadFiles,
    ReadStatistics,
    Reconfigure,
    RunHooks,
    Wait,
)
from xce.config import read_config
from xce.explain.estimates import estimate_starts
from xce.model.selection import JobRef
from xce.server.clients.hooks import decode_answer, encode_effect
from xce.sim.virtual import VirtualCluster

CONFIG = b"""
[cluster]
name = "demo"
admins = ["root"]

[score]
perf = 0
load = 0
mem = 0

[resources]
cs = { type = "boolean" }
lic = { type = "number", shared = 4 }

[hosts.h1]
slots = 4
mem = "16G"
resources = { cs = true }

[hosts.h2]
slots = 4
mem = "64G"
gpus = 2

[queues.normal]
default = true

[queues.short]
priority = 50

[limits.few]
slots = 2
projects = ["small"]
"""


class Reply(NamedTuple):
    out: str
    err: str
    code: int

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]


class Terminal:
    def __init__(self):
        self.cluster = VirtualCluster(read_config(CONFIG, "xce.toml"))
        self.files = {}
        self.effects = []
        self.while_waiting = []  # what the world does at each Wait

    def __call__(self, line, stdin="", user="ann", **facts):
        command, *words = shlex.split(line) if isinstance(line, str) else line
        steps = registry.run(
            Call(command, words, user, "login", "/home/ann", conf_dir="/conf", **facts), self.cluster.controller
        )
        self.effects, answer = [], None
        self.hooks = HookRunner(lambda text: self.effects.append(Err(text.decode())))
        try:
            while True:
                self.effects.append(steps.send(answer))
                answer = self._answer(self.effects[-1], stdin)
        except StopIteration as end:
            out, err = ("".join(e.text for e in self.effects if isinstance(e, kind)) for kind in (Out, Err))
            return Reply(out, err, end.value)

    def _answer(self, effect, stdin):
        match effect:
            case Read(None, limit):
                return stdin.encode()[:limit]
            case Read(path, limit):
                data = self.files.get(path, "No such file or directory")
                return data if isinstance(data, str) else type(data)(data[:limit])
            case ReadFiles(paths, limit):
                return [self._answer(Read(path, limit), stdin) for path in paths]
            case ListHooks() | RunHooks():
                return decode_answer(effect, *self.hooks.answer(*encode_effect(effect)))
            case EstimateStarts():
                return estimate_starts(self.cluster.controller, effect)
            case Wait() | Attach():
                self.while_waiting.pop(0)()
            case _:
                assert isinstance(effect, Out | Err | Peek | Reconfigure | ReadStatistics)
        return None

    def configure(self, more):
        self.cluster.controller.reconfigure(read_config(CONFIG + more.encode(), "xce.toml"))

    def set(self, **settings):
        """Change keys of [cluster]."""
        self.cluster.controller.reconfigure(replace(self.cluster.controller.config, **settings))

    def save(self, path, text, *, executable=True):
        self.files[path] = text.encode() if executable else NotExecutable(text.encode())

    def submit(self, *lines, **facts):
        for line in lines:
            reply = self(f"bsub {line}", **facts)
            assert reply.code == 0, reply.err

    def start(self, *lines, **facts):
        self.submit(*lines, **facts)
        self.cluster.session()

    def finish(self, ref, code=0):
        self.cluster.finish(JobRef.parse(str(ref)), code)

    def spec(self, job_id):
        return self.cluster.controller.find(JobRef(job_id))[-1].spec

    def state(self, ref):
        return self(f"bjobs -noheader -o stat {ref}").out.strip()


@pytest.fixture
def sh():
    return Terminal()
