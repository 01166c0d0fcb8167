"""Dynamic resources, whose values come from the site's elims.

As in LSF, what jobs reserve is subtracted from the reported amount, whether or not they have begun to use it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from xce.core.scheduler.resources.hosts import HostTable
from xce.core.scheduler.resources.running import RunningJobs
from xce.model.reasons import Code, Reason

_ABOUT_RESOURCES = (Code.SELECT, Code.RESOURCE, Code.SHARED)


class DynamicResources:
    """The latest values, and why others are missing. Both are kept by host, or under None for shared resources."""

    def __init__(self, has_elims: bool) -> None:
        """Without elims, as in the simulator, a resource has its configured amount until another is reported."""
        self._has_elims = has_elims
        self._amounts: defaultdict[str, dict[str | None, float]] = defaultdict(dict)
        self._missing: defaultdict[str, dict[str | None, str]] = defaultdict(dict)
        self._names: set[str] = set()
        self._unset: set[str] = set()  # those that have neither an elim nor a configured value

    def install(self, table: HostTable, running_jobs: RunningJobs) -> None:
        """Apply the values to the ledgers of a new configuration."""
        self._table, self._running_jobs = table, running_jobs
        self._names = {name for name, resource in table.config.resources.items() if resource.elim}
        if self._names and not self._has_elims:
            own = {name for host in table.hosts for name in host.resources}
            self._unset = {name for name in self._names - own if not table.config.resources[name].shared}
        for known in (self._amounts, self._missing):
            for name in known.keys() - self._names:
                del known[name]
        for name in table.has_value:
            for host in table.names if table.config.resources[name].shared is None else (None,):
                if self._has_elims or host in self._amounts[name]:
                    self._apply(name, host)

    def follow_host(self, host: str) -> None:
        """Apply the values to a host that was added or changed, or forget those of one that was removed."""
        if host not in self._table.ids:
            for name in self._names:
                self._amounts[name].pop(host, None)
                self._missing[name].pop(host, None)
            return
        self._unset -= self._table.config.hosts[host].resources.keys()
        for name, has_value in self._table.has_value.items():
            if self._table.config.resources[name].shared is not None:
                has_value[self._table.ids[host]] = not self._has_elims or None in self._amounts[name]
            elif self._has_elims or host in self._amounts[name]:
                self._apply(name, host)

    def report(self, host: str | None, amounts: Mapping[str, float], missing: Mapping[str, str]) -> bool:
        """Take new values, and return whether any amount has changed."""
        changed = [name for name in amounts if self._amounts[name].get(host) != amounts[name]]
        for name in amounts:
            self._amounts[name][host] = amounts[name]
        changed += [name for name in missing if self._amounts[name].pop(host, None) is not None]
        for name in self._names if host else amounts:
            self._missing[name].pop(host, None)
        for name in missing:
            self._missing[name][host] = missing[name]
        for name in self._table.has_value.keys() & changed:
            self._apply(name, host)
        return bool(changed)

    def amounts(self, host: str) -> dict[str, float]:
        """The reported amounts of a host's resources, and of the shared ones."""
        found = {name: self._amounts[name].get(host, self._amounts[name].get(None)) for name in self._table.has_value}
        return {name: amount for name, amount in found.items() if amount is not None}

    def may_change(self, reasons: list[Reason]) -> bool:
        """Whether an elim's next report may end one of these pending reasons."""
        return self._has_elims and any(map(self._named_in, reasons))

    def explained(self, reasons: list[Reason]) -> list[Reason]:
        """Add to each reason why the resources that it names have no value."""
        return (
            [replace(reason, text=reason.text + self._note(reason)) for reason in reasons] if self._names else reasons
        )

    def _note(self, reason: Reason) -> str:
        notes = ""
        for name in self._named_in(reason):
            missing = {host: why for host, why in self._missing[name].items() if not host or host in self._table.ids}
            if missing:
                host, why = next(iter(missing.items()))
                others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
                notes += f"; {name} has no value{f' on {host}{others}' if host else ''}: {why}"
            elif name in self._unset and not self._amounts[name]:
                notes += f"; the simulator runs no elim, and the configuration gives {name} no value"
        return notes

    def _named_in(self, reason: Reason) -> list[str]:
        words = re.findall(r"\w+", reason.subject) if reason.code in _ABOUT_RESOURCES else ()
        return sorted(self._names.intersection(words))

    def _apply(self, name: str, host: str | None) -> None:
        is_shared = self._table.config.resources[name].shared is not None
        if is_shared == (host is None) and (host is None or host in self._table.ids):
            number = None if host is None else self._table.ids[host]
            self._running_jobs.report_dynamic(name, number, self._amounts[name].get(host))
