"""Warns about or bans private clusters on a machine that belongs to a shared one."""

import os

from xce.client import wire

NODE_FILE = "node.toml"
FIXTURE_FILE = "pytest-fixture"  # marks the home of a test's cluster

# It has no path, digit or angle bracket: some tools take the first number of bsub's merged streams as the job's id.
_SCRIPT_WARNING = (
    "XCE_HOME is set, so jobs go to a private cluster, which runs them on this machine. "
    "Unset XCE_HOME to use the shared cluster"
)


def ban_file() -> str:
    """The path of the file that bans private clusters on this machine. Its text is shown to users."""
    return os.path.join(os.path.dirname(wire.SITE_FILE), "no-private-clusters")


def bypass_warning() -> str | None:
    """A warning if XCE_HOME selects a private cluster although the machine has joined a shared one."""
    if not os.environ.get("XCE_HOME") or os.environ.get("XCE_SERVER") or not os.path.exists(wire.SITE_FILE):
        return None
    if os.path.exists(os.path.join(home := wire.private_home(), NODE_FILE)):
        return None
    return (
        f"XCE_HOME is set, so your commands go to the private cluster in {home}, which runs jobs on this machine. "
        "Unset XCE_HOME to use the shared cluster"
    )


def before_submitting(command: str) -> None:
    """Enforce the ban, or warn. Jobs of the private cluster and tests with the pytest fixture get no warning."""
    if wire.site_socket() is not None:
        return
    check_allowed()
    if warning := bypass_warning():
        home = wire.private_home()
        is_its_job = os.environ.get("LSB_DJOB_HOSTFILE", "").startswith(f"{home}/")
        if not is_its_job and not os.path.exists(os.path.join(home, FIXTURE_FILE)):
            os.write(2, os.fsencode(f"{command}: {warning if os.isatty(2) else _SCRIPT_WARNING}\n"))


def check_allowed() -> None:
    try:
        with open(ban_file(), encoding="utf-8-sig", errors="replace") as file:
            reason = " ".join(file.read(2000).split())
    except FileNotFoundError:
        return
    except OSError:
        if not os.path.lexists(ban_file()):
            return
        reason = ""
    advice = "Unset XCE_HOME to use the shared cluster." if bypass_warning() else ""
    raise wire.ClientError(
        " ".join(filter(None, [f"Private clusters are not allowed on this machine ({ban_file()}).", advice, reason]))
    )


def check_may_start(home: str) -> None:
    """Raise ClientError if no private daemon may be started in `home`."""
    if os.path.exists(os.path.join(home, NODE_FILE)):
        raise wire.ClientError(
            f"{home} belongs to a node of a shared cluster. Unset XCE_HOME, and run 'xce cluster start --dir {home}'"
        )
    check_allowed()
