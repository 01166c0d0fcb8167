"""`xce join`: installs a bundle on this machine or enrols it by token, and waits until the node is in the cluster."""

import os
import socket
import time
from pathlib import Path

from xce.client import wire
from xce.cluster.admin import bundle, certificates, files, grow, server_list, service
from xce.cluster.admin.local_node import ask, command_for
from xce.cluster.admin.nats import binary
from xce.cluster.admin.plan import Address, Plan, host_name
from xce.cluster.enrolment import client
from xce.cluster.enrolment.listener import JoinRequest
from xce.cluster.enrolment.token import JoinToken, fingerprint
from xce.cluster.node import DEFAULT_FOLDER, FILE_NAME, Node
from xce.model.errors import XceError
from xce.util.system import write_atomic

_NEW_KEY = "enrolment.key"
_TIMEOUT = 40
_FIRST_CONTROLLER_TIMEOUT = 10
_BOOTSTRAP_TIMEOUT = 300


def install(path: Path, folder: Path) -> Node:
    """Install a bundle in `folder`. A node that runs there is stopped, so that it loads its new certificates."""
    if not path.is_file():
        raise XceError(f"There is no bundle at {path}")
    present = _prepare(folder)
    with bundle.unpacked(path, folder) as new:
        if "server" in new.roles:
            binary.find()
        return _replace(present, new, folder)


def enrol(token: JoinToken, name: str | None, folder: Path) -> Node:
    """Make a key in `folder`, and have the cluster add this machine and sign it. A member is left as it is."""
    present = _prepare(folder)
    name = host_name(name or (present.name if present else os.uname().nodename.partition(".")[0]))
    if present and fingerprint(present.ca.read_text()) != token.authority:
        raise _occupied(present, f"{present.name} of another cluster, {present.settings.cluster}")
    if present and present.name != name:
        raise _occupied(present, f"{present.name}, not {name}")
    key = folder / _NEW_KEY  # kept after a failure, since the cluster may have given the name to this key
    if not key.exists():
        write_atomic(key, certificates.private_pem(certificates.new_key()))
    request = JoinRequest(token.secret, name, certificates.public_key_of(key), present.token if present else "")
    answer, authority = client.apply(token, request)
    if answer.certificate or not present:
        assert answer.plan
        assert answer.member
        public = {"ca.pem": authority.encode(), "node.pem": answer.certificate.encode()}
        with files.scratch(folder) as draft:
            for file, content in {**answer.plan.files_of(answer.member), **public}.items():
                write_atomic(draft / file, content, 0o644)
            write_atomic(draft / "node.key", key.read_bytes())
            present = _replace(present, Node.read(draft), folder)
    key.unlink()
    return present


def _prepare(folder: Path) -> Node | None:
    """Check and create a node's folder, and return the node that it holds already."""
    if not files.is_writable(folder):
        raise XceError(f"You may not write {folder}. Run this as root, or name a folder of your own with --dir")
    if folder.exists() and folder.stat().st_uid != os.geteuid():
        raise XceError(f"{folder} is another user's. Run this as its owner, or name another folder with --dir")
    present = Node.read(folder) if (folder / FILE_NAME).exists() else None
    if (
        not present
        and folder.exists()
        and any(entry.name not in ("lost+found", _NEW_KEY) for entry in folder.iterdir())
    ):
        raise XceError(f"{folder} is neither empty nor a node's folder. Name another with --dir")
    files.make_folder(folder, 0o711 if os.geteuid() == 0 else 0o700)  # root serves all users, through its socket
    return present


def _replace(present: Node | None, new: Node, folder: Path) -> Node:
    if present:
        _require_same(present, new)
        own, plan = Plan.read(folder), Plan.read(new.folder)
        if own != plan and own.generation >= plan.generation and "server" in new.roles:
            raise XceError(f"The servers have changed since this bundle was made. Run 'xce cluster renew {new.name}'")
        if grows := plan.joins_others(own, new.name):
            _require_new_servers(plan, new.name)
        service.stop(present)
        if grows:
            grow.seed_from_stream(present)
            server_list.store(present, plan)
    node = bundle.install(new, folder)
    service.install(node)
    if node.folder == DEFAULT_FOLDER:
        site_file = Path(wire.SITE_FILE)
        files.make_folder(site_file.parent, 0o755)
        write_atomic(site_file, os.fsencode(node.socket) + b"\n", 0o644)
    return node


def _require_new_servers(plan: Plan, first: str) -> None:
    if absent := [name for name, address in plan.servers.items() if name != first and not _is_open(address.route)]:
        raise XceError(
            f"The journal can move to three servers only when the others are up, and {first} cannot reach "
            f"{', '.join(f'{name} at {plan.servers[name].route}' for name in absent)}. Join them first"
        )


def _require_same(present: Node, new: Node) -> None:
    if Plan.read(present.folder).founders != Plan.read(new.folder).founders:
        raise _occupied(present, f"{present.name} of another cluster, {present.settings.cluster}")
    if present.name != new.name:
        raise _occupied(present, f"{present.name}, and the bundle is for {new.name}")


def _occupied(present: Node, whose: str) -> XceError:
    return XceError(f"{present.folder} holds the node {whose}. Stop it and move the folder away, or give another --dir")


def await_cluster(node: Node) -> list[str]:
    """Wait until the leader has heard from the node, or return the nodes that must join before there is a leader."""
    plan = Plan.read(node.folder)
    if node.token not in (founder.token for founder in plan.founders):
        cause = _await_leader(node, _TIMEOUT)
    elif absent := _missing_servers(node, plan):
        return absent
    elif node.has_met_leader or (first := plan.first_controller.name) in (node.name, *plan.servers):
        cause = _await_leader(node, _TIMEOUT)
    else:  # the first controller listens on no port, so only a timeout shows that it has not joined
        return [first] if _await_leader(node, _FIRST_CONTROLLER_TIMEOUT) else []
    if cause:
        raise XceError(
            f"{node.name} runs and keeps trying, but has not joined yet ({cause}). "
            f"Run '{command_for(node, 'doctor')}', and see {service.log_of(node)}"
        )
    return []


def _await_leader(node: Node, timeout: float) -> str | None:
    """Wait until the leader has heard from the node. Returns None, or on a timeout the reason."""
    deadline, cause = time.monotonic() + timeout, "no controller has answered"
    while time.monotonic() < deadline:
        try:
            own = next((each for each in ask(node, "roster", timeout)["members"] if each["token"] == node.token), None)
        except XceError as error:
            cause = str(error)
        else:
            if own and own["status"] == "ok":
                return None
            cause = (own and own["problem"]) or "the controller has not heard from it"
        time.sleep(0.2)
    return cause


def _missing_servers(node: Node, plan: Plan) -> list[str]:
    """The servers that are down, if too few are up: a new stream needs all of them, and an existing one a majority."""
    if node.name in plan.servers:
        _await_own_server(node, plan.servers[node.name].from_within)
    absent = [name for name, address in plan.servers.items() if name != node.name and not _is_open(address)]
    is_new = node.seed.exists() or not node.has_met_leader
    return absent if is_new or 2 * len(absent) > len(plan.servers) else []


def _await_own_server(node: Node, address: Address) -> None:
    deadline = time.monotonic() + _TIMEOUT
    while not _is_open(address):
        if time.monotonic() > deadline:
            raise XceError(f"The NATS server of {node.name} does not listen at {address}. See {service.log_of(node)}")
        time.sleep(0.05)


def _is_open(address: Address) -> bool:
    try:
        socket.create_connection((address.host, address.port), timeout=2).close()
    except OSError:
        return False
    return True


def await_bootstrap(node: Node) -> None:
    """Start a controller that has a seed, and wait until it has created the streams and the cluster answers."""
    service.start(node)
    deadline = time.monotonic() + _BOOTSTRAP_TIMEOUT
    while node.seed.exists():
        if time.monotonic() > deadline:
            raise XceError(f"The stream is not rebuilt yet. {node.name} keeps trying; see {service.log_of(node)}")
        time.sleep(0.1)
    await_cluster(node)
