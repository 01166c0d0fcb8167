"""The simulator's commands."""

import getpass
import sys
from pathlib import Path

from cyclopts import App

from xce.model.config import Config
from xce.sim.configs import load_config, on_one_pool
from xce.sim.virtual import VirtualCluster

_SHELL_SLOTS = 8

sim = App(name="sim", help="Try jobs and policies on virtual hosts and time.")


@sim.command
def shell(*, config: Path | None = None) -> None:
    """Type bsub, bjobs and the rest at a virtual cluster, or pipe in a script. 'help' lists the commands.

    Parameters
    ----------
    config
        The cluster's configuration. Default: one host with 8 slots.
    """
    from xce.sim.shell import Shell
    from xce.sim.terminal import run_script, run_terminal

    def read(path: str | None) -> Config:
        nonlocal config
        found = load_config(path or config)
        config = Path(path) if path else config
        return found if found.hosts else on_one_pool(found, _SHELL_SLOTS)

    opened = Shell(VirtualCluster(read(None)), user=getpass.getuser(), read_config=read)
    (run_terminal if sys.stdin.isatty() else run_script)(opened)
