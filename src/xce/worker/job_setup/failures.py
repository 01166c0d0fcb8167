"""The errors that keep a job from starting."""

from xce.model.job import Term


class CannotStart(Exception):
    """The job cannot start. The message is a sentence for its owner."""

    def __init__(self, message: str, term: Term | None = None, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.term = term
        self.exit_code = exit_code


class HostFault(CannotStart):
    """The job cannot start because of this host, not its submission. It counts towards the host's quarantine."""


def cannot(action: str, path: bytes, error: Exception) -> str:
    cause = error.strerror if isinstance(error, OSError) else error
    return f"Cannot {action} {path.decode(errors='backslashreplace')}: {cause}."
