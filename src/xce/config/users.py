"""Reads the [groups] tables and share assignments."""

from collections.abc import Collection

from xce.config import values as v
from xce.config.keys import Ref, table_reader
from xce.config.schema import Group
from xce.config.values import Invalid, Table, under

MAX_GROUP_DEPTH = 32


def assignments(groups: Collection[str]) -> v.Reader[Table]:
    """Return a reader of shares by user, `group`, `group@`, `default` or `others`."""

    def read(value: object) -> Table:
        if not isinstance(value, dict):
            raise v.expected("a table such as { ann = 2, default = 1 }", value)
        shares = v.named(v.shares, value)
        for key in shares:
            if key.endswith("@") and key[:-1] not in groups:
                raise v.unknown("group", key[:-1], groups, key)
        if "default" in shares and "others" in shares:
            raise Invalid("default and others both stand for the remaining users; keep one", "others")
        return shares

    return read


def read_groups(value: object) -> dict[str, Group]:
    read = table_reader(Group, refs={Ref.SHARE_ASSIGNMENTS: assignments(v.table(value))})
    groups = {name: Group(**given) for name, given in v.named(read, value).items()}
    depths: dict[str, int] = {}
    for name, group in groups.items():
        with under(name, "member_shares"):
            subgroups = [key.removesuffix("@") for key in group.member_shares if key != f"{name}@"]
            subgroups = [each for each in subgroups if each in groups]
            if later := next((each for each in subgroups if each not in depths), None):
                raise Invalid(f"a subgroup must stand above its parent in the file, and {later} does not")
            depths[name] = 1 + max(map(depths.__getitem__, subgroups), default=0)
            if depths[name] > MAX_GROUP_DEPTH:
                raise Invalid(f"groups may be nested {MAX_GROUP_DEPTH} deep")
    return groups
