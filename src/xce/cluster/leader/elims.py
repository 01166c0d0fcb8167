"""The leader's part in elims: it assigns resources to nodes, and gives their values to the scheduler."""

from msgspec.structs import replace

from xce.cluster.leader.heartbeats import HeartbeatTracker
from xce.cluster.leader.membership import Members
from xce.commands.conf_files import conf_environment
from xce.config.schema import Host
from xce.core import Controller
from xce.protocol.elims import ElimReport, ElimSettings
from xce.server.elim_reports import elim_settings, per_host_resources, problems_of, read_elim_values, shared_resources


class ElimAssignments:
    """Chooses the node that reports each shared resource: the first of its `elim_hosts` to answer, or the leader."""

    def __init__(self, controller: Controller, members: Members, heartbeats: HeartbeatTracker, leader: str) -> None:
        self._controller, self._members, self._heartbeats, self._leader = controller, members, heartbeats, leader
        self._reporters: dict[str, str] = {}  # by resource; empty while none of its hosts is reachable
        self._problems: dict[str, list[str]] = {}  # by node
        self._config = controller.config
        self._own_resources: dict[str, list[str]] = {}  # by node, under `_config`; finding them searches host groups

    def review(self) -> set[str]:
        """Choose the reporters again, and return the nodes whose settings have changed."""
        config, before = self._controller.config, self._reporters
        self._reporters = {name: self._choose(config.resources[name].elim_hosts) for name in shared_resources(config)}
        changed = {name: node for name, node in self._reporters.items() if node != before.get(name)}
        for name, node in changed.items():
            why = f"the elims of {node} have not reported it yet" if node else "none of its elim_hosts answers"
            self._controller.report_elim(None, {}, {name: why})
        return {*changed.values(), *(before.get(name, "") for name in changed)} - {""}

    def settings(self, node: str, conf_dir: str) -> ElimSettings:
        names = [*self._own(node), *self._shared(node)]
        return elim_settings(self._controller.config, names, node == self._leader, conf_environment(conf_dir))

    def apply(self, node: str, report: ElimReport | None, machine: Host | None) -> Host | None:
        """Apply a node's report. Returns its machine with the booleans and strings that its elims now give it."""
        config = self._controller.config
        assigned, report = (self._own(node), self._shared(node)), report or ElimReport()
        if not any(assigned):
            self._problems.pop(node, None)
            return machine
        own, shared = (read_elim_values(report, names, config) for names in assigned)
        self._controller.report_elim(node, own.amounts, own.missing)
        missing = {name: f"on {node}, {why}" for name, why in shared.missing.items()}
        self._controller.report_elim(None, shared.amounts, missing)
        self._problems[node] = problems_of(report, own.missing | shared.missing)
        if machine is None:
            return None
        kept = {name: value for name, value in machine.resources.items() if name not in own.missing}
        return replace(machine, resources=kept | own.features)

    def problems(self) -> list[str]:
        unassigned = [name for name, node in self._reporters.items() if not node]
        nodes = sorted(node for node, problems in self._problems.items() if problems and self._is_reachable(node))
        return [
            *(f"{name} has no value: none of its elim_hosts answers" for name in unassigned),
            *(f"On {node}, {problem}" for node in nodes for problem in self._problems[node]),
        ]

    def _choose(self, listed: tuple[str, ...]) -> str:
        groups = self._controller.config.host_groups
        nodes = (node for name in listed or (self._leader,) for node in groups.get(name, (name,)))
        return next(filter(self._can_report, nodes), "")

    def _can_report(self, node: str) -> bool:
        channel = self._heartbeats.channel(node)
        return channel is not None and channel.level > 0 and self._is_reachable(node)  # level 0 runs no elims

    def _is_reachable(self, node: str) -> bool:
        member = self._members.by_name.get(node)
        return member is not None and self._heartbeats.of(member).is_reachable

    def _own(self, node: str) -> list[str]:
        member = self._members.by_name.get(node)
        if not (member and member.runs_jobs):
            return []
        if (config := self._controller.config) is not self._config:
            self._config, self._own_resources = config, {}
        if node not in self._own_resources:
            self._own_resources[node] = per_host_resources(config, node)
        return self._own_resources[node]

    def _shared(self, node: str) -> list[str]:
        return [name for name, reporter in self._reporters.items() if reporter == node]
