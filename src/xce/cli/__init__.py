"""The `xce` command."""

import gc
import os
import sys

from cyclopts import App, CycloptsError, Parameter

from xce.client import site
from xce.client.command import PIPE_CLOSED, open_standard_streams
from xce.client.wire import ClientError
from xce.model.errors import XceError
from xce.util.version import __version__

# A command's module is imported only when it is used, so its summary is here. Each returns an exit code or None.
COMMANDS = {
    "up": ("xce.cli.daemon:up", "Start your private cluster."),
    "down": ("xce.cli.daemon:down", "Stop the daemon. Running jobs continue, and pending ones are kept."),
    "status": ("xce.cli.daemon:status", "Show whether the cluster is up, with its hosts and job counts."),
    "map": ("xce.cli.map.command:map_", "Run a command on each of many items, as one job."),
    "owner": ("xce.cli.owner:owner", "Show the hosts that their owners are using, or claim yours."),
    "program": ("xce.cli.owner:program", "Show or change the programs that hosts advertise to sweeps."),
    "why": ("xce.cli.explain:why", "Say why a job waits and what would start it, or how it ended."),
    "rerun": ("xce.cli.rerun:rerun", "Run what failed again, with more memory or time if it ran out."),
    "trace": ("xce.cli.explain:trace", "Record the scheduler's decisions, and show them step by step."),
    "shares": ("xce.cli.explain:shares", "Show who is ahead under fair share, and why."),
    "web": ("xce.cli.web:web", "Serve a live dashboard of jobs, queues and hosts to your browser."),
    "report": ("xce.cli.report:report", "Summarise resource usage in a period, and unused reservations."),
    "export": ("xce.cli.export:export", "Print the history of jobs for other programs."),
    "metrics": ("xce.cli.web:metrics", "Print the cluster's metrics for Prometheus."),
    "config": ("xce.cli.daemon:config", "Check or reload the configuration, or preview a change to it."),
    "resreq": ("xce.cli.check:resreq", "Show how a requirement string is read, and what it reserves."),
    "check": ("xce.cli.check:check", "Show how a job script is read, without submitting it."),
    "import-lsf": ("xce.cli.import_lsf:import_lsf", "Generate an xce.toml from an LSF site's configuration files."),
    "env": ("xce.cli.daemon:env", "Print the environment variables that LSF's clients need."),
    "cluster": ("xce.cli.cluster:cluster", "Create a shared cluster, and add or remove its hosts."),
    "join": ("xce.cli.cluster:join", "Make this machine a node of a cluster, and start it."),
    "doctor": ("xce.cli.doctor:doctor", "Check this machine and its cluster, and say how to fix any problems."),
    "backup": ("xce.cli.backup:backup", "Copy the journal to a file."),
    "restore": ("xce.cli.backup:restore", "Restore the journal from a backup."),
    "sim": ("xce.cli.sim:sim", "Simulate jobs and policies on virtual hosts and time."),
    "completion": ("xce.cli.completion:completion", "Print a tab completion script for your shell."),
}

FAILED = 1
USAGE_ERROR = 2

_OBJECTS_PER_COLLECTION = 200_000


def main() -> None:
    open_standard_streams()
    if sys.argv[1:2] == ["sim"]:  # only there, since other commands hand their environment on to jobs
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread for each core, and none would be used
        gc.set_threshold(_OBJECTS_PER_COLLECTION)  # imports and replays make many objects, and few cycles
    sys.exit(_run(make_app()))


def make_app() -> App:
    app = App(
        name="xce",
        help="A batch scheduler that runs LSF scripts and explains itself. Submit jobs with bsub.",
        version=f"xce {__version__}",
        default_parameter=Parameter(negative=()),
        result_action="return_int_as_exit_code_else_zero",
    )
    for place, (name, (target, summary)) in enumerate(COMMANDS.items()):
        app.command(target, name=name, help=summary, sort_key=place)
    return app


def _argv() -> list[str]:
    if sys.argv[1:2] != ["map"]:
        return sys.argv[1:]
    from xce.cli.map.arguments import normalize_argv

    return ["map", *normalize_argv(sys.argv[2:])]


def _run(app: App) -> int:
    try:
        if sys.argv[1:2] in (["up"], ["map"]) and not {"-h", "--help"}.intersection(sys.argv[2:3]):
            site.before_submitting("xce")
        code: int = app(_argv(), print_error=False, exit_on_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        return _print_error(error, USAGE_ERROR)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would complain as it flushes on the way out
        return PIPE_CLOSED
    except (XceError, ClientError, OSError) as error:
        return _print_error(error, FAILED)
    return code


def _print_error(error: Exception, code: int) -> int:
    text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    print(f"xce: {text}", file=sys.stderr)
    return code
