"""`xce web` and `xce metrics`, which need the `web` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from json import dumps
from pathlib import Path

from xce.api.connection import Connection
from xce.model.errors import XceError


def web(*, port: int | None = None, token_file: Path | None = None, allow_actions: bool = False) -> None:
    """Serve a dashboard on this machine's loopback address, until Ctrl-C.

    Parameters
    ----------
    port
        Default: 8765, or any free one if that is taken.
    token_file
        Keep the access token in this file, created if missing, so that the address survives a restart.
    allow_actions
        Add buttons that kill, stop, resume and rerun your own jobs, and apply advice. Without it, pages only read.
    """
    with _extra("web"):
        from xce.web.server import serve

    serve(port, token_file, allow_actions)


def metrics(*, json: bool = False) -> None:
    """Print the cluster's metrics in Prometheus's text format, as the dashboard serves them.

    Parameters
    ----------
    json
        Print a list of samples, each with its name, labels and value.
    """
    with _extra("metrics"):
        from xce.web.metrics import Metrics

    found = Metrics(Connection(may_start=False))
    print(dumps(found.samples()) + "\n" if json else found.text(), end="")


@contextmanager
def _extra(command: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        raise XceError(
            f"'xce {command}' needs {missing}, which comes with the extra xce[web]. "
            "In XCE's folder, run: pip install '.[web]'"
        ) from None
