"""The server role: runs nats-server, and keeps its users in step with the cluster's members."""

import logging
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from xce.cluster.admin.local_node import ask
from xce.cluster.admin.nats import binary, config
from xce.cluster.admin.nats.full_disk import FullDiskWatcher
from xce.cluster.admin.plan import Member, Plan
from xce.cluster.enrolment.listener import EnrolmentPort
from xce.cluster.node import Node
from xce.model.errors import XceError
from xce.util.parent_death import signal_when_parent_dies
from xce.util.system import write_atomic

log = logging.getLogger("xce")

CONFIG_FILE = "nats.conf"
ROUTE_ERROR_FILE = "route-error"  # the latest failure of a connection between servers, written when it happened
_MEMBERS_FILE = "nats-members.json"
_POLL_INTERVAL = 2
_TIMEOUT = 10
# Only a hint, for a disk that was full too briefly to be seen so.
# Match only the store's own log lines: those about a connection may quote what a client sent.
_NO_ROOM = re.compile(rb"[^A-Z]*\[(ERR|WRN)\] (Filestore|JetStream|RAFT).*(no space left|quota exceeded)")
_ROUTE_ERROR = re.compile(rb"[^A-Z]*\[ERR\] (\S+) - rid:\d+ - (TLS route handshake error: .*)")


class Users:
    """The NATS server's users. They are cached on disk, since the member list can be read only through NATS."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self._folder, self.plan = folder, plan
        self.members = {member.token: member for member in (*plan.founders, *plan.later_servers)}
        if (path := folder / _MEMBERS_FILE).exists():
            try:
                self.members = msgspec.json.decode(path.read_bytes(), type=dict[str, Member])
            except msgspec.DecodeError as error:
                raise XceError(
                    f"{path} is damaged ({error}). Delete it, and XCE will rebuild it from the member list"
                ) from None
        self._write(self.members)
        self._trusted = folder / f"{config.TRUSTED}.pem"
        if not self._trusted.exists():
            self.trust([])

    def trust(self, signers: Iterable[str]) -> bool:
        """Accept clients' certificates from the authority and these signers, and return whether that is a change."""
        content = (self._folder / "ca.pem").read_bytes() + "".join(signers).encode()
        if self._trusted.exists() and self._trusted.read_bytes() == content:
            return False
        write_atomic(self._trusted, content, 0o644)
        return True

    def follow(self, current: Iterable[Member]) -> bool:
        """Update the users, and return whether any changed. A revocation is permanent, even across a restore."""
        members = {member.token: member for member in current}
        members |= {token: member for token, member in self.members.items() if member.revoked}
        members |= {founder.token: founder for founder in self.plan.founders if founder.token not in members}
        if members == self.members:
            return False
        self._write(members)
        self.members = members
        return True

    def _write(self, members: dict[str, Member]) -> None:
        account = config.account(self.plan.cluster, members.values(), surveyed=True)
        write_atomic(self._folder / _MEMBERS_FILE, msgspec.json.encode(members))
        write_atomic(self._folder / config.ACCOUNT_FILE, account.encode())


def main(node: Node) -> None:
    """Run nats-server until told to stop. If it exits by itself, raise, so that the role is restarted."""
    program, version = binary.find()
    plan = Plan.read(node.folder)
    if node.name not in plan.servers:
        log.warning("%s has been removed from the cluster's servers, and runs NATS no more", node.name)
        threading.Event().wait()
    users = Users(node.folder, plan)
    write_atomic(node.folder / CONFIG_FILE, os.fsencode(config.server(plan, node.name, node.folder)))
    (node.folder / ROUTE_ERROR_FILE).unlink(missing_ok=True)

    stopping = threading.Event()
    command = [program, "--config", str(node.folder / CONFIG_FILE)]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=die_with_parent)

    def stop(*_: object) -> None:
        stopping.set()
        server.terminate()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    log.info("nats-server %s is process %d", binary.dotted(version), server.pid)
    threading.Thread(target=_sync_users, args=(node, users, server, stopping), daemon=True).start()
    disk = FullDiskWatcher(node)
    threading.Thread(target=_end_once_there_is_room, args=(disk, server), daemon=True).start()
    _copy_log(node, server, disk)
    code = server.wait()
    if not stopping.is_set():
        raise XceError(f"nats-server ended with code {code}")


def _copy_log(node: Node, server: subprocess.Popen[bytes], disk: FullDiskWatcher) -> None:
    """Copy the server's log until it exits, watching for a full disk and for failed route handshakes."""
    assert server.stderr
    next_note = 0.0
    for line in server.stderr:
        if (error := _ROUTE_ERROR.match(line)) and time.monotonic() >= next_note:
            next_note = time.monotonic() + _POLL_INTERVAL
            with suppress(OSError):
                write_atomic(node.folder / ROUTE_ERROR_FILE, b"%s: %s" % error.groups())
                os.utime(node.folder / ROUTE_ERROR_FILE)
        if _NO_ROOM.match(line):
            if disk.was_full:
                continue
            disk.was_full = True
        disk.check_soon()
        with suppress(OSError):
            os.write(2, line)


def _end_once_there_is_room(disk: FullDiskWatcher, server: subprocess.Popen[bytes]) -> None:
    """Stop the server for a restart once the disk has room. After one failed write, NATS refuses all others."""
    disk.wait_for_recovery()
    log.warning("The disk was full, so nats-server is being restarted")
    server.terminate()


def _sync_users(node: Node, users: Users, server: subprocess.Popen[bytes], stopping: threading.Event) -> None:
    """Follow the leader's member list. However many hosts join at once, NATS reloads once in each interval at most."""
    port = EnrolmentPort(node, users.plan.servers[node.name].enrolment.listener)
    revision = ""  # of the member list that `users` has
    while not stopping.wait(min(_POLL_INTERVAL, node.timing.heartbeat)):
        try:
            _follow_plan(node, users, server)
            roster = ask(node, "roster", _TIMEOUT, unless_revision=revision)
        except (XceError, OSError):
            continue  # the agent logs the leader's absence
        port.set_open(roster.get("enrolling", False))
        try:
            has_new_signers = "signers" in roster and users.trust(roster["signers"])  # an older leader lists none
            has_new_users = "members" in roster and users.follow(msgspec.convert(roster["members"], list[Member]))
            revision = roster.get("revision", "")
            if has_new_users or has_new_signers:
                server.send_signal(signal.SIGHUP)  # NATS then also drops the connections of users that are gone
        except (XceError, OSError) as error:
            log.error("Cannot bring NATS's users up to date: %s", error)


def _follow_plan(node: Node, users: Users, server: subprocess.Popen[bytes]) -> None:
    """Give the server routes to the servers that the agent has stored, or end it if it is not among them."""
    if (plan := Plan.read(node.folder)) == users.plan:
        return
    if node.name in plan.servers:
        write_atomic(node.folder / CONFIG_FILE, os.fsencode(config.server(plan, node.name, node.folder)))
        server.send_signal(signal.SIGHUP)
    else:
        server.terminate()
    users.plan = plan


def die_with_parent() -> None:
    """Have the server killed when this process dies, or it would admit revoked hosts and keep the port."""
    signal_when_parent_dies(signal.SIGKILL)
