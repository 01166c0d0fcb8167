"""Errors whose message is written for the user."""


class XceError(Exception):
    """A request that XCE rejects. The message names the cause."""

    submitted: tuple[int, ...] = ()  # in a request with many jobs, those accepted before the error


class ConfigError(XceError):
    """The configuration is invalid or cannot be read."""


class NoSuchJob(XceError):
    """No job has this id or name."""

    def __init__(self, message: str = "No matching job found") -> None:
        super().__init__(message)


class NoSuchQueue(XceError):
    """The configuration has no queue of this name."""

    name = ""  # the one that was asked for


class WrongState(XceError):
    """The job exists, but its state does not allow the request."""


class NotPermitted(XceError):
    """The user is neither the job's owner nor an administrator."""

    def __init__(self, message: str = "User permission denied") -> None:
        super().__init__(message)


class PendingLimitReached(XceError):
    """A submission would exceed a limit on pending jobs."""

    is_temporary = True  # the same submission will fit once enough pending jobs have left


class StaleCursor(XceError):
    """An event cursor is no longer valid, because some of the events after it are unavailable."""


ERROR_TYPES = {kind.__name__: kind for kind in (NoSuchJob, WrongState, NotPermitted, StaleCursor, XceError)}


def encode_error(error: XceError) -> tuple[str, str]:
    """Return the error's key in ERROR_TYPES and its message, from which a client raises it again."""
    return next(name for name, kind in ERROR_TYPES.items() if isinstance(error, kind)), str(error)
