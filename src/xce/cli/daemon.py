"""`xce up`, `down`, `status`, `env` and `config`: start, stop and inspect the cluster."""

import os
import shlex
import shutil
import sys
from json import dumps
from pathlib import Path
from typing import Any

from cyclopts import App

from xce.client import connect, wire
from xce.client.requests import request
from xce.client.site import bypass_warning
from xce.client.start import start
from xce.client.stop import stop
from xce.model.errors import XceError

_HOSTS_SHOWN = 8

config = App(name="config", help="Check or reload the configuration, or preview a change to it.")
config.command("xce.cli.config_check:check", name="check", help="Check the configuration and the site's hooks.")
config.command("xce.cli.sim:preview", name="preview", help="Show what a new configuration would do to recent jobs.")


def up(*, config: Path | None = None, slots: int | None = None, reset: bool = False) -> None:
    """Start your private cluster. Without flags, it starts as it last did.

    Parameters
    ----------
    config
        The configuration file. Default: xce.toml in XCE_HOME, if there is one.
    slots
        The number of slots on this machine. Default: one for each core.
    reset
        Forget the flags of the last start.
    """
    if slots is not None and slots < 1:
        raise XceError("--slots must be at least 1")
    if site := wire.site_socket():
        raise XceError(f"Your commands go to the cluster at {site}. For a private one, set XCE_HOME and not XCE_SERVER")
    given = {"config": config and os.path.abspath(config.expanduser()), "slots": slots}
    wanted = {flag: value for flag, value in given.items() if value is not None}
    explicit = bool(wanted) or reset
    home = wire.private_home()
    running = wire.connect_private(home)
    daemon = request("options", running or start(home, dumps(wanted) if explicit else None))
    flags = " ".join(f"--{flag} {shlex.quote(str(value))}" for flag, value in daemon["options"].items())
    if explicit and daemon["options"] != wanted:
        running_with = f" with {flags}" if flags else ""
        raise XceError(
            f"The cluster is already up{running_with}. Run 'xce down', which keeps jobs, and then this again"
        )
    print(f"XCE is {'already up' if running else 'up'}{f' with {flags}' if flags else ''} (pid {daemon['pid']})")


def down(*, kill: bool = False) -> None:
    """Stop the daemon. Running jobs continue, and pending ones are kept for the next start.

    Parameters
    ----------
    kill
        End every running and waiting job first.
    """
    channel = wire.connect_if_running()
    if channel is None and kill and Path(wire.private_home(), wire.JOURNAL_NAME).exists():
        channel = connect()  # jobs outlive the daemon
    if channel is None:
        print("XCE is not running")
        return
    if left := stop(channel, kill=kill):
        jobs = "job continues" if left == 1 else "jobs continue"
        print(f"XCE is down. {left} running {jobs}; 'xce down --kill' ends jobs")
    else:
        print("XCE is down")


def status(*, json: bool = False) -> int:
    """Show whether the cluster is up, with its hosts and job counts. The exit code is 1 if it is down.

    Parameters
    ----------
    json
        Print one JSON object.
    """
    if not json and (warning := bypass_warning()):
        print(f"xce: {warning}", file=sys.stderr)
    channel = wire.connect_if_running()
    if channel is None:
        home = wire.private_home()
        print(dumps({"running": False, "pid": None, "home": home}) if json else f"XCE is not running in {home}")
        return 1
    facts = request("status", channel)
    print(dumps(facts) if json else _describe(facts))
    return 0


def _describe(facts: dict[str, Any]) -> str:
    hosts = facts["hosts"]
    names = [host["name"] for host in hosts[:_HOSTS_SHOWN]]
    more = f" and {len(hosts) - len(names)} more" if len(hosts) > len(names) else ""
    free = sum(host["free_slots"] for host in hosts if host["status"] == "ok")
    rows = {
        "Problem": facts["problem"],
        "Home": facts["home"],
        "Config": facts["config"] or "none (this machine, one queue)",
        "Leader": facts.get("leader"),
        "Tracking": "tracking" in facts and (facts["tracking"] or "no launcher is connected"),
        "Hosts": ", ".join(names) + more,
        "Slots": f"{free} free of {sum(host['slots'] for host in hosts)}",
        "Jobs": ", ".join(f"{count} {state}" for state, count in facts["jobs"].items() if count) or "none unfinished",
    }
    title = f"XCE {facts['version']} is up: cluster {facts['cluster']}, pid {facts['pid']}"
    shown = [*rows.items(), *(("Note", note) for note in facts.get("notes", ()))]
    return "\n".join([title, *(f"{label + ':':<10}{value}" for label, value in shown if value)])


@config.command
def reload() -> None:
    """Read the configuration file again. If it is wrong, nothing changes."""
    print(request("reload") or "The configuration is reloaded")


def env(*, json: bool = False) -> None:
    """Print the environment variables that LSF's clients need, for eval "$(xce env)".

    Parameters
    ----------
    json
        Print one JSON object.
    """
    variables = request("environment")
    if json:
        print(dumps(variables))
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")
        beside = Path(sys.argv[0]).absolute().with_name("bsub")
        if beside.exists() and shutil.which("bsub") != str(beside):
            print(f'export PATH={shlex.quote(str(beside.parent))}:"$PATH"')
