"""Loads the plugins that a configuration names, and calls their hooks."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from xce.config.schema import Config
from xce.core.scheduler.placement.allocators import Allocator, Parallel, Serial
from xce.core.scheduler.queue.fairshare import FairShare
from xce.core.scheduler.queue.pickers import ByKey, FirstCome, JobOrder, Smallest
from xce.core.scheduler.queue.predicted import Predicted
from xce.model.errors import ConfigError

log = logging.getLogger(__name__)

Factories = Mapping[str, Mapping[str, Callable[[], Any]]]  # by kind ("pickers"), then by name
HOOKS = ("prepare_allocation", "job_updated", "queue_updated", "usage_reported")


class Plugins:
    """The pickers, allocators and hooks of one configuration.

    A plugin that `earlier` has already loaded is kept, with its state.
    """

    def __init__(self, config: Config, fair_share: FairShare, extra: Factories, earlier: "Plugins | None") -> None:
        self._extra, self._earlier = extra, earlier._made if earlier else {}
        self._made: dict[tuple[str, str], Any] = {}
        first_come = FirstCome()
        pickers = {
            "fcfs": first_come,
            "builtin_fcfs": first_come,
            "fairshare": fair_share,
            "smallest": Smallest(config),
            "predicted": Predicted(config),
        }
        self.built_in_pickers = [name for name in pickers if not name.startswith("builtin_")]
        self.pickers: dict[str, JobOrder] = {
            name: pickers.get(name) or ByKey(self._make("pickers", name, pickers, "key"))  # type: ignore[misc]
            for name in dict.fromkeys([config.picker, *(queue.picker for queue in config.queues.values())])
            if name
        }
        allocators: dict[str, Allocator] = {"serial": Serial(), "parallel": Parallel()}
        self.allocators: list[Allocator] = [
            allocators.get(name) or self._make("allocators", name, allocators, "plans") for name in config.allocators
        ]
        for name in config.observers:
            self._make("observers", name, {}, None)
        self.hooks = {hook: [getattr(p, hook) for p in self._made.values() if hasattr(p, hook)] for hook in HOOKS}

    def _make(self, kind: str, name: str, built_in: Mapping[str, object], method: str | None) -> Any:
        plugin = self._earlier.get((kind, name))
        if plugin is None:
            factories = {**_installed(kind), **self._extra.get(kind, {})}
            if name not in factories:
                known = ", ".join(sorted([*built_in, *factories])) or "none"
                raise ConfigError(f"There is no {kind[:-1]} named {name!r}. The known ones: {known}")
            try:
                plugin = factories[name]()
            except Exception as error:
                raise ConfigError(f"The {kind[:-1]} {name!r} could not be loaded: {error!r}") from error
            if method and not hasattr(plugin, method):
                raise ConfigError(f"The {kind[:-1]} {name!r} has no method {method}()")
        self._made[kind, name] = plugin
        return plugin

    def set_cluster_slots(self, slots: int) -> None:
        """Tell the pickers that judge a job's width by the cluster's."""
        for picker in self.pickers.values():
            if isinstance(order := picker.in_turn if isinstance(picker, FairShare) else picker, Predicted):
                order.set_cluster_slots(slots)

    def tell(self, hook: str, *arguments: object) -> None:
        """Call an observer hook on every plugin that has it. A failure is logged and changes nothing."""
        for call in self.hooks[hook]:
            try:
                call(*arguments)
            except Exception:
                log.exception("a plugin's %s hook failed", hook)


def _installed(kind: str) -> dict[str, Callable[[], Any]]:
    from importlib.metadata import EntryPoint, entry_points  # slow to import, and most clusters have no plugin

    def factory(point: EntryPoint) -> Callable[[], Any]:
        return lambda: point.load()()

    return {point.name: factory(point) for point in entry_points(group=f"xce.{kind}")}
