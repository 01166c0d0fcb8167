"""`xce cluster` and `xce join`: create a shared cluster and manage its members."""

import os
import shlex
import sys
import time
from collections.abc import Iterable
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from xce.client import wire
from xce.cluster.node import DEFAULT_FOLDER, Node, Role
from xce.cluster.transport.messages import release_of
from xce.config.hosts import expand_names
from xce.config.times import parse_duration
from xce.config.values import Invalid
from xce.model.errors import XceError
from xce.util.text import columns

try:
    from xce.admin import create_cluster, servers
    from xce.admin.doctor.node import check_open_to_users
    from xce.cluster.admin import join as joining
    from xce.cluster.admin import local_node, service
    from xce.cluster.admin.authority import DEFAULT_FOLDER as AUTHORITY
    from xce.cluster.admin.authority import Authority
    from xce.cluster.admin.nats import config as natsconf
    from xce.cluster.admin.plan import Plan
    from xce.cluster.enrolment.client import find_token
    from xce.cluster.enrolment.token import local_time
except ModuleNotFoundError as error:
    raise XceError(f"A cluster needs {error.name}. Install XCE with its extra: pip install '.[cluster]'") from None

cluster = App(name="cluster", help="Create a shared cluster, and add or remove its hosts.")

Folder = Annotated[
    Path | None,
    Parameter(name="--dir", help="The folder of this machine's node. Default: the one your commands go to."),
]
Keys = Annotated[Path, Parameter(help="The folder of the cluster's signing keys.")]
Names = Annotated[str, Parameter(help="Host names, or ranges such as 'n[001-200]'.")]
Repeated = Annotated[tuple[str, ...], Parameter(show_default=False)]
_HERE = Path()


@cluster.command(sort_key=1)
def init(
    name: str,
    /,
    *,
    server: Repeated = (),
    controller: Repeated = (),
    no_jobs: bool = False,
    config: Path | None = None,
    source: Annotated[Path | None, Parameter(name="--from")] = None,
    nats: Repeated = (),
    nats_ca: Path | None = None,
    authority: Keys = AUTHORITY,
) -> None:
    """Create a cluster's keys, and a join bundle for each of its first machines.

    Parameters
    ----------
    name
        The cluster's name.
    server
        A machine that runs NATS, as NAME or NAME=ADDRESS:PORT. Give one or three. Default: this machine.
    controller
        A machine that runs a controller. Give any number. Default: the servers.
    no_jobs
        The servers and controllers run no jobs.
    config
        The configuration to start with.
    source
        A stopped private cluster's folder, or a backup, whose jobs and history the cluster takes over.
    nats
        ADDRESS:PORT of one of the site's own NATS servers, instead of --server. Give each of them.
    nats_ca
        The certificate of the authority that signed the site's servers.
    """
    if bool(nats) != bool(nats_ca):
        raise XceError("--nats and --nats-ca must be given together, so that XCE can verify the site's servers")
    machine = os.uname().nodename
    short = machine.partition(".")[0]
    own = server if server or nats else (f"{short}={machine}",)
    plan = Plan.make(name, own, nats, controller or ((short,) if nats else ()), not no_jobs)
    keys = create_cluster.init(plan, authority, _HERE, config=config, source=source, site_ca=nats_ca)

    print(f"The keys of {name} are in {authority}. Keep a copy: they are needed to make bundles.")
    if source and source.is_dir():
        print(f"The journal has moved into {create_cluster.bundle_path(_HERE, plan.first_controller.name)}.")
    if nats:
        print(f"\nCopy ca.pem and {natsconf.ACCOUNT_FILE} from {keys.folder} to each NATS server, and merge this in:\n")
        print(natsconf.for_site(name))
    print("\nCopy each bundle to its machine, and run there as root:\n")
    for member in plan.founders:
        print(f"  xce join {create_cluster.bundle_path(_HERE, member.name)}    # {', '.join(member.roles)}")
    if not nats:
        print("\nThen 'xce cluster token PATTERN' prints a line with which hosts can join.")


@cluster.command(sort_key=2)
def token(
    *names: Annotated[str, Parameter(help="The hosts that may join: names, ranges such as 'n[001-200]', or 'gpu*'.")],
    expires: str = "24h",
    no_jobs: bool = False,
    json: bool = False,
    folder: Folder = None,
) -> None:
    """Print one line that any number of hosts can run to join.

    Parameters
    ----------
    expires
        How long the line works, such as 30m or 7d. Hosts that have joined stay.
    no_jobs
        They run no jobs. Their users can still submit them.
    json
        Print one JSON object.
    """
    try:
        seconds = parse_duration(expires)
    except ValueError as invalid:
        raise XceError(f"--expires: {invalid}") from None
    node = local_node.require_node(folder)
    made = local_node.ask(node, "create_token", names=names, seconds=seconds, runs_jobs=not no_jobs)
    if json:
        print(dumps(made))
        return
    print(
        f"Run this on each host, as root. Keep it secret: it works until {local_time(made['expires'])}, "
        f"or 'xce cluster revoke-token {made['id']}'",
        file=sys.stderr,
    )
    print(made["command"])


@cluster.command(sort_key=2.1)
def tokens(*, json: bool = False, folder: Folder = None) -> None:
    """List the join tokens, until a day after they expire.

    Parameters
    ----------
    json
        Print one JSON list.
    """
    rows = local_node.ask(local_node.require_node(folder), "tokens")
    table = [("ID", "STATUS", "EXPIRES", "CREATOR", "JOINED", "ROLES", "NAMES"), *map(_token_cells, rows)]
    print(dumps(rows) if json else "\n".join(columns(table, indent="")))


def _token_cells(row: dict[str, Any]) -> tuple[str, ...]:
    roles, names = ",".join(row["roles"]) or "-", " ".join(row["names"])
    return row["id"], row["status"], local_time(row["expires"]), row["creator"] or "-", str(row["joined"]), roles, names


@cluster.command(sort_key=2.2)
def revoke_token(id: str, /, *, folder: Folder = None) -> None:
    """Let no more hosts join with a token. Those that have joined stay.

    Parameters
    ----------
    id
        As 'xce cluster tokens' lists it.
    """
    local_node.ask(local_node.require_node(folder), "revoke_token", id=id)
    print(f"The token {id} is revoked")


@cluster.command(sort_key=2.3)
def add_host(
    *names: Names, controller: bool = False, no_jobs: bool = False, authority: Keys = AUTHORITY, folder: Folder = None
) -> None:
    """Add hosts to the running cluster, and write a join bundle for each.

    Parameters
    ----------
    controller
        They also run a standby controller.
    no_jobs
        They run no jobs. Their users can still submit them.
    """
    held: dict[Role, bool] = {"controller": controller, "host": not no_jobs}
    wanted, keys, node = _expanded(names), Authority(authority), local_node.require_node(folder)
    _print_bundles(create_cluster.add_hosts(node, keys, wanted, [role for role in held if held[role]], _HERE))
    _update_site_nats(node, keys)


@cluster.command(sort_key=2.4)
def add_server(
    *addresses: Annotated[str, Parameter(help="Machines that will run NATS, each as NAME or NAME=ADDRESS:PORT.")],
    no_controller: bool = False,
    no_jobs: bool = False,
    authority: Keys = AUTHORITY,
    folder: Folder = None,
) -> None:
    """Grow a cluster from one server to three, or add a fourth to replace one of them.

    Parameters
    ----------
    no_controller
        They run no standby controller.
    no_jobs
        They run no jobs.
    """
    if not addresses:
        raise XceError("Name at least one server")
    held: dict[Role, bool] = {"controller": not no_controller, "host": not no_jobs}
    keys, node = Authority(authority), local_node.require_node(folder)
    _print_bundles(servers.add(node, keys, addresses, [role for role in held if held[role]], _HERE))
    if not keys.plan.is_growing:
        print("Then remove the server that it replaces: xce cluster revoke NAME")
    elif len(keys.plan.servers) == 3:
        print(f"Join {keys.plan.first_server} last. That moves the journal, and pauses scheduling for some seconds")
    else:
        print(f"{keys.plan.first_server} remains the only server in use until you add a third")


@cluster.command(sort_key=3)
def renew(*names: Names, authority: Keys = AUTHORITY, folder: Folder = None) -> None:
    """Write new bundles, with new certificates, for hosts that are in the cluster."""
    _print_bundles(create_cluster.renew(local_node.machine_node(folder), Authority(authority), _expanded(names), _HERE))


@cluster.command(sort_key=4)
def revoke(*names: Names, authority: Keys = AUTHORITY, folder: Folder = None) -> None:
    """Remove hosts from the cluster, and revoke their certificates permanently."""
    wanted, node = _expanded(names), local_node.require_node(folder)
    plan = Plan.read(node.folder)
    if len(wanted) == 1 and wanted[0] in plan.servers:
        plan.without_server(wanted[0])  # refuse before asking for the keys
        servers.remove(node, Authority(authority), wanted[0])
        print(f"{wanted[0]} is revoked. Stop it and delete its folder: the other servers would still accept its routes")
        return
    keys = Authority(authority) if plan.site_servers else None
    if keys:
        create_cluster.require_same_cluster(node, keys)
    for name in create_cluster.revoke(node, wanted):
        print(f"{name} is revoked")
    if keys:
        _update_site_nats(node, keys)


@cluster.command(sort_key=5)
def hosts(*, json: bool = False, folder: Folder = None) -> None:
    """List the cluster's machines, with their roles and their health.

    Parameters
    ----------
    json
        Print one JSON list.
    """
    roster = local_node.ask(local_node.require_node(folder), "roster")
    latest = {member["name"]: member for member in sorted(roster["members"], key=lambda member: not member["revoked"])}
    keys = ("name", "roles", "status", "problem", "version", "last_seen")
    rows = [{**{key: latest[name][key] for key in keys}, "leader": name == roster["leader"]} for name in sorted(latest)]
    for row in rows:  # a leader of 0.1.0 repeats what the node sent
        row["version"] = row["version"] and release_of(row["version"])
    if json:
        print(dumps(rows))
        return
    table = [("NAME", "STATUS", "ROLES", "VERSION", "NOTE"), *map(_cells, rows)]
    print("\n".join(columns(table, indent="")))


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    roles = ["leader" if role == "controller" and row["leader"] else role for role in row["roles"]]
    last_seen = row["status"] == "unavail" and row["last_seen"]
    note = row["problem"] or (time.strftime("last seen %b %d %H:%M:%S", time.localtime(last_seen)) if last_seen else "")
    return row["name"], row["status"], ",".join(roles) or "-", row["version"] or "-", note


@cluster.command(sort_key=6)
def start(*, folder: Folder = None) -> None:
    """Start this machine's node, and wait until it has joined."""
    _start(local_node.require_node(folder))


@cluster.command(sort_key=7)
def stop(*, folder: Folder = None) -> None:
    """Stop this machine's node. Its running jobs go on."""
    node = local_node.require_node(folder)
    print(f"{node.name} has stopped" if service.stop(node) else f"{node.name} is not running")


def join(
    bundle: Annotated[Path, Parameter(name="bundle-or-token")],
    /,
    *,
    name: str | None = None,
    folder: Annotated[Path, Parameter(name="--dir")] = DEFAULT_FOLDER,
    no_start: bool = False,
) -> None:
    """Make this machine a node of a cluster, and start it.

    Parameters
    ----------
    bundle
        The bundle that 'xce cluster' wrote for this machine, a token from 'xce cluster token', or a file with a token.
    name
        With a token, this host's name. Default: the machine's, up to the first dot.
    folder
        Where the node keeps its keys and its state. With a non-default folder, nothing outside it is changed.
    no_start
        Do not start the node; run 'xce cluster start' later.
    """
    folder = Path(os.path.abspath(folder.expanduser()))
    if join_token := find_token(bundle):
        node = joining.enrol(join_token, name, folder)
        print(f"{node.name} is set up in {node.folder}")
    elif name and bundle.is_file():
        raise XceError(f"--name is for tokens, and {bundle} holds none. A bundle is made for one name")
    else:
        node = joining.install(bundle, folder)
        print(f"{node.name} is set up in {node.folder}. Delete every copy of {bundle.name}: it holds the node's key")
    if node.folder != DEFAULT_FOLDER and wire.site_socket() != str(node.socket):
        print(f"For commands to reach it: export XCE_SERVER={shlex.quote(str(node.socket))}")
    elif os.environ.get("XCE_HOME") and wire.site_socket() is None:
        print("For commands to reach it: unset XCE_HOME")
    for finding in check_open_to_users(node):
        print(f"Warning: {finding.detail}. {finding.fix}")
    if not no_start:
        _start(node)


def _start(node: Node) -> None:
    sys.stdout.flush()
    service.start(node)
    if awaited := joining.await_cluster(node):
        is_founded = node.has_met_leader and not node.seed.exists()
        when = "one of these has started" if is_founded else "these have joined"
        print(f"{node.name} has started. The cluster comes up once {when} too: {', '.join(awaited)}")
    else:
        print(f"{node.name} is up in the cluster {node.settings.cluster}")


def _expanded(patterns: Iterable[str]) -> list[str]:
    try:
        names = list(dict.fromkeys(name for pattern in patterns for name in expand_names(pattern)))
    except Invalid as invalid:
        raise XceError(f"Invalid host names: {invalid}") from None
    if not names:
        raise XceError("Name at least one host")
    return names


def _print_bundles(bundles: Iterable[Path]) -> None:
    for path in bundles:
        print(f"Copy {path} to {path.stem}, and run there as root: xce join {path}")


def _update_site_nats(node: Node, keys: Authority) -> None:
    if keys.plan.site_servers:
        print(f"Copy {keys.write_site_account(create_cluster.members(node))} to each NATS server, and reload it")
