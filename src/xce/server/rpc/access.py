"""Who may make each request. One that is not listed here is refused to everybody."""

from enum import Enum

from xce.config.schema import Config
from xce.model.errors import NotPermitted


class Access(Enum):
    ANYONE = "It changes nothing, and tells nothing of any job's command, environment or output"
    AS_CALLER = "Its handler acts, or shows, as far as the caller's own rights go"
    ADMINISTRATORS = "For them alone"


REQUESTS = {
    **dict.fromkeys(
        ("census", "cluster", "environment", "events", "hosts", "levels", "options", "roster", "shares", "status"),
        Access.ANYONE,
    ),
    **dict.fromkeys(("act", "export", "job", "jobs", "submit", "trace", "usage", "wait", "why"), Access.AS_CALLER),
    **dict.fromkeys(("owner", "program"), Access.AS_CALLER),
    **dict.fromkeys(
        ("sweep_follow", "sweep_kill", "sweep_release", "sweep_rerun", "sweep_store", "sweep_submit"), Access.AS_CALLER
    ),
    **dict.fromkeys(("add_host", "down", "reload", "revoke_host"), Access.ADMINISTRATORS),
}


def check(request: str, user: str, config: Config) -> None:
    access = REQUESTS.get(request)
    if access is None:
        raise NotPermitted(f"Nobody has been given the right to ask for {request}")
    if access is Access.ADMINISTRATORS and user not in config.admins:
        raise NotPermitted("User permission denied: only the cluster's administrators may do that")
