"""Starts and stops a node: through systemd if the machine has it, and otherwise as a detached process."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from xce.client.stop import is_running
from xce.cluster.admin.local_node import command_for, lock_holder, require_owner
from xce.cluster.admin.nats import binary
from xce.cluster.admin.plan import Plan
from xce.cluster.node import DEFAULT_FOLDER, Node
from xce.model.errors import XceError
from xce.util.system import write_atomic

UNIT = "xce.service"
LOG_NAME = "node.log"
SYSTEM_UNITS = Path("/etc/systemd/system")
_SYSTEMD_MARK = Path("/run/systemd/system")
_TIMEOUT = 60


def is_managed(node: Node) -> bool:
    """Whether systemd runs the node. Only the node in the default folder is installed as a service."""
    return node.folder == DEFAULT_FOLDER and _SYSTEMD_MARK.is_dir()


def log_of(node: Node) -> str:
    return f"'journalctl -u {UNIT}'" if is_managed(node) else str(node.folder / LOG_NAME)


def unit(node: Node, nats_server: str | None) -> str:
    command = " ".join(_quoted(word).replace("$", "$$") for word in _command(node))
    environment = f"Environment={_quoted(f'{binary.VARIABLE}={nats_server}')}\n" if nats_server else ""
    return f"""\
[Unit]
Description=XCE batch scheduler, node of the cluster {node.settings.cluster}
Wants=network-online.target
After=network-online.target remote-fs.target nss-user-lookup.target time-sync.target

[Service]
ExecStart={command}
{environment}Restart=always
RestartSec=2
# Jobs outlive the service, and one that runs out of memory does not take it along.
KillMode=process
OOMPolicy=continue
# Under cgroup v2 jobs run in a scope of their own, xce-jobs-*.scope. Otherwise their groups are made below this one.
Delegate=yes
DelegateSubgroup=xce-service
TasksMax=infinity
LimitMEMLOCK=infinity

[Install]
WantedBy=multi-user.target
"""


def install(node: Node) -> None:
    text = os.fsencode(unit(node, binary.find()[0] if "server" in node.roles else None))
    write_atomic(node.folder / UNIT, text, 0o644)
    if is_managed(node):
        write_atomic(SYSTEM_UNITS / UNIT, text, 0o644)
        _systemctl("daemon-reload")
        _systemctl("enable", UNIT)


def start(node: Node) -> bool:
    """Start the node, and return whether it was not already running."""
    require_owner(node)
    if lock_holder(node.lock) is not None:
        return False
    _require_free_ports(node)
    process = None
    if is_managed(node):
        _systemctl("start", UNIT)
    else:
        log = os.open(node.folder / LOG_NAME, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        with open(log, "ab") as output:
            process = subprocess.Popen(
                _command(node), stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd="/", start_new_session=True
            )
    deadline = time.monotonic() + _TIMEOUT
    while not _has_started(node):
        if time.monotonic() > deadline or (process and process.poll() is not None):
            raise XceError(f"The node did not start. See {log_of(node)}")
        time.sleep(0.05)
    return True


def _require_free_ports(node: Node) -> None:
    """Check that the server's ports are free, or the program that holds one would be mistaken for the server."""
    servers = Plan.read(node.folder).servers
    if node.name not in servers or lock_holder(node.folder / "server.lock") is not None:  # it is still exiting
        return
    own = servers[node.name]
    for address in (own.listener, own.route.listener) if len(servers) > 1 else (own.listener,):
        try:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            socket.create_server((address.host, address.port), family=family).close()
        except OSError as error:
            raise XceError(
                f"The NATS server of {node.name} cannot listen at {address}: {os.strerror(error.errno or 0)}. "
                f"Stop what holds the port, such as nats-server.service, and run '{command_for(node, 'cluster start')}'"
            ) from None


def _has_started(node: Node) -> bool:
    """Whether the node runs. It reads the pid before testing the lock, which could make a starting node fail."""
    pid = node.lock.read_bytes().strip() if node.lock.exists() else b""
    return pid.isdigit() and is_running(int(pid)) and lock_holder(node.lock) is not None


def stop(node: Node) -> bool:
    """Stop the node, and return whether it was running. Its jobs keep running."""
    require_owner(node)
    pid = lock_holder(node.lock)
    if is_managed(node) and (SYSTEM_UNITS / UNIT).exists():
        _systemctl("stop", UNIT)
    if running := lock_holder(node.lock):
        os.kill(running, signal.SIGTERM)
    deadline = time.monotonic() + _TIMEOUT
    while lock_holder(node.lock) is not None:
        if time.monotonic() > deadline:
            raise XceError(f"The node (pid {pid}) has not stopped after {_TIMEOUT} s. See {log_of(node)}")
        time.sleep(0.02)
    return pid is not None


def _command(node: Node) -> list[str]:
    return [sys.executable, "-P", "-X", "utf8", "-m", "xce.cluster", str(node.folder)]


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%") + '"'


def _systemctl(*argv: str) -> None:
    result = subprocess.run(["systemctl", *argv], capture_output=True, text=True, check=False)
    if result.returncode:
        raise XceError(f"'systemctl {' '.join(argv)}' failed: {result.stderr.strip()}")
