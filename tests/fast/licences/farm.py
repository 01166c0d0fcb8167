"""A virtual cluster whose licence is polled, and lmstat's text for tests to feed it."""

import shutil
from functools import partial
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace

from tests.fast.core.scheduler.site import config_of, hosts
from tests.fast.explain.desk import Desk
from xce.core import Controller
from xce.server.licences.lmstat import read_lmstat

LICENCE = '[resources]\nsim = { flexlm = { command = "lmutil lmstat -a", feature = "sim", interval = "60s" } }\n'
TWO_HOSTS = LICENCE + hosts(8, 8)
HEADING = """License server status: 27000@lic1
lic1: license server UP (MASTER) v11.16
Vendor daemon status (on lic1):
  acmed: UP v11.16
"""


def checkout(user, host, handle, tokens=1, ending=""):
    count = f", {tokens} licenses" * (tokens > 1)
    return f"    {user} {host} /dev/tty (v2.0) (lic1/27000 {handle}), start Fri 10/20 9:05{count}{ending}\n"


def usage(issued, in_use, *lines, vendor="acmed"):
    totals = f"Users of sim:  (Total of {issued} licenses issued;  Total of {in_use} licenses in use)\n"
    return f'{totals}  "sim" v2.0, vendor: {vendor}\n  floating license\n{"".join(lines)}'


def lmstat(issued, in_use, *lines):
    return HEADING + usage(issued, in_use, *lines)


class Farm(Desk):
    def __init__(self, toml=TWO_HOSTS, **options):
        with patch("xce.sim.virtual.Controller", partial(Controller, polls_licences=True)):
            super().__init__(toml, **options)

    def poll(self, text, began=None):
        if began is None:
            began = self.cluster.now + 0.25
            self.cluster.move_to(began + 0.25)
        self.controller.report_licence("sim", read_lmstat(text, ["sim"])["sim"], began)
        self.cluster.catch_up()

    def take(self, tokens=1, options="", user="ann"):
        return self.start(f"{options} -R 'rusage[sim={tokens}]'", user=user)

    def split(self):
        """In use, reserved, others and free."""
        (status,) = self.controller.licences()
        return status.in_use, status.reserved, status.others, status.free

    def reload(self, toml):
        self.toml = toml
        self.controller.reconfigure(replace(config_of(toml), admins=self.controller.config.admins))

    def restarted(self):
        return Farm(self.toml, now=self.cluster.now, snapshot=self.controller.snapshot(), history=self.cluster.history)


def stand_in(folder, tokens):
    """Copy the example's licence server, and return its folder of programs and that of its state."""
    programs, state = folder / "bin", folder / "licence-server"
    shutil.copytree(Path(__file__).parents[3] / "examples/chip-site/bin", programs)
    state.mkdir()
    (state / "features").write_text(f"sim {tokens}\nlint 1\n")
    return programs, state
