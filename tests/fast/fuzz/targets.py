"""Each target takes any bytes. It may refuse them, and must neither raise anything else nor hang."""

import json
import os
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest.mock import AsyncMock, patch

from tests.fast.fuzz.samples import SWEEP
from tests.slow.faults.simulation.users import connect
from tests.slow.faults.simulation.world import simulated
from xce.client import wire
from xce.commands.submit.script import check_script
from xce.config import read_config
from xce.core import Controller
from xce.model.dependency import dependency_text, parse_dependency
from xce.model.errors import XceError
from xce.model.spec import JobSpec, Program, Request
from xce.protocol.requests import REQUESTS
from xce.resreq import ResreqError, canonical, parse
from xce.server.rpc.dispatch import HANDLERS
from xce.sim.readers import read_workload

_CLUSTER = """
[resources]
lic.shared = 3
rack.type = "string"
big.type = "boolean"
[hosts."h[1-2]"]
slots = 4
gpus = 2
sockets = 2
resources = { rack = "r1", big = true }
"""


@cache
def _controller():
    return Controller(read_config(_CLUSTER.encode(), "xce.toml"), None, 0)


def _judge(spec):
    """As far as a submission goes, and on to placing it on the idle cluster."""
    controller = _controller()
    with suppress(XceError):
        controller.check(spec)
        controller.inspector.never(controller._admission.completed(spec).request)


def requirement(data):
    text = data.decode(errors="replace")
    with suppress(ResreqError):
        parse(text)
        printed = canonical(parse(text))
        try:
            assert canonical(parse(printed)) == printed
        except ResreqError as error:
            raise AssertionError(f"{printed!r} does not read back") from error
    _judge(JobSpec(Request("ann", requirements=(text,)), Program(b"true")))


def directive(data):
    with suppress(XceError):
        _judge(check_script(data, user="ann").spec)


def dependency(data):
    try:
        condition = parse_dependency(os.fsdecode(data))
    except XceError:
        return
    dependency_text(condition)


def configuration(data):
    with suppress(XceError):
        config = read_config(data, "xce.toml")
        if len(config.hosts) < 20:
            Controller(config, None, 0).hosts()


def log(data):
    with tempfile.NamedTemporaryFile() as file, suppress(XceError):
        file.write(data)
        file.flush()
        read_workload(Path(file.name))


@contextmanager
def daemon():
    """Yields the target `socket`. The daemon is a simulated one, so no word of the input can run as a command."""
    no_fork = patch("xce.server.clients.command_runner.estimate_starts", AsyncMock(return_value={}))
    with simulated(0) as world, no_fork:
        world.build_one_machine("[cluster]\nroot_jobs = true\n" + _CLUSTER)
        world.run_for(1)
        world.checks.leader().dispatching = False
        left_out = {
            kind: HANDLERS.pop(kind)
            for kind in (REQUESTS[name].arguments for name in ("why", "trace", "shares", "down"))
        }  # they fork, or end it

        def socket(data):
            user = world.machines[0].spawn("user")
            user.call_later(0, lambda: connect(user)._transport.write(_framed(data)))
            user.call_later(0.5, user.kill)
            world.run_for(1)

        try:
            for words in (b"bsub true", b"bsub -H -J a[1-9] true", b"bsub true", b"bkill 3"):
                socket(b"$" + words)
            socket(json.dumps({"name": "sweep_submit", "arguments": {"sweep": SWEEP}}).encode())
            yield socket
        finally:
            HANDLERS.update(left_out)


def _framed(data):
    """Mutations would hardly ever keep a frame's length right. `$` begins a command line, and `{` a request."""
    if data.startswith(b"$"):
        command, *words = data[1:].split(b" ")
        head = [wire.VERSION, command, os.urandom(8).hex().encode(), b"/", b"18", b"01", b"%d" % len(words)]
        return wire.frame(wire.CALL, b"\0".join([*head, *words])) + wire.frame(wire.ERROR, b"No such file")
    if data.startswith(b"{"):
        return wire.frame(wire.REQUEST, data)
    return wire.frame(data[1:2], data[2:]) if data.startswith(b"+") else data


PLAIN = {each.__name__: each for each in (requirement, directive, dependency, configuration, log)}
