"""`xce config check`: check a configuration and its server_dir, without putting it in force."""

import sys
from pathlib import Path

from xce.admin.doctor.machine import check_hooks
from xce.cli.check import head, load_config
from xce.client import wire
from xce.client.command import Command
from xce.cluster.admin.local_node import find_node
from xce.config.source import MAX_BYTES, Source
from xce.model.errors import XceError
from xce.server.process.home import Home


def check(file: Path | None = None, /) -> int:
    """Check a configuration, and its server_dir on this machine. The exit code is 1 if either is wrong.

    Parameters
    ----------
    file
        The file to check. Default: the one that 'xce config reload' would read.
    """
    node = None if file else find_node(None)
    if node:  # only the leader knows the members that the file may name
        if Command("badmin", ["ckconfig"]).run():
            return 1
        if not node.config_file.exists():
            raise XceError("Only a controller has xce.toml. Check this node's server_dir with 'xce doctor'")
        keys = Source(head(node.config_file, MAX_BYTES), str(node.config_file)).tables().get("cluster", {})
        folder, methods = keys.get("server_dir"), keys.get("esub_method", ())
        findings = list(check_hooks(folder, [methods] if isinstance(methods, str) else methods, is_shared=True))
    else:
        home = Home(Path(wire.private_home()))
        path = file or home.config_file(home.last_options())
        config = load_config(path)
        print(f"{path}: OK" if path else "There is no configuration file: this machine, one queue")
        findings = list(check_hooks(config.server_dir, config.esub_method, is_shared=False)) if config else []
    for finding in findings:
        if finding.status == "ok":
            print(finding.detail)
        else:
            label = "Error" if finding.status == "fail" else "Warning"
            print(f"{label}: {finding.detail}. Fix: {finding.fix}", file=sys.stderr)
    return int(any(finding.status == "fail" for finding in findings))
