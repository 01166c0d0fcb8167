"""bapp: the application profiles, and the tasks of their jobs."""

from collections.abc import Mapping

from xce.commands.command import Command, CommandContext
from xce.commands.effects import Err, Steps
from xce.commands.lsf.output import text
from xce.commands.lsf.output.cluster_fields import tasks_in
from xce.commands.lsf.output.job_settings import hook_settings, limit_blocks
from xce.commands.lsf.output.tables import WIDE, print_table
from xce.commands.parsing import Option
from xce.config.schema import Application, Config, queue_exit_values
from xce.model.job import STARTED, WAITING, State

_NAME_WIDTH = 20


def _bapp(context: CommandContext) -> Steps:
    config = context.cluster.config
    profiles = [config.known_application(name) for name in dict.fromkeys(context.operands or config.applications)]
    if not profiles:
        yield Err("No application profiles found.\n")
        return 0
    tasks = context.cluster.applications()
    if context.has("-l"):
        return (yield from print_table(context, (_in_full(p, tasks.get(p.name, {}), config) for p in profiles)))
    cut = None if context.has("-w") else _NAME_WIDTH
    columns = (WAITING | STARTED, WAITING, {State.RUN}, {State.SSUSP, State.USUSP})
    rows = ((p.name[:cut], *(tasks_in(tasks.get(p.name, {}), *states) for states in columns)) for p in profiles)
    layout = f"{{:<{_NAME_WIDTH}}}" + " {:>8}" * 4
    header = layout.format("APPLICATION_NAME", "NJOBS", "PEND", "RUN", "SUSP")
    return (yield from print_table(context, text.table(header, layout, rows)))


def _in_full(profile: Application, tasks: Mapping[State, int], config: Config) -> str:
    default = "  This is the default application profile." * (profile.name == config.default_application)
    lines = [f"\nAPPLICATION NAME: {profile.name}\n -- {profile.description or 'No description provided.'}{default}\n"]
    layout, columns = " {:>8}" * 6, (WAITING | STARTED, WAITING, {State.RUN}, {State.SSUSP}, {State.USUSP}, ())
    header = layout.format("NJOBS", "PEND", "RUN", "SSUSP", "USUSP", "RSV")
    lines += ["\nSTATISTICS:\n", *text.table(header, layout, [[tasks_in(tasks, *states) for states in columns]])]
    lines += ["\nPARAMETERS:\n", *limit_blocks(profile, config), "\n"]
    settings = {
        "RUNTIME": profile.run_estimate and f"{profile.run_estimate / 60:.1f} min",
        "RES_REQ": profile.requirement,
        "REQUEUE_EXIT_VALUES": queue_exit_values(profile),
        "MAX_JOB_REQUEUE": None if profile.max_requeues is None else str(profile.max_requeues),
        **hook_settings(profile),
    }
    return "".join([*lines, *(f"{name}:  {value}\n" for name, value in settings.items() if value)])


BAPP = Command(
    "bapp",
    "[PROFILE]...",
    "List application profiles and the tasks of their jobs.",
    _bapp,
    (WIDE, Option("-l", "", "with limits and commands")),
)
