"""Creates a shared cluster, and adds, renews and revokes its members."""

import os
import re
import shutil
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from xce.admin import backup
from xce.cluster.admin import bundle, files
from xce.cluster.admin.authority import Authority
from xce.cluster.admin.certificates import read_certificate
from xce.cluster.admin.local_node import ask
from xce.cluster.admin.plan import Member, Plan, host_name
from xce.cluster.node import Node, Role
from xce.config import read_cluster_config
from xce.config.hosts import LOCAL
from xce.config.schema import Host
from xce.config.source import text_lines
from xce.model.errors import XceError
from xce.server.process.home import Home, read_config_file

_FIRST_CONFIG = """\
# Edit this file on any controller, then run 'badmin reconfig'. Hosts are probed, and need no entry.

[cluster]
name = "{name}"
"""


def bundle_path(folder: Path, name: str) -> Path:
    return folder / f"{name}{bundle.SUFFIX}"


def init(
    plan: Plan, folder: Path, out: Path, *, config: Path | None, source: Path | None, site_ca: Path | None
) -> Authority:
    """Write the certificate authority to `folder` and the first nodes' bundles to `out`. A failure leaves nothing.

    `source` is a private cluster's folder or a backup, whose journal the cluster starts with.
    """
    if not files.is_writable(folder):
        raise XceError(f"You may not write {folder}. Run this as root, or name a folder of your own with --authority")
    if folder.exists() and any(folder.iterdir()):
        raise XceError(f"{folder} is not empty. If it holds a cluster's keys, keep it, and give another --authority")
    require_free(out, (member.name for member in plan.founders))
    if site_ca:
        read_certificate(site_ca)
    with files.scratch(out) as scratch, ExitStack() as moving:
        seed: dict[str, bytes | Path] = {"seed/roster.json": msgspec.json.encode(plan.founders)}
        is_new = source is None or source.is_dir()  # a cluster's backup has its own configuration
        if is_new:
            seed["seed/xce.toml"] = _FIRST_CONFIG.format(name=plan.cluster).encode()
        is_home = bool(source and source.is_dir())
        if source and is_home:
            home = Home(source.absolute())
            config = config or home.config_file(home.last_options())
            source = moving.enter_context(backup.moving_out(home))
        if config:
            seed["seed/xce.toml"] = _checked_config(config, plan)
        if is_new and isinstance(text := seed["seed/xce.toml"], bytes):
            seed["seed/xce.toml"] = with_confinement(text)
        if source:
            seed["seed/journal.db"] = backup.seed_copy(source, scratch / "journal.db", is_locked=is_home)
        with _undone_on_failure(folder, [bundle_path(out, member.name) for member in plan.founders]):
            authority = Authority.create(folder, plan, site_ca.read_bytes() if site_ca else None)
            for member in plan.founders:
                extra = seed if member == plan.first_controller else {}
                bundle.write(bundle_path(out, member.name), {**authority.issue(member), **extra})
    return authority


def _checked_config(path: Path, plan: Plan) -> bytes:
    if not path.exists():
        raise XceError(f"There is no configuration at {path}")
    text = read_config_file(path)
    hosts = {each.name: Host(each.name, slots=0, mem=0) for each in plan.founders if "host" in each.roles}
    if LOCAL in read_cluster_config(text, str(path), hosts).hosts:
        raise XceError(f"{path} has a host {LOCAL}, which is ambiguous in a shared cluster. Write its name instead")
    return text


def with_confinement(config: bytes) -> bytes:
    """A new cluster's configuration, with `confine_jobs` on unless it sets that key itself."""
    text, line = "\n".join(text_lines(config)), "confine_jobs = true"
    before = tomllib.loads(text)
    if "confine_jobs" in before.get("cluster", {}):
        return config
    wanted = before | {"cluster": before.get("cluster", {}) | {"confine_jobs": True}}
    for edited in (  # for each way in which TOML can write the table
        re.sub(r"(?m)^[ \t]*\[[ \t]*cluster[ \t]*\][^\r\n]*(\r?)$", rf"\g<0>\n{line}\1", text),
        f"{text}\n[cluster]\n{line}\n",
        f"cluster.{line}\n{text}",
        re.sub(r"(?m)^[ \t]*cluster[ \t]*=[ \t]*\{", rf"\g<0> {line},", text),
    ):
        with suppress(tomllib.TOMLDecodeError):
            if tomllib.loads(edited) == wanted:
                return edited.encode()
    raise XceError("Set confine_jobs to true or false under [cluster] in the configuration")


@contextmanager
def _undone_on_failure(folder: Path, bundles: Sequence[Path]) -> Iterator[None]:
    files.make_folder(folder, 0o700)
    try:
        yield
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        for path in bundles:
            path.unlink(missing_ok=True)
        raise


def members(node: Node) -> list[Member]:
    return msgspec.convert(ask(node, "roster")["members"], list[Member])


def add_hosts(
    node: Node, authority: Authority, names: Sequence[str], roles: Sequence[Role], out: Path
) -> Iterator[Path]:
    """Add each host to the cluster's members, and yield its bundle."""
    require_same_cluster(node, authority)
    new_members = [Member.new(name, roles) for name in names]
    present = present_members(node)
    if taken := [name for name in names if name in present]:
        raise XceError(f"{taken[0]} is already in the cluster. For a new bundle, run 'xce cluster renew {taken[0]}'")
    require_free(out, names)
    for member in new_members:
        path = bundle_path(out, member.name)
        bundle.write(path, authority.issue(member))
        try:
            ask(node, "add_host", token=member.token, host=member.name, roles=member.roles)
        except BaseException:
            path.unlink()
            raise
        yield path


def renew(node: Node | None, authority: Authority, names: Sequence[str], out: Path) -> Iterator[Path]:
    """Yield bundles with new certificates. The first nodes need no running cluster, which their expiry would stop."""
    if node:
        authority.follow(Plan.read(node.folder))
    known = {member.name: member for member in authority.plan.founders} | authority.plan.server_members
    if node and not all(name in authority.plan.servers for name in names):
        require_same_cluster(node, authority)
        try:
            known = present_members(node)
        except XceError:
            if not known.keys() >= set(names):
                raise
    chosen = [_named(known, name) for name in names]
    require_free(out, names)
    for member in chosen:
        bundle.write(path := bundle_path(out, member.name), authority.issue(member))
        yield path


def revoke(node: Node, names: Sequence[str]) -> Iterator[str]:
    present, servers = present_members(node), Plan.read(node.folder).servers
    for name in names:
        if _named(present, name).name in servers:
            raise XceError(f"{name} runs a NATS server. Revoke it by itself, since servers change one at a time")
    if node.name in names:
        raise XceError(f"This machine is {node.name}. Revoke it from another")
    if not any("controller" in member.roles and member.name not in names for member in present.values()):
        raise XceError("That would leave no controller. Add another first, with 'xce cluster add-host --controller'")
    for name in names:
        ask(node, "revoke_host", host=name)
        yield name


def require_same_cluster(node: Node, authority: Authority) -> None:
    """Check that the keys are those of the node's cluster, and bring their list of servers up to date."""
    authority.follow(plan := Plan.read(node.folder))
    if plan.founders != authority.plan.founders:
        raise XceError(f"The keys in {authority.folder} are not those of the cluster that {node.folder} belongs to")


def present_members(node: Node) -> dict[str, Member]:
    return {member.name: member for member in members(node) if not member.revoked}


def _named(present: dict[str, Member], name: str) -> Member:
    if host_name(name) not in present:
        raise XceError(f"{name} is not in the cluster. 'xce cluster hosts' lists those that are")
    return present[name]


def require_free(out: Path, names: Iterable[str]) -> None:
    for name in names:
        if os.path.lexists(path := bundle_path(out, name)):
            raise XceError(f"{path} exists. Delete it if it has been used, or work in another folder")
