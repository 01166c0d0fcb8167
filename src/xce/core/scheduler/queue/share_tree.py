"""The fair share tree: the nodes that a user's jobs are charged to, and each node's shares."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from xce.config.schema import Config, ShareLevel

Consumer = tuple[str, str, str]  # project, group and user; "" for no group
Step = tuple[ShareLevel, str, float]  # a node's level, name and shares


@dataclass(slots=True, eq=False)
class Node:
    """A project, group or user in the share tree."""

    level: ShareLevel
    name: str
    shares: float
    children: dict[Step, "Node"] = field(default_factory=dict)


Path = tuple[Node, ...]  # from the root to a leaf. A leaf's jobs are served in first-come order


class ShareTree:
    """A share tree, built from `share_levels` or from LSF's share assignments. Nodes are made when first needed."""

    def __init__(self, config: Config, assignments: Mapping[str, float]) -> None:
        self._config, self._assignments = config, assignments
        self.root = Node("group", "", 1.0)
        self._paths: dict[Consumer, Path] = {}

    def path(self, consumer: Consumer) -> Path:
        if consumer not in self._paths:
            nodes = [self.root]
            for step in self._steps(*consumer):
                nodes.append(nodes[-1].children.setdefault(step, Node(*step)))
            self._paths[consumer] = tuple(nodes)
        return self._paths[consumer]

    def _steps(self, project: str, group: str, user: str) -> list[Step]:
        config = self._config
        steps: dict[ShareLevel, Step] = {
            "project": ("project", project, config.projects[project].shares if project in config.projects else 1.0),
            "group": ("group", group, config.groups[group].shares if group else 1.0),
            "user": ("user", user, config.user_shares.get(user, 1.0)),
        }
        if not self._assignments:
            return [steps[level] for level in config.share_levels]
        above = [steps["project"]] if "project" in config.share_levels else []
        return [*above, *self._assigned(self._assignments, group, user)]

    def _assigned(self, assignments: Mapping[str, float], group: str, user: str) -> Iterator[Step]:
        """The steps to a user's leaf. The user's own assignment wins, then a group's, then `default` or `others`."""
        groups = self._config.groups
        named = {key: name for key in assignments if (name := key.removesuffix("@")) in groups}
        own = [key for key, name in named.items() if user in groups[name].members]
        if user in assignments and user not in named:
            yield "user", user, assignments[user]
        elif own:
            key = next((key for key in own if self._leads_to(named[key], group)), own[0])
            if key != named[key]:
                yield "user", user, assignments[key]
                return
            yield "group", key, assignments[key]
            if groups[key].member_shares:
                yield from self._assigned(groups[key].member_shares, group, user)
        elif "others" in assignments and "default" not in assignments:
            yield "group", "others", assignments["others"]
            if "others" in groups and groups["others"].member_shares:  # a real group of that name, which is no leaf
                yield "user", user, groups["others"].member_shares.get("default", 0.0)
        else:
            yield "user", user, assignments.get("default", 0.0)

    def _leads_to(self, name: str, group: str) -> bool:
        """Whether `name` is that group, or gives it shares, directly or through subgroups."""
        groups = self._config.groups
        below = (key.removesuffix("@") for key in groups[name].member_shares)
        return name == group or any(each != name and self._leads_to(each, group) for each in below if each in groups)
