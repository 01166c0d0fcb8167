"""Generates the configuration of NATS. Values are written as JSON, so no name or path can inject syntax."""

import json
from collections.abc import Iterable
from pathlib import Path

from xce.cluster.admin.certificates import nats_user
from xce.cluster.admin.plan import Member, Plan
from xce.cluster.transport.subjects import Subjects

ACCOUNT_FILE = "xce-account.conf"
TRUSTED = "trusted"  # .pem: the authority, and the keys with which leaders have signed for hosts
OPERATOR = "xce.operator"  # whoever has the authority's key. No member's token has a dot
JSZ, REMOVE_SERVER = "$SYS.REQ.SERVER.PING.JSZ", "$JS.API.SERVER.REMOVE"

_VARZ = "$SYS.REQ.SERVER.PING.VARZ"


def survey_subject(cluster: str) -> str:
    """The subject on which each server answers a controller with its version, settings and time."""
    return f"xce.{cluster}.survey"


def account(cluster: str, members: Iterable[Member], *, surveyed: bool = False) -> str:
    """The body of the cluster's NATS account: one user for each member that is not revoked."""
    users = "".join(f"  {_text(_user(cluster, member))}\n" for member in members if not member.revoked)
    survey = {"service": {"account": "SYS", "subject": _VARZ}, "to": survey_subject(cluster)}
    imports = f"imports: [{_text(survey)}]\n" if surveyed else ""
    return f"# Written by XCE from the cluster's roster.\njetstream: enabled\n{imports}users: [\n{users}]\n"


def _user(cluster: str, member: Member) -> dict[str, object]:
    publish, subscribe = Subjects(cluster).permissions(member.token, member.roles)
    if "controller" in member.roles:
        publish = [*publish, survey_subject(cluster)]
    return {"user": nats_user(member.token), "permissions": {"publish": publish, "subscribe": subscribe}}


def server(plan: Plan, name: str, folder: Path) -> str:
    """The whole configuration of one of XCE's own servers, whose files are in `folder`."""

    def tls(stem: str, authority: str, check: str) -> dict[str, object]:
        files = {"cert_file": f"{stem}.pem", "key_file": f"{stem}.key", "ca_file": f"{authority}.pem"}
        return {**{key: str(folder / file) for key, file in files.items()}, check: True, "timeout": 5}

    address = plan.servers[name]
    settings: dict[str, object] = {
        "server_name": name,
        "listen": str(address.listener),
        "tls": tls("server", TRUSTED, "verify_and_map"),
        # By default NATS syncs every two minutes, and limits itself to most of the room that it found at its start.
        "jetstream": {"store_dir": str(folder), "sync_interval": "always", "max_file_store": 2**50},
        "ping_interval": "10s",
        "system_account": "SYS",
    }
    if not plan.is_standalone(name):
        settings["cluster"] = {
            "name": plan.cluster,
            "listen": str(address.route.listener),
            # Servers tell each other of their peers. By default they tell an IP address, which no certificate names.
            "advertise": str(address.route),
            "routes": [f"tls://{other.route}" for other in plan.servers.values() if other != address],
            # A route has every permission, so routes have their own CA, which signs no host's certificate.
            "tls": tls("route", "route-ca", "verify"),
            "no_advertise": True,
        }
    export = {"service": _VARZ, "response_type": "stream", "accounts": ["XCE"]}
    rights = {"publish": [JSZ, REMOVE_SERVER], "subscribe": [f"{Subjects(plan.cluster).inbox(OPERATOR)}.>"]}
    system = {"exports": [export], "users": [{"user": nats_user(OPERATOR), "permissions": rights}]}
    return "\n".join(
        [
            "# Written by XCE each time this node starts.",
            *(f"{key}: {_text(value, indent=2)}" for key, value in settings.items()),
            "accounts: {",
            f"  SYS: {_text(system)}",
            f"  XCE: {{\n    include {ACCOUNT_FILE}\n  }}",
            "}\n",
        ]
    )


def for_site(cluster: str) -> str:
    """The configuration that a site adds to its own NATS servers."""
    return f"""\
jetstream {{
  sync_interval: always
}}
tls {{
  verify_and_map: true
  ca_file: "clients-ca.pem"  # your present one, with XCE's ca.pem appended
}}
accounts {{
  XCE_{cluster} {{
    include {ACCOUNT_FILE}
  }}
}}"""


def _text(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False)  # NATS knows no \u escapes
