"""Changes to job groups: by bgadd, bgmod and bgdel, and by the configuration."""

from msgspec.structs import replace

from xce.core.job_groups.tree import Group, GroupTree
from xce.core.outbox import Outbox
from xce.core.scheduler.scheduler import Scheduler
from xce.model.errors import NotPermitted, WrongState, XceError
from xce.model.job_groups import DECLARED, JobGroup, parent_path

MAX_OWNED = 20_000  # groups of a user who is no administrator


class GroupAdministration:
    """Checks and applies changes to job groups. Paths must be valid."""

    def __init__(self, tree: GroupTree, scheduler: Scheduler, outbox: Outbox) -> None:
        self._tree, self._scheduler, self._outbox = tree, scheduler, outbox

    def follow_config(self) -> None:
        """Apply the entries of `[job_groups]` that differ from the last ones applied. Commands override the others."""
        tree, changes = self._tree, self._outbox.changes.job_groups
        declared = {path: JobGroup(each.owner, each.limit) for path, each in self._scheduler.config.job_groups.items()}
        for path in sorted(declared.keys() | tree.declared.keys()):
            record, before = declared.get(path), tree.declared.get(path)
            if record != before:
                changes[DECLARED + path] = record
                if record:
                    self._declare(path, record)
                elif (group := tree.groups.get(path)) and group.record == before:
                    tree.update(group, JobGroup(group.record.owner, is_implicit=True))
        tree.declared = declared

    def _declare(self, path: str, record: JobGroup) -> None:
        """Its implicit parents become the administrators', or whoever first submitted to them could lift its limit."""
        group = self._tree.create(path, "")
        self._tree.update(group, record)
        for parent in group.lineage[1:]:
            if parent.record.is_implicit and parent.record.owner:
                self._tree.update(parent, replace(parent.record, owner=""))

    def add(self, by: str, path: str, limit: int | None) -> None:
        if path in self._tree.groups:
            raise WrongState(f"{path}: Job group already exists")
        owner = self._tree.new_owner(path, by)
        if owner != by and all(each.record.owner != by for each in self._tree.existing_lineage(path)):
            whose = owner or "the administrators"
            raise NotPermitted(f"{path}: User permission denied: the site's default job group gives it to {whose}")
        self._check_limit(path, limit)
        self._check_can_own(by)
        self._tree.update(self._tree.create(path, by), JobGroup(by, limit))

    def set_limit(self, by: str, path: str, limit: int | None) -> None:
        group = self._group_to_change(by, path)
        self._check_limit(path, limit)
        if group.record.is_implicit:
            self._check_can_own(by)
        self._tree.update(group, JobGroup(group.record.owner, limit))

    def set_owner(self, by: str, path: str, owner: str) -> None:
        group = self._group_to_change(by, path)
        self._check_can_own(owner)
        self._tree.update(group, replace(group.record, owner=owner))

    def delete(self, by: str, path: str) -> None:
        group = self._group_to_change(by, path)
        if not group.is_empty:
            raise WrongState(f"{path}: Job group has unfinished jobs; bjobs -u all -g {path} lists them")
        for each in reversed(list(group.subtree())):
            self._tree.remove(each)

    def _group_to_change(self, by: str, path: str) -> Group:
        if (group := self._tree.groups.get(path)) is None:
            raise XceError(f"{path}: Job group does not exist")
        if by not in self._scheduler.config.admins and not self._tree.is_owner(by, path):
            owner = group.record.owner or "the administrators"
            raise NotPermitted(f"{path}: User permission denied: the job group belongs to {owner}")
        return group

    def _check_limit(self, path: str, limit: int | None) -> None:
        above = path
        while limit is not None and (above := parent_path(above)):
            parent = self._tree.groups.get(above)
            if parent and (most := parent.record.limit) is not None and limit > most:
                raise XceError(f"{path}: A job group's limit cannot exceed its parent's, and {above} allows {most:,}")

    def _check_can_own(self, user: str) -> None:
        if self._tree.owned[user] >= MAX_OWNED and user not in self._scheduler.config.admins:
            raise XceError(f"User {user} may own {MAX_OWNED:,} job groups; bgdel 0 deletes the empty ones")
