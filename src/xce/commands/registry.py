"""The table of commands, and `run`, the entry point for all of them."""

import re

from xce.commands.command import FAILURE, CommandContext, error_message
from xce.commands.effects import Call, Err, Steps
from xce.commands.help import help_text
from xce.commands.lsf.advance_reservations import ADVANCE_RESERVATIONS
from xce.commands.lsf.bacct import BACCT
from xce.commands.lsf.badmin import ADMIN
from xce.commands.lsf.bapp import BAPP
from xce.commands.lsf.bhist import BHIST
from xce.commands.lsf.bhosts import BHOSTS
from xce.commands.lsf.bjobs import BJOBS
from xce.commands.lsf.blstat import BLSTAT
from xce.commands.lsf.bqueues import BQUEUES
from xce.commands.lsf.bsub import BSUB
from xce.commands.lsf.busers_blimits import BLIMITS, BUSERS
from xce.commands.lsf.bwait_bpeek import BWAIT_BPEEK
from xce.commands.lsf.groups import GROUPS
from xce.commands.lsf.job_control import JOB_CONTROL
from xce.commands.lsf.job_groups import JOB_GROUPS
from xce.commands.lsf.ls_commands import LS_COMMANDS, product
from xce.commands.lsf.messages import MESSAGES
from xce.commands.parsing import clip, parse_argv
from xce.config.schema import Config
from xce.model.errors import NoSuchQueue, XceError
from xce.protocol.cluster import Cluster
from xce.util.text import listed, suggestion

NOT_FOUND = 127
_QUEUES_LISTED = 30

COMMANDS = {
    c.name: c
    for c in (
        BSUB,
        BJOBS,
        *JOB_CONTROL,
        *BWAIT_BPEEK,
        *MESSAGES,
        BHIST,
        BACCT,
        BHOSTS,
        BQUEUES,
        BAPP,
        BUSERS,
        BLIMITS,
        BLSTAT,
        *GROUPS,
        *JOB_GROUPS,
        *ADMIN,
        *ADVANCE_RESERVATIONS,
        *LS_COMMANDS,
    )
}


def run(call: Call, cluster: Cluster) -> Steps:
    """Run a command. An `XceError` becomes a message on stderr and LSF's exit code."""
    command = COMMANDS.get(call.command)
    if command is None:
        yield Err(f"{clip(call.command)}: No such command{suggestion(call.command, COMMANDS)}\n")
        return NOT_FOUND
    try:
        context = CommandContext(call, cluster, *parse_argv(call.argv, command.table, mixed=command.mixed))
        if context.has("-h", "-V"):
            yield Err(help_text(command) if context.has("-h") else product() + "\n")
            return 0
        if any(context.operands) and not command.operands:  # lsf_exporter gives lsid an empty word
            raise XceError(f"{clip(context.operands[0])}: {command.name} takes only options; see {command.name} -h")
        return (yield from command.run(context))
    except XceError as error:
        yield Err(error_message(str(error), command.error_suffix) + "\n", error)
        if isinstance(error, NoSuchQueue):
            yield Err(_queue_advice(error.name, cluster.config, call.config_file))
        return FAILURE


def _queue_advice(name: str, config: Config, config_file: str | None) -> str:
    """List the existing queues and, on a private cluster, say how to add the missing one."""
    names = list(config.queues)
    shown = names if len(names) <= _QUEUES_LISTED else [*names[:_QUEUES_LISTED], "others: see bqueues"]
    advice = f"The only queue is {names[0]}.\n" if len(names) == 1 else f"The queues are {listed(shown)}.\n"
    if config_file and re.fullmatch(r"\w[\w-]{0,99}", name, re.ASCII):
        # A file that declares any queue has no implied one.
        keep = f", and [queues.{names[0]}] if it is not there," if len(names) == 1 else ""
        advice += f"To add it, put the line [queues.{name}]{keep} in {config_file}, and run 'xce config reload'.\n"
    return advice
