"""The Unix account that a job runs under.

A shepherd that root started stays root, so its job cannot signal it. It impersonates the job's owner while it uses the
owner's paths, and its children drop privileges permanently.
"""

import os
import pwd
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from time import monotonic

from xce.worker.job_setup.failures import CannotStart

_CACHE_SECONDS = 5.0  # seconds, so that an array queries the directory service once


class Account:
    """The account of this process, for which changing user does nothing."""

    is_other = False

    def __init__(self, uid: int, entry: pwd.struct_passwd | None) -> None:
        self.uid = uid
        self.name = entry.pw_name if entry else str(uid)  # a container's user may have no name
        self.defaults = {b"PATH": b"/usr/local/bin:/usr/bin:/bin"}
        """The variables that a job has even when it was submitted with no environment."""
        if entry:
            name = os.fsencode(entry.pw_name)
            self.defaults |= {b"HOME": os.fsencode(entry.pw_dir), b"USER": name, b"LOGNAME": name}

    def impersonate(self) -> AbstractContextManager[None]:
        """A context in which files are accessed with this account's permissions."""
        return nullcontext()

    def become(self) -> None:
        """Switch this process to the account permanently."""

    def chown(self, fd: int) -> None:
        """Make the account the owner of a file, pipe or terminal, so that it can open it by name."""


class OtherAccount(Account):
    """Another user's account, which only root can switch to."""

    is_other = True

    def __init__(self, entry: pwd.struct_passwd) -> None:
        super().__init__(entry.pw_uid, entry)
        self._gid = entry.pw_gid
        self._groups = os.getgrouplist(entry.pw_name, entry.pw_gid)

    @contextmanager
    def impersonate(self) -> Iterator[None]:
        """Change only the effective ids. The real and saved ids stay root's, so the user cannot signal the shepherd."""
        groups, gid = os.getgroups(), os.getegid()
        try:
            os.setgroups(self._groups)
            os.setegid(self._gid)
            os.seteuid(self.uid)
        except OSError as error:
            _back_to_root(groups, gid)
            raise CannotStart(f"This host cannot act as user {self.name}: {error.strerror}.") from None
        try:
            yield
        finally:
            _back_to_root(groups, gid)

    def become(self) -> None:
        os.setgroups(self._groups)
        os.setresgid(self._gid, self._gid, self._gid)
        os.setresuid(self.uid, self.uid, self.uid)

    def chown(self, fd: int) -> None:
        os.fchown(fd, self.uid, -1)


def _back_to_root(groups: list[int], gid: int) -> None:
    os.seteuid(0)
    os.setegid(gid)
    if os.getgroups() != groups:  # a user namespace may forbid the call
        os.setgroups(groups)


@cache
def own_account() -> Account:
    uid = os.getuid()
    try:
        return Account(uid, pwd.getpwuid(uid))
    except KeyError:
        return Account(uid, None)


_recent: dict[str, tuple[float, Account]] = {}


def account_of(user: str, *, allow_root: bool) -> Account:
    """The account under which this host may run `user`'s jobs."""
    account = own_account()
    if user != account.name:
        if account.uid != 0:
            raise CannotStart(f"This host runs only the jobs of {account.name}, because root did not start XCE there.")
        account = _look_up(user)
    if account.uid == 0 and not allow_root:
        raise CannotStart(f"User {user} is root on this host, and the cluster does not run root's jobs.")
    return account


def _look_up(user: str) -> Account:
    if user not in _recent or monotonic() > _recent[user][0]:
        try:
            account = OtherAccount(pwd.getpwnam(user))
        except (KeyError, ValueError):
            # Not a HostFault, or one user without an account could get every host quarantined.
            raise CannotStart(f"This host has no account for user {user}.") from None
        _recent.clear()
        _recent[user] = (monotonic() + _CACHE_SECONDS, account)
    return _recent[user][1]
