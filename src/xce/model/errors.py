"""Errors whose message is written for the user."""


class XceError(Exception):
    """A request that XCE refuses. The message names the cause."""

    submitted: tuple[int, ...] = ()  # of many jobs in one request, those that were accepted before the refusal


class ConfigError(XceError):
    pass


class NoSuchJob(XceError):
    def __init__(self, message: str = "No matching job found") -> None:
        super().__init__(message)


class NoSuchQueue(XceError):
    name = ""  # the one that was asked for


class WrongState(XceError):
    """The job exists, but the request makes no sense for it now."""


class NotPermitted(XceError):
    def __init__(self, message: str = "User permission denied") -> None:
        super().__init__(message)


class PendingLimitReached(XceError):
    is_temporary = True  # the same submission will fit once enough pending jobs have left


class StaleCursor(XceError):
    """The events behind a cursor cannot all be given."""


ERROR_TYPES = {kind.__name__: kind for kind in (NoSuchJob, WrongState, NotPermitted, StaleCursor, XceError)}


def encode_error(error: XceError) -> tuple[str, str]:
    """Its key in REFUSALS and its message, from which a client makes it again."""
    return next(name for name, kind in ERROR_TYPES.items() if isinstance(error, kind)), str(error)
