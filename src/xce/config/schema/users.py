"""The keys of users, groups, projects and job groups, and of the limits on their jobs."""

from typing import Annotated, Literal

from msgspec import Struct
from msgspec.structs import replace

from xce.config import values as v
from xce.config.keys import Key, Ref
from xce.model.changes import UnixMembers

Dimension = Literal["user", "group", "queue", "project", "host", "application"]


class Limit(Struct, frozen=True):
    """A resource allocation limit: `[limits.NAME]`. It applies to the jobs that match every non-empty list."""

    name: str
    amounts: dict[str, int]  # `slots`, `jobs` or a resource, in the units of `resreq.names.scale`
    users: Annotated[tuple[str, ...], Key(v.names, "all")] = ()
    """Users and groups whose jobs count."""
    groups: Annotated[tuple[str, ...], Key(Ref.GROUPS, "all")] = ()
    """Groups whose jobs count."""
    queues: Annotated[tuple[str, ...], Key(Ref.QUEUES, "all")] = ()
    """Queues whose jobs count."""
    projects: Annotated[tuple[str, ...], Key(v.names, "all")] = ()
    """Projects whose jobs count."""
    hosts: Annotated[tuple[str, ...], Key(Ref.HOSTS, "all")] = ()
    """Hosts on which jobs count."""
    per: Annotated[tuple[Dimension, ...], Key(v.many(v.choice("dimension", Dimension)))] = ()
    """Each user, group and so on gets the whole amount. Once the file declares a project, those that it neither
    declares nor lists in the limit count as `default`."""
    except_users: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Users and groups whose jobs do not count."""
    except_projects: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Projects whose jobs do not count."""
    applications: Annotated[tuple[str, ...], Key(Ref.APPLICATIONS, "all")] = ()
    """Application profiles whose jobs count. With this or `per = "application"`, jobs without a profile do not."""


class Group(Struct, frozen=True):
    """A user group: `[groups.NAME]`. `members` holds those of the file, and then `from_unix`."""

    members: Annotated[tuple[str, ...], Key(v.names)] = ()
    """User names. Without `-G`, a user's share is in the first group that lists them."""
    shares: Annotated[float, Key(v.shares)] = 1.0
    """Its weight in fair share."""
    member_shares: Annotated[dict[str, float], Key(Ref.SHARE_ASSIGNMENTS)] = {}
    """[Share assignments](../admin/fair-share.md#share-assignments) within the group."""
    max_pending_jobs: Annotated[int | None, Key(v.whole(), "no limit")] = None
    """The most pending jobs of all members together."""
    unix_groups: Annotated[tuple[str, ...], Key(v.many(v.unix_group))] = ()
    """[UNIX or LDAP groups](../admin/fair-share.md#unix-and-ldap-groups) whose users are members too."""
    from_unix: tuple[str, ...] = ()  # the members that only `unix_groups` brought in

    def admits(self, user: str) -> bool:
        """Whether the user may name it with -G. Anybody may name a group without members."""
        return user in self.members or not (self.members or self.unix_groups)

    def with_unix_members(self, found: UnixMembers) -> "Group":
        listed = dict.fromkeys(self.members[: len(self.members) - len(self.from_unix)])
        added = dict.fromkeys(user for name in self.unix_groups for user in found.get(name, ()) if user not in listed)
        return replace(self, members=(*listed, *added), from_unix=tuple(added))


class Project(Struct, frozen=True):
    """A project, as `bsub -P` names it: `[projects.NAME]`."""

    priority: Annotated[int, Key(v.priority)] = 0
    """Within a queue, `fcfs` serves higher projects first."""
    shares: Annotated[float, Key(v.shares)] = 1.0
    """Its weight in fair share."""
    members: Annotated[tuple[str, ...] | None, Key(v.names, "all")] = None
    """Users and groups who may name it with `-P`."""


class DeclaredJobGroup(Struct, frozen=True):
    """A job group, as `bsub -g` names it: `[job_groups."/PATH"]`."""

    limit: Annotated[int | None, Key(v.whole(), "no limit")] = None
    """The most running and suspended jobs, with those of its subgroups."""
    owner: Annotated[str, Key(v.name, "the administrators")] = ""
    """The user who may change and delete it and its subgroups."""


class User(Struct, frozen=True):
    """The keys of `[users.NAME]`, which go into `Config.user_shares` and `Config.user_max_pending_jobs`."""

    shares: Annotated[float | None, Key(v.shares, "`1.0`")] = None
    """The user's weight in fair share."""
    max_pending_jobs: Annotated[int | None, Key(v.whole(), "`max_pending_jobs_per_user`")] = None
    """The most pending jobs of this user."""
