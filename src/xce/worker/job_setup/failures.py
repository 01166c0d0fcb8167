"""Why a job could not start."""

from xce.model.job import Term


class CannotStart(Exception):
    """The message is a sentence for the job's owner."""

    def __init__(self, message: str, term: Term | None = None, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.term = term
        self.exit_code = exit_code


class HostFault(CannotStart):
    """Nothing that the job's owner gave is the cause."""


def cannot(action: str, path: bytes, error: Exception) -> str:
    cause = error.strerror if isinstance(error, OSError) else error
    return f"Cannot {action} {path.decode(errors='backslashreplace')}: {cause}."
