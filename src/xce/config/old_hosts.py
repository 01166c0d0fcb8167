"""Finds what a job needs that a host of XCE 0.1.0 would silently ignore. Such a job waits for an upgraded host."""

import re
from operator import attrgetter

from xce.config.resolver import JobPolicy
from xce.config.schema import Config
from xce.model.spec import ATTRIBUTES, Program, Request

OLD_RELEASE = "XCE 0.1.0"

NEW_OPTIONS = {
    "core_limit": "-C",
    "data_limit": "-D",
    "file_limit": "-F",
    "stack_limit": "-S",
    "swap_limit": "-v",
    "process_limit": "-p",
    "thread_limit": "-T",
    "user_limits": "-ul",
    "login_environment": "-L without the submitter's variables",
    "mail_report": "-N without a report in the output file",
    "echo_output": "-tty",
    "argument_text": "shell syntax in a script's arguments",
    "wait_for_background": "waiting for background commands",
    "input_copy": "-is",
    "file_copies": "-f",
    "container": "containers",
}
"""The fields of `Program` that an old host ignores, as users know them."""

_values = attrgetter(*NEW_OPTIONS)
_DEFAULTS = tuple(ATTRIBUTES[name].default for name in NEW_OPTIONS)
_NEW_PATTERN = re.compile(rb"%(JG|EJ|EI|[UPGH])")
_NEW_CLUSTER_KEYS = ("confine_jobs", "job_shell", "strict_lsf")


def new_option(program: Program) -> str:
    """The first of a job's own options that an old host would ignore, for `Request.new_option`. Empty if none."""
    if (values := _values(program)) != _DEFAULTS:
        options = zip(NEW_OPTIONS.values(), values, _DEFAULTS, strict=True)
        return next(option for option, value, default in options if value != default)
    cwd, outdir = program.cwd, program.outdir
    if (cwd or outdir) and (found := _NEW_PATTERN.search(cwd or b"") or _NEW_PATTERN.search(outdir or b"")):
        return f"{found[0].decode()} in a directory's name"
    return "a relative -outdir with -cwd" if cwd and outdir and not outdir.startswith(b"/") else ""


def why_not_on_old_host(config: Config, request: Request) -> str:
    """The pending reason that keeps a job off the old hosts. Empty if they can run it."""
    needed = request.new_option or _new_setting(config, request)
    return needed and f"waiting for an upgrade: {OLD_RELEASE} does not support {needed}"


def _new_setting(config: Config, request: Request) -> str:
    if key := next((key for key in _NEW_CLUSTER_KEYS if getattr(config, key)), None):
        return f"the cluster's {key}"
    if request.queue not in config.queues:
        return ""
    policy = JobPolicy(config.queues[request.queue], config.applications.get(request.application))
    if policy.hooks:
        return f"the {policy.hooks[0].name} of {policy.hooks[0].source}"
    settings = ((name, each.source) for name, each in policy.start_defaults.items() if name in NEW_OPTIONS)
    return next((f"the {name.replace('_', ' ')} of {source}" for name, source in settings), "")
