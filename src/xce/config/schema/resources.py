"""The keys of the site's own resources, licences among them."""

from typing import Annotated, Literal

from msgspec import Struct

from xce.config import values as v
from xce.config.keys import Key, table_reader
from xce.resreq.tree import Scope

ResourceType = Literal["number", "boolean", "string"]


class Flexlm(Struct, frozen=True):
    """The FlexLM feature that a shared resource follows: `[resources.NAME.flexlm]`."""

    command: Annotated[str, Key(v.text, "required")]
    """A shell command that prints what `lmstat -a` does. Resources with the same command share its runs."""
    feature: Annotated[str, Key(v.word, "the resource's name")]
    """The feature's name at the licence server."""
    interval: Annotated[float, Key(v.positive(v.duration))] = 60
    """The time between two runs. A run may take as long, or 10 s if that is more."""

    @property
    def time_limit(self) -> float:
        return max(self.interval, 10)


class Resource(Struct, frozen=True):
    """A resource that the site defines: `[resources.NAME]`."""

    type: Annotated[ResourceType, Key(v.choice("type", ResourceType), "required without `shared` or `flexlm`")]
    """Jobs can reserve a number."""
    shared: Annotated[float | None, Key(v.amount)] = None
    """The amount that the whole cluster shares, such as licences; implies `"number"`. Without it, each host has its
    own."""
    per: Annotated[Scope | None, Key(v.choice("scope", Scope), "job if shared, else host")] = None
    """What `rusage` means without a suffix."""
    description: Annotated[str, Key(v.text)] = ""
    """Shown by `lsinfo`."""
    flexlm: Annotated[Flexlm | None, Key(table_reader(Flexlm))] = None
    """The [table](#resourcesnameflexlm) that makes it follow a licence server. `shared` is then only its total in
    simulations."""
    elim: Annotated[bool, Key(v.flag)] = False
    """An [elim](../admin/site-hooks.md#elim) reports its value. A configured amount then serves only the simulator."""
    elim_hosts: Annotated[tuple[str, ...], Key(v.names, "the leader if shared, else all")] = ()
    """The hosts and host groups whose elims report it. If it is shared, only the first that answers does."""
    increasing: Annotated[bool, Key(v.flag)] = False
    """An elim's number grows as a host gets busier, like `r1m`: `order` prefers the lowest, and `rusage` adds to it."""
