"""`xce owner` and `xce program`: hosts' owner policies, and the programs that hosts advertise."""

import os
import shlex
import time
from collections.abc import Sequence
from json import dumps
from typing import Annotated, Literal

import msgspec
from cyclopts import Parameter

from xce.cli.map.command import seconds_in
from xce.client.requests import request
from xce.model.errors import XceError
from xce.model.sweep import Offer
from xce.util.text import columns

_Hosts = Annotated[list[str] | None, Parameter(alias="-m", consume_multiple=False, json_list=False)]
_JOBS = {"run": "go on", "keep_off": "are kept off", "suspend": "are suspended", "evict": "are evicted"}


def owner(
    say: Literal["busy", "auto"] | None = None,
    /,
    *,
    duration: Annotated[str | None, Parameter(name="--for")] = None,
    host: _Hosts = None,
    json: bool = False,
) -> None:
    """Show the hosts that their owners are using, or claim yours.

    Parameters
    ----------
    say
        'busy' claims the host. 'auto' leaves it to its policy again.
    duration
        How long it stays busy, such as 2h. Default: until 'auto'.
    host
        A host or host group. Default: this machine.
    json
        Print a JSON list.
    """
    if (duration and say != "busy") or (host and not say):
        raise XceError("--for goes with 'busy', and --host with 'busy' or 'auto'")
    hosts = request("owner", say=say or "", hosts=host or [], seconds=seconds_in(duration) if duration else 0)
    if json:
        print(dumps(hosts))
    elif not hosts:
        print("No host has an owner's policy, and none is busy.")
    else:
        _print_rows([(each["host"], _describe_state(each["busy"], each["until"], each["jobs"])) for each in hosts])


def _describe_state(busy: str | None, until: float | None, jobs: str) -> str:
    end = time.strftime(" until %a %H:%M", time.localtime(until)) if until else ""
    return f"busy{end}: {busy}; ordinary jobs {_JOBS[jobs]}" if busy else "idle"


def program(
    action: Literal["offer", "withdraw"] | None = None,
    name: str = "",
    /,
    *command: str,
    requirement: Annotated[str, Parameter(alias="-R", show_default=False)] = "",
    host: _Hosts = None,
    json: bool = False,
) -> None:
    """Show the programs that hosts advertise to sweeps, or change them: `xce program offer fold -- /opt/fold --gpu`.

    Parameters
    ----------
    action
        'offer' adds or updates a program, and 'withdraw' takes it back.
    name
        What sweeps call it, with xce map --program.
    command
        The words that run it on this host. A sweep's arguments follow them. Default: its name.
    requirement
        What one run of it needs, as with bsub -R.
    host
        A host or host group. Default: this machine.
    json
        Print a JSON list.
    """
    if bool(action) != bool(name) or (action != "offer" and (command or requirement)) or (host and not action):
        raise XceError("Usage: xce program [offer NAME [-R NEEDS] [-- COMMAND] | withdraw NAME] [--host HOST]")
    offer = Offer(tuple(map(os.fsencode, command or [name])), requirement) if action == "offer" else None
    offers = request("program", name=name, hosts=host or [], offer=msgspec.to_builtins(offer))
    offers = sorted((each for each in offers if name in ("", each["program"])), key=lambda each: each["program"])
    if json:
        print(dumps(offers))
    elif not offers:
        print(f"No host advertises {name or 'a program'}.")
    else:
        rows = [(each["program"], each["host"], each["needs"] or "-", shlex.join(each["command"])) for each in offers]
        _print_rows([("PROGRAM", "HOST", "NEEDS", "COMMAND"), *rows])


def _print_rows(rows: Sequence[tuple[str, ...]]) -> None:
    for line in columns(rows, indent=""):
        print(line.encode(errors="backslashreplace").decode())
