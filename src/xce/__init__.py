"""XCE: a batch scheduler that explains itself."""

# bsub imports this package, so it must load nothing: not even `typing`, whose constant is imitated here.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from xce.api.client import Client
    from xce.api.link import Unreachable
    from xce.api.simulation import simulate
    from xce.model.errors import NoSuchJob, NotPermitted, StaleCursor, WrongState, XceError
    from xce.model.views import Event, Job

__all__ = [
    "Client",
    "Event",
    "Job",
    "NoSuchJob",
    "NotPermitted",
    "StaleCursor",
    "Unreachable",
    "WrongState",
    "XceError",
    "simulate",
]

_MODULES = {
    "Client": "api.client",
    "Unreachable": "api.link",
    "simulate": "api.simulation",
    "Event": "model.views",
    "Job": "model.views",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'xce' has no attribute {name!r}")
        return getattr(__import__(f"xce.{_MODULES.get(name, 'model.errors')}", fromlist=[name]), name)

    def __dir__():
        return [*globals(), *__all__]
