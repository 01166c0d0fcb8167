"""Every command, and the one way in."""

from xce.lsf.admin import ADMIN
from xce.lsf.bacct import BACCT
from xce.lsf.base import BASE, product
from xce.lsf.bhist import BHIST
from xce.lsf.bjobs import BJOBS
from xce.lsf.bsub import BSUB
from xce.lsf.command import FAILURE, Asked, closed
from xce.lsf.effects import Call, Err, Steps
from xce.lsf.jobcontrol import JOB_CONTROL
from xce.lsf.status import STATUS
from xce.lsf.watching import WATCHING
from xce.lsf.words import clip, read_words
from xce.model.cluster import Cluster
from xce.model.errors import XceError
from xce.text import suggestion

NOT_FOUND = 127

COMMANDS = {c.name: c for c in (BSUB, BJOBS, *JOB_CONTROL, *WATCHING, BHIST, BACCT, *STATUS, *ADMIN, *BASE)}


def run(call: Call, cluster: Cluster) -> Steps:
    """Run a command. Whatever is refused becomes a message on stderr and LSF's exit code."""
    command = COMMANDS.get(call.command)
    if command is None:
        yield Err(f"{clip(call.command)}: No such command{suggestion(call.command, COMMANDS)}\n")
        return NOT_FOUND
    try:
        asked = Asked(call, cluster, *read_words(call.words, command.table, mixed=command.mixed))
        if asked.has("-h", "-V"):
            yield Err(command.help() if asked.has("-h") else product() + "\n")
            return 0
        if asked.operands and not command.operands:
            raise XceError(f"{clip(asked.operands[0])}: {command.name} takes only options; see {command.name} -h")
        return (yield from command.act(asked))
    except XceError as error:
        yield Err(closed(str(error), command.refusal) + "\n", error)
        return FAILURE
