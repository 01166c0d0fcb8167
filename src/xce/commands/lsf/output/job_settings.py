"""Formats what queues and application profiles set for jobs, for bqueues -l, bapp -l and bjobs -l."""

from typing import Any

from xce.commands.lsf.output.formats import Size
from xce.config.resolver import LIMITS, Level, Resolver
from xce.config.schema import Config, Queue
from xce.model.hooks import Hook
from xce.model.job import WAITING, Job
from xce.model.spec import JobSpec
from xce.util.text import one_line

_CONTROLS = ("suspend", "resume", "terminate")
_SHOWN = (*LIMITS, "run_estimate", "tasks", "rerunnable")


def limit_blocks(level: Level, config: Config) -> list[str]:
    """The DEFAULT LIMITS and MAXIMUM LIMITS of a queue or a profile."""
    lines = []
    for title, kind in (("DEFAULT", "default"), ("MAXIMUM", "max")):
        limits = {name: getattr(level, f"{kind}_{name}") for name in LIMITS}
        shown = {name.replace("_", "").upper(): _text(name, n, config) for name, n in limits.items() if n is not None}
        tasks = [level.min_tasks or 1, level.default_tasks or level.min_tasks or 1, level.max_tasks or "-"]
        if kind == "max" and tasks != [1, 1, "-"]:
            shown["TASKLIMIT"] = " ".join(map(str, tasks[2:] if tasks[:2] == [1, 1] else tasks))
        lines += [f"\n{title} LIMITS:\n", *(f" {name}\n {value}\n" for name, value in shown.items())] if shown else []
    return lines


def hook_settings(level: Level) -> dict[str, str]:
    """A queue's or a profile's commands and its rerun setting, under LSF's names. Those that are not set are empty."""
    settings = {name.upper(): getattr(level, name) for name in ("job_starter", "pre_exec", "post_exec")}
    controls = {action.upper(): getattr(level, f"{action}_control") for action in _CONTROLS}
    if isinstance(level, Queue):
        settings["JOB_CONTROLS"] = " ".join(f"{action}[{how}]" for action, how in controls.items() if how)
        settings["TERMINATE_WHEN"] = " ".join(level.terminate_when).upper()
    else:
        settings |= {f"{action}_CONTROL": how for action, how in controls.items()}
    settings["RERUNNABLE"] = {True: "yes", False: "no", None: ""}[level.rerunnable]
    return {name: one_line(value or "") for name, value in settings.items()}


def resolved(job: Job, resolver: Resolver) -> tuple[JobSpec, tuple[Hook, ...]]:
    """The spec and the hooks that the job started with or, while it waits, would start with now."""
    if job.state in WAITING or job.spec.sweep:
        return resolver.at_start(job.spec), resolver.hooks(job.spec)
    return job.spec, job.run.hooks if job.run else ()


def sources_block(spec: JobSpec, hooks: tuple[Hook, ...], resolver: Resolver, config: Config) -> str:
    """Where each of a resolved job's settings came from. Empty if all are its own."""
    sources, request = spec.sources(), spec.request
    names = dict.fromkeys([*_SHOWN, *sources])
    rows = [
        (name, _text(name, value, config), sources.get(name, ""))
        for name in names
        if (value := spec.value_of(name)) is not None
    ]
    of_queue, of_profile = config.site_requirements(request)
    requirements = {
        "": " ".join(request.requirements),
        f"application profile {request.application}": of_profile,
        f"queue {request.queue}": of_queue,
    }
    rows += [("requirement", text, source) for source, text in requirements.items() if text]
    if codes := resolver.requeue_codes(spec):
        rows.append(("requeue_exit_codes", *codes))
    rows += [(hook.name, hook.command, hook.source) for hook in hooks]
    if not any(source for _, _, source in rows):
        return ""
    lines = (f" {name}: {one_line(value)} (from {source or 'the job'})\n" for name, value, source in rows)
    return "\n SETTINGS AND THEIR SOURCES:\n" + "".join(lines)


def _text(name: str, value: Any, config: Config) -> str:
    if name in ("run_limit", "cpu_limit", "run_estimate"):
        return f"{value / 60:.1f} min"
    if name in LIMITS:
        return Size(value, gap=" ").shown(config)
    if name == "tasks":
        return "-".join(map(str, dict.fromkeys(value)))
    return ("no", "yes")[value] if isinstance(value, bool) else str(value)
