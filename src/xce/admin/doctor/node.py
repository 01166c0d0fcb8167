"""Checks of a shared cluster's node, and of the cluster as that node sees it."""

import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from msgspec import convert

from xce.admin.doctor.machine import (
    VERSION,
    Finding,
    check_commands,
    check_containers,
    check_disk,
    check_elims,
    check_hooks,
    check_licences,
    check_shortages,
    check_tracking,
    first_names,
)
from xce.cluster.admin.certificates import Credential, read_certificate
from xce.cluster.admin.local_node import ask, command_for, is_owner, lock_holder
from xce.cluster.admin.nats import binary
from xce.cluster.admin.nats.server import CONFIG_FILE, ROUTE_ERROR_FILE
from xce.cluster.admin.nats.status import Survey, survey
from xce.cluster.admin.plan import Plan
from xce.cluster.admin.service import log_of
from xce.cluster.node import Node
from xce.cluster.transport.messages import release_of
from xce.model.container import Container
from xce.model.errors import XceError
from xce.util.text import nearest

_TIMEOUT = 5
_EXPIRY_NOTICE = timedelta(days=60)
_CLOCK_TOLERANCE = 2  # seconds
_ROUTE_ERROR_AGE = 60  # seconds for which a failed handshake counts as current
_SYNC_CLOCKS = "Keep every machine's clock by NTP, as with 'timedatectl set-ntp true'"


def check_node(node: Node) -> Iterator[Finding]:
    yield check_commands()
    if is_owner(node):
        yield from _check_as_owner(node)
    else:
        yield Finding("node", "warn", "Its certificates and NATS were not checked", "Run 'xce doctor' as root")
    yield check_disk(node.folder, "Put the node's folder on a local disk")
    yield from _check_hooks(node)
    if not is_owner(node) or lock_holder(node.lock):
        yield from _check_membership(node)


def _check_hooks(node: Node) -> Iterator[Finding]:
    """Check the server_dir in force, which the node's lsf.conf names."""
    try:
        lines = (node.conf_dir / "lsf.conf").read_text(errors="surrogateescape").splitlines()
    except OSError:  # the node has never reached the leader
        return
    conf = {key: value.strip('"') for key, _, value in (line.partition("=") for line in lines)}
    yield from check_hooks(conf.get("LSF_SERVERDIR"), conf.get("LSB_ESUB_METHOD", "").split(), is_shared=True)


def _check_as_owner(node: Node) -> Iterator[Finding]:
    if pid := lock_holder(node.lock):
        yield Finding("node", "ok", f"{node.name} runs in {node.folder} (pid {pid})")
        yield from check_shortages(node.folder)
    else:
        yield Finding("node", "fail", f"{node.name} is not running", f"Run '{command_for(node, 'cluster start')}'")
    yield from check_open_to_users(node)
    if "host" in node.roles:
        yield check_tracking(node.folder)
    if "server" in node.roles:
        try:
            yield Finding("nats-server", "ok", binary.find()[0])
        except XceError as error:
            detail, _, fix = str(error).partition(". ")
            yield Finding("nats-server", "warn" if pid else "fail", detail, fix)  # the service may have another PATH
    certificates = check_certificates(node, datetime.now(UTC))
    yield certificates
    if certificates.status != "fail":
        plan = Plan.read(node.folder)
        found = survey(node, settings=bool(plan.servers))
        yield from check_nats(node, plan, found)
        if len(plan.servers) > 1:
            yield from check_routes(node, plan, found)


def check_open_to_users(node: Node) -> Iterator[Finding]:
    """Check that other users can enter the folders of root's node, since root itself would never notice."""
    if node.folder.stat().st_uid != 0:
        return
    needs = {
        node.folder: "the node, so their commands and jobs fail here",
        Path(sys.executable): "XCE's Python, so they cannot run its commands",
        Path(__file__).parents[2]: "XCE, so they cannot run its commands",
    }
    reported = set()
    for path, loss in needs.items():
        way = (*reversed(path.parents), *reversed(path.resolve().parents), path)
        closed = next((each for each in way if each.is_dir() and not each.stat().st_mode & stat.S_IXOTH), None)
        if closed and closed not in reported:
            reported.add(closed)
            fix = f"Run 'chmod o+x {closed}', or move {path} to a place that all users can enter"
            yield Finding("users", "warn", f"{closed} keeps other users from {loss}", fix)


def check_certificates(node: Node, now: datetime) -> Finding:
    renew = f"Run 'xce cluster renew {node.name}' where the cluster's keys are, and 'xce join' here with the new bundle"
    pairs = [(node.certificate, node.key)]
    if "server" in node.roles:
        stems = ("server", "route") if len(node.settings.servers) > 1 else ("server",)
        pairs += [(node.folder / f"{stem}.pem", node.folder / f"{stem}.key") for stem in stems]
    try:
        held = {path: Credential.load(path, key).certificate for path, key in pairs}
        held[node.ca] = read_certificate(node.ca)
    except (XceError, OSError) as error:
        return Finding("certificates", "fail", str(error), renew)
    for path, certificate in held.items():
        if now < certificate.not_valid_before_utc:
            detail = f"{path} is not valid until {certificate.not_valid_before_utc:%Y-%m-%d}, so this clock is behind"
            return Finding("certificates", "fail", detail, _SYNC_CLOCKS)
    end, path = min((certificate.not_valid_after_utc, path) for path, certificate in held.items())
    if end < now:
        return Finding("certificates", "fail", f"{path} expired on {end:%Y-%m-%d}", renew)
    for _, key in pairs:
        if key.stat().st_mode & 0o077:
            fix = f"Run 'chmod 600 {key}'. If it may have been copied, revoke the host and add it again"
            return Finding("certificates", "fail", f"Other users may use {key}", fix)
    if end < now + _EXPIRY_NOTICE:
        return Finding("certificates", "warn", f"{path} expires on {end:%Y-%m-%d}", renew)
    return Finding("certificates", "ok", f"Valid until {end:%Y-%m-%d}")


def check_nats(node: Node, plan: Plan, found: Survey) -> Iterator[Finding]:
    for url in node.settings.servers:
        if cause := found.failures.get(url):
            serves = 2 * len(found.versions) > len(node.settings.servers)
            yield Finding("nats", "warn" if serves else "fail", cause, _connection_fix(node, plan, url, cause))
        elif (version := found.versions[url]) < binary.ADVISED:
            detail = f"{url} is version {binary.dotted(version)}, which has known authentication flaws"
            yield Finding("nats", "warn", detail, f"Upgrade it to {binary.dotted(binary.ADVISED)} or later")
        else:
            note = "" if binary.dotted(version) == binary.TESTED else f"; XCE is tested with {binary.TESTED}"
            yield Finding("nats", "ok", f"{url} is version {binary.dotted(version)}{note}")
    if "controller" in node.roles and found.versions:
        yield _check_sync(plan, found)
        yield _check_stream(node, found)
    if skewed := [name for name, each in found.settings.items() if abs(each.clock_offset) > _CLOCK_TOLERANCE]:
        yield Finding(
            "clocks", "warn", f"This clock differs from that of the server {first_names(skewed)}", _SYNC_CLOCKS
        )


def check_routes(node: Node, plan: Plan, found: Survey) -> Iterator[Finding]:
    """Check the routes between XCE's own NATS servers, from this server's errors and each server's count of peers."""
    if plan.is_standalone(node.name):  # it has no routes until it joins the new servers
        add = "Add a third with 'xce cluster add-server'. " if len(plan.servers) < 3 else ""
        fix = f"{add}Join the new servers, and {node.name} last; or revoke them"
        yield Finding("routes", "warn", f"The move to three servers is unfinished: only {node.name} is in use", fix)
        return
    problems = list(_own_route_problems(node)) if node.name in plan.servers and lock_holder(node.lock) else []
    is_surveyed = bool(found.settings) and len(found.versions) > 1
    reached = [name for name, address in plan.servers.items() if f"tls://{address}" in found.versions]
    # Only a server's own count is evidence: one that did not answer may just be slow.
    if unlinked := sorted(name for name, each in found.settings.items() if each.peers < len(reached) - 1):
        ports = ", ".join(str(address.route) for address in plan.servers.values())
        fix = f"Check that each server can reach {ports}, and run 'xce doctor' on each"
        problems.append(
            Finding("routes", "fail", f"Not connected to every running server: {first_names(unlinked)}", fix)
        )
    yield from problems
    if is_surveyed and not problems:
        yield Finding("routes", "ok", f"{first_names(reached)} are connected to each other")


def _own_route_problems(node: Node) -> Iterator[Finding]:
    restart = f"Run '{command_for(node, 'cluster stop')}' and '{command_for(node, 'cluster start')}'"
    config, error = node.folder / CONFIG_FILE, node.folder / ROUTE_ERROR_FILE
    if config.exists() and b'"advertise"' not in config.read_bytes():
        detail = f"{config} is from an earlier XCE, under which TLS handshakes between named servers fail"
        yield Finding("routes", "warn", detail, f"{restart}. Do so on each server, one at a time")
    if error.exists() and time.time() - error.stat().st_mtime < _ROUTE_ERROR_AGE:
        detail = f"A connection with {error.read_text(errors='replace')[:300]}"
        fix = f"Run 'xce doctor' on each server, and see {log_of(node)}. Restart any that still runs an earlier XCE"
        yield Finding("routes", "warn", detail, fix)


def _connection_fix(node: Node, plan: Plan, url: str, cause: str) -> str:
    if "authorization" in cause.lower():
        if plan.site_servers:
            return "Give the server the xce-account.conf from the cluster's keys, and reload it"
        return f"If 'xce cluster hosts' shows {node.name} as revoked, join it again with a token or a new bundle"
    if "certificate" in cause.lower() or "ssl" in cause.lower():
        return "Run 'xce doctor' on that server, and check that the address leads to this cluster's"
    if "max_payload" in cause:
        return "Set 'max_payload: 1MB', which is NATS's default, in that server's configuration, and restart it"
    if "version" in cause:
        return f"Upgrade it to {binary.dotted(binary.ADVISED)} or later"
    own = plan.servers.get(node.name)
    if own and url.endswith(f"//{own}") and lock_holder(node.lock):
        return f"It is this node's own. See {log_of(node)}, and check that no other program holds its ports"
    start = "Start that server" if plan.site_servers else "Run 'xce cluster start' on that server"
    return f"{start}, and check that its name resolves and that no firewall blocks port {url.rpartition(':')[2]}"


def _check_sync(plan: Plan, found: Survey) -> Finding:
    if unsynced := [name for name, each in found.settings.items() if not each.syncs_always]:
        detail = f"{first_names(unsynced)} acknowledges writes before they are on disk"
        return Finding("sync", "fail", detail, "Run 'xce cluster stop' and 'start' there, which rewrites nats.conf")
    if not found.settings:
        detail = (
            "A site's servers do not report how they sync" if plan.site_servers else "No server reported how it syncs"
        )
        return Finding("sync", "warn", detail, "Check that each has 'sync_interval: always' under jetstream")
    return Finding("sync", "ok", f"Each write is synced on {first_names(sorted(found.settings))}")


def _check_stream(node: Node, found: Survey) -> Finding:
    is_new = node.seed.exists() or bool(found.failures and not node.has_met_leader)
    if found.has_journal is None or (not found.has_journal and is_new):
        fix = "Start the other servers, and let them reach each other 2000 above the clients' port (6222)"
        return Finding("journal", "fail", "JetStream does not answer, or has too few servers", fix)
    if not found.has_journal:
        fix = "In a new cluster, start the first controller. Otherwise run 'xce restore' on the one that last led"
        return Finding("journal", "fail", "Its stream does not exist", fix)
    if found.lagging:
        return Finding(
            "journal", "warn", f"The copy on {first_names(found.lagging)} is behind", "Run 'xce doctor' there"
        )
    return Finding("journal", "ok", "Every copy of its stream is current")


def _check_membership(node: Node) -> Iterator[Finding]:
    before = time.time()
    try:
        roster = ask(node, "roster", _TIMEOUT)
        answered = time.time()
        status = ask(node, "status")
    except XceError as error:
        yield Finding("leader", "fail", str(error), "Fix the problems above, then run 'xce doctor' on a controller")
    else:
        yield from check_members(node, roster, before, answered)
        yield from check_declared_hosts({host["name"]: host["slots"] for host in status["hosts"]}, roster)
        yield from check_licences(status)
        yield from check_elims(status)
        for problem in status.get("elastic_problems", ()):  # a leader of 0.1.0 has none
            yield Finding("elastic", "warn", problem, "See 'badmin rc view', and the provider's own log")
        if "host" in node.roles:
            with suppress(XceError):  # a leader of an earlier release has no such request
                yield from check_containers(convert(ask(node, "containers"), dict[str, Container]))


def check_declared_hosts(configured: dict[str, int], roster: dict[str, Any]) -> Iterator[Finding]:
    """Check for configured hosts that are not members, or have slots and take no jobs. `configured` has the slots."""
    roles = {member["name"]: member["roles"] for member in roster["members"] if not member["revoked"]}
    if unknown := [name for name in configured if name not in roles]:
        meant = nearest(unknown[0], roles)
        fix = "Correct [hosts] in xce.toml and run 'badmin reconfig', or run 'xce cluster add-host'"
        detail = f"In the configuration, but never added to the cluster: {first_names(unknown)}"
        yield Finding("hosts", "warn", detail, fix + (f". Is {unknown[0]} meant to be {meant}?" if meant else ""))
    if jobless := [name for name, slots in configured.items() if slots and "host" not in roles.get(name, ["host"])]:
        fix = "Take them out of [hosts] in xce.toml and run 'badmin reconfig'"
        yield Finding("hosts", "warn", f"In the configuration, but added with --no-jobs: {first_names(jobless)}", fix)


def check_members(node: Node, roster: dict[str, Any], sent: float, answered: float) -> Iterator[Finding]:
    members = [member for member in roster["members"] if not member["revoked"]]
    reporting = [member for member in members if member["status"] == "ok"]
    yield Finding("leader", "ok", f"{roster['leader']} leads")

    for status, detail, fix in (
        ("unavail", "Unavailable", "See 'xce cluster hosts', and run 'xce doctor' there"),
        ("never_joined", "Not joined yet", "Run 'xce join BUNDLE' there, or 'xce cluster revoke' here"),
        ("refused", "Refused", "'xce cluster hosts' has the reason"),
    ):
        if names := [member["name"] for member in members if member["status"] == status]:
            yield Finding("hosts", "warn", f"{detail}: {first_names(names)}", fix)
    if unhealthy := [member["name"] for member in reporting if member["problem"]]:
        yield Finding(
            "hosts", "warn", f"Reporting a problem: {first_names(unhealthy)}", "'xce cluster hosts' has the reason"
        )
    elif len(reporting) == len(members):
        yield Finding("hosts", "ok", f"{len(reporting)} of {len(members)} are connected")

    yield _check_versions(reporting)

    offsets = {member["name"]: member["clock_offset"] or 0 for member in reporting}
    offsets[node.name] = min(max(sent - roster["now"], 0), answered - roster["now"])  # the smallest offset that fits
    if skewed := [f"{name} ({offset:+.0f} s)" for name, offset in offsets.items() if abs(offset) > _CLOCK_TOLERANCE]:
        yield Finding("clocks", "warn", f"Offset from the leader's clock: {first_names(skewed)}", _SYNC_CLOCKS)
    else:
        yield Finding("clocks", "ok", f"Within {_CLOCK_TOLERANCE} s of the leader's")


def _check_versions(members: list[dict[str, Any]]) -> Finding:
    names: dict[str, list[str]] = {}
    for member in members:
        names.setdefault(release_of(member["version"]), []).append(member["name"])
    if names.keys() <= {VERSION}:
        return Finding("version", "ok", f"XCE {VERSION}")
    running = "; ".join(f"{release} runs on {first_names(names[release])}" for release in sorted(names))
    fix = "Upgrade one machine at a time, controllers first: install, then run 'xce cluster stop' and 'start'"
    return Finding("version", "warn", f"XCE {VERSION} is installed here, and {running}", fix)
