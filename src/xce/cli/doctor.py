"""`xce doctor`: health checks of this machine and its cluster."""

import textwrap
from collections.abc import Iterator
from json import dumps
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from xce.admin.doctor.machine import Finding, check_private
from xce.client import wire
from xce.cluster.admin.local_node import find_node
from xce.model.errors import XceError
from xce.server.process.home import Home

_INDENT = " " * 21


def doctor(*, json: bool = False, folder: Annotated[Path | None, Parameter(name="--dir")] = None) -> int:
    """Check this machine and its cluster, and say how to fix any problems. The exit code is 1 if a check fails.

    Parameters
    ----------
    json
        Print one JSON list.
    folder
        The folder of this machine's node. Default: the cluster that your commands go to.
    """
    findings = []
    for finding in _findings(folder):
        findings.append(finding)
        if not json:
            detail = textwrap.indent(finding.detail, _INDENT).lstrip()
            fix = f"\n{_INDENT}Fix: {finding.fix}" if finding.fix else ""
            print(f"{finding.status:<6}{finding.check:<15}{detail}{fix}", flush=True)
    if json:
        print(dumps(msgspec.to_builtins(findings)))
    return int(any(finding.status == "fail" for finding in findings))


def _findings(folder: Path | None) -> Iterator[Finding]:
    try:
        if node := find_node(folder):
            from xce.admin.doctor.node import check_node  # a private cluster may lack the libraries

            yield from check_node(node)
        else:
            yield from check_private(Home(Path(wire.private_home())))
    except ModuleNotFoundError as error:
        yield Finding("version", "fail", f"A cluster needs {error.name}", "Install XCE with pip install '.[cluster]'")
    except (XceError, wire.ClientError, OSError) as error:
        yield Finding("folder", "fail", str(error), "Correct that, and run 'xce doctor' again")
