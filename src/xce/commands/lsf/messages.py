"""bpost, bread and bstatus: messages that are attached to a job."""

from xce.commands import values
from xce.commands.command import Command, CommandContext, stream
from xce.commands.effects import Steps
from xce.commands.lsf.output import text
from xce.commands.parsing import Option
from xce.commands.selectors import cleaned_test
from xce.model.errors import NoSuchJob, XceError
from xce.model.job import Job, Message
from xce.model.selection import JobRef
from xce.util.text import one_line, to_label

_JOB = "ID | ID[INDEX]"
_NO_FILES = "-a: XCE keeps no attached files. Put the file on a shared file system, and post its path with -d"


def messages_block(job: Job) -> str:
    """The part of `bjobs -l` that lists a job's messages."""
    if not job.messages:
        return ""
    header = " MSG_ID FROM       POST_TIME      MESSAGE                             ATTACHMENT"
    rows = ((message.index, *_cells(message), "N") for message in job.messages)
    return "\n EXTERNAL MESSAGES:\n" + "".join(text.table(header, " {:<6} {:<10} {:<14} {:<35} {}", rows))


def _cells(message: Message) -> tuple[str, str, str]:
    return message.user, text.short_time(message.time), one_line(message.text)


def _job_and_index(context: CommandContext) -> tuple[JobRef, int]:
    if context.has("-a"):
        raise XceError(_NO_FILES)
    if len(context.operands) != 1:
        raise XceError("Give one job ID")
    try:
        index = values.integer(context.values.get("-i", "0"), 10**9, minimum=0)
    except XceError as error:
        raise XceError(f"-i: {error}") from None
    ref = JobRef.parse(context.operands[0])
    if cleaned_test(context)(ref):
        raise NoSuchJob(f"Job <{ref}>: No matching job found")
    return ref, index


def _bpost(context: CommandContext) -> Steps:
    ref, index = _job_and_index(context)
    if not context.has("-d"):
        raise XceError("The message must be specified with -d")
    try:
        context.cluster.post(context.call.user, ref, index, to_label(context.values["-d"]))
    except XceError as error:
        raise type(error)(f"Job <{ref}>: {error}") from None
    yield from ()
    return 0


def _posted(context: CommandContext) -> list[tuple[str, Message]]:
    """Return the label and the requested message of each record that has that message."""
    ref, index = _job_and_index(context)
    jobs = context.cluster.find(ref)
    if not jobs:
        raise NoSuchJob(f"Job <{ref}>: No matching job found")
    found = [(job.label, message) for job in jobs for message in job.messages if message.index == index]
    if not found:
        raise XceError(f"Job <{ref}>: No message has been posted with index {index}")
    return found


def _bread(context: CommandContext) -> Steps:
    rows = ((label, message.index, *_cells(message)) for label, message in _posted(context))
    header = "JOBID      MSG_ID FROM       POST_TIME      DESCRIPTION"
    yield from stream(text.table(header, "{:<10} {:<6} {:<10} {:<14} {}", rows))
    return 0


def _bstatus(context: CommandContext) -> Steps:
    if context.has("-d"):
        return (yield from _bpost(context))
    rows = ((label, *_cells(message)) for label, message in _posted(context))
    yield from stream(text.table("JOBID      FROM       UPDATE_TIME    STATUS", "{:<10} {:<10} {:<14} {}", rows))
    return 0


_INDEX = Option("-i", "INDEX", "the message's index, from 0 to 127; 0 by default")
_FILE = Option("-a", "FILE", "not supported: XCE keeps no attached files")

MESSAGES = (
    Command(
        "bpost",
        _JOB,
        "Post a message to a job of yours. It replaces the one with the same index.",
        _bpost,
        (Option("-d", "TEXT", "the message, of at most 512 characters"), _INDEX, _FILE),
    ),
    Command(
        "bread",
        _JOB,
        "Print a message that bpost has posted to a job.",
        _bread,
        (_INDEX, Option("-w", "", "accepted: a message is never truncated"), _FILE),
    ),
    Command(
        "bstatus",
        _JOB,
        "Print or set a job's external status, which is its message 0.",
        _bstatus,
        (Option("-d", "TEXT", "set the status"),),
    ),
)
