"""XCE: a batch scheduler that explains itself."""

# bsub imports this package, so it must load nothing: not even `typing`, whose constant is imitated here.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from xce.api.client import Client, EventStream
    from xce.api.connection import Unreachable
    from xce.api.simulation import Simulation, simulate
    from xce.explain.explanation import Explanation
    from xce.model.errors import NoSuchJob, NotPermitted, StaleCursor, WrongState, XceError
    from xce.protocol.views import Event, Host, Job, Queue, SweepItem

__all__ = [
    "Client",
    "Event",
    "EventStream",
    "Explanation",
    "Host",
    "Job",
    "NoSuchJob",
    "NotPermitted",
    "Queue",
    "Simulation",
    "StaleCursor",
    "SweepItem",
    "Unreachable",
    "WrongState",
    "XceError",
    "simulate",
]

_MODULES = {
    "Client": "api.client",
    "EventStream": "api.client",
    "Unreachable": "api.connection",
    "simulate": "api.simulation",
    "Simulation": "api.simulation",
    "Explanation": "explain.explanation",
    "Event": "protocol.views",
    "Host": "protocol.views",
    "Job": "protocol.views",
    "Queue": "protocol.views",
    "SweepItem": "protocol.views",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'xce' has no attribute {name!r}")
        return getattr(__import__(f"xce.{_MODULES.get(name, 'model.errors')}", fromlist=[name]), name)

    def __dir__():
        return [*globals(), *__all__]
