"""Requests for elastic hosts as the journal stores them, and what providers report about their machines."""

from typing import Literal

from msgspec import Struct

from xce.config.schema import ALLOCATION_TYPES, Provider, Template

MachineState = Literal["starting", "joined", "draining", "returning", "returned"]


class Machine(Struct, omit_defaults=True):
    """One machine of a request."""

    id: str  # the provider's
    name: str = ""  # as the provider reports it
    state: MachineState = "starting"
    since: float = 0  # when it entered that state
    end: float | None = None  # when its allocation or its lifetime ends
    host: str = ""  # its name in the cluster, while it is a member
    note: str = ""  # why it is returned
    is_gone: bool = False  # the provider has said that it has ended, or is being taken back

    @property
    def label(self) -> str:
        return self.name or self.id


class HostRequest(Struct, omit_defaults=True):
    """A request for machines. It is stored before the provider is called, and until all its machines are returned.

    It has its own copies of its template and its provider, so that its machines are returned even if those are removed.
    """

    key: str  # XCE's name for it, such as "small-12"
    template: Template
    provider: Provider
    count: int
    time: float
    provider_id: str | None = None  # None until the provider has accepted it
    is_complete: bool = False  # the provider will name no more machines
    is_cancelled: bool = False  # any machine that the provider still names is returned
    machines: dict[str, Machine] = {}  # by id
    note: str = ""  # the latest problem, or what the provider said
    has_failed: bool = False  # asking for it failed, and it is not known whether the provider has it
    leader: str = ""  # the controller that made it
    token_id: str = ""  # of its join token
    joined: list[str] = []  # hosts that joined with that token, until they are matched to a machine

    @property
    def deadline(self) -> float:
        """When its machines must have joined."""
        return self.time + self.template.boot_timeout

    @property
    def allocation_names(self) -> list[str]:
        """The host names of its allocations. This form keeps jobs off one that joins before it has been reported."""
        return [f"{self.key}-{number}" for number in range(1, self.count + 1)]

    @property
    def token_names(self) -> tuple[str, ...]:
        """The names that its join token admits."""
        if self.provider.type in ALLOCATION_TYPES:
            return (f"{self.key}-[1-{self.count}]",)
        return self.provider.host_names

    @property
    def expected(self) -> int:
        """The number of machines that are on their way."""
        starting = sum(machine.state == "starting" for machine in self.machines.values())
        return starting + (0 if self.is_cancelled or self.has_failed else self.unnamed)

    @property
    def lacks_names(self) -> bool:
        """Whether the provider has yet to say under which names some of its machines join."""
        return self.unnamed > 0 or any(each.state == "starting" and not each.name for each in self.machines.values())

    @property
    def returning(self) -> list[Machine]:
        return [machine for machine in self.machines.values() if machine.state == "returning"]

    @property
    def held(self) -> list[Machine]:
        """The machines that have not been returned."""
        return [machine for machine in self.machines.values() if machine.state != "returned"]

    @property
    def unnamed(self) -> int:
        """The number of machines that the provider may yet name."""
        return 0 if self.is_complete else max(0, self.count - len(self.machines))


class TemplateFailure(Struct, frozen=True):
    """The latest of the failures in a row to get a template's machines."""

    count: int
    retry_at: float
    why: str


class ElasticState(Struct, omit_defaults=True):
    """All that is stored about elastic hosts."""

    requests: dict[str, HostRequest] = {}  # by key
    failures: dict[str, TemplateFailure] = {}  # by template
    last_number: int = 0  # in a request's key


class MachineReport(Struct, frozen=True):
    """What a provider says about one machine."""

    id: str
    name: str = ""  # under which it joins the cluster; empty until that is known
    is_gone: bool = False  # it failed to start, has ended, or is being taken back
    end: float | None = None  # when the provider will take it back, if that is known
    message: str = ""


class RequestReport(Struct, frozen=True):
    """What a provider says about one request. A machine that it leaves out is taken to be unchanged."""

    machines: tuple[MachineReport, ...] = ()
    is_complete: bool = False  # it will name no more machines
    message: str = ""  # such as why the request waits, or has failed
