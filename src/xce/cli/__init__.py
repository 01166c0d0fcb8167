"""The `xce` command."""

import os
import sys
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from xce.client.command import PIPE_CLOSED
from xce.client.wire import ClientError
from xce.model.errors import XceError

# A command's module is imported when the command is used. Each returns its exit code, or None for 0.
COMMANDS = {
    "up": "xce.cli.cluster:up",
    "down": "xce.cli.cluster:down",
    "status": "xce.cli.cluster:status",
    "config": "xce.cli.cluster:config",
    "env": "xce.cli.cluster:env",
}

FAILED = 1
MISUSED = 2


def main() -> None:
    app = App(
        name="xce",
        help="A batch scheduler that runs LSF scripts and explains itself. Submit jobs with bsub.",
        version=lambda: f"xce {version('xce')}",
        default_parameter=Parameter(negative=()),
        result_action="return_int_as_exit_code_else_zero",
    )
    for name, target in COMMANDS.items():
        app.command(target, name=name)
    sys.exit(_run(app))


def _run(app: App) -> int:
    try:
        code: int = app(print_error=False, exit_on_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        return _complain(error, MISUSED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would complain as it flushes on the way out
        return PIPE_CLOSED
    except (XceError, ClientError, OSError) as error:
        return _complain(error, FAILED)
    return code


def _complain(error: Exception, code: int) -> int:
    print(f"xce: {error}", file=sys.stderr)
    return code
