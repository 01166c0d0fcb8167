"""Recognises XCE's own b* commands among those on PATH."""

from contextlib import suppress

from xce.client.handover import PROGRAM

COMPILED, SCRIPT = "the C front end", "a Python script"

_LARGEST = 2**22  # bytes; the front end is smaller even when it is linked statically


def command_kind(path: str) -> str | None:
    """COMPILED or SCRIPT if the file is one of XCE's commands, or else None."""
    with suppress(OSError), open(path, "rb") as file:
        content = file.read(_LARGEST)
        if content.startswith(b"\x7fELF"):
            return COMPILED if PROGRAM.encode() in content else None
        return SCRIPT if b"xce.client.command" in content else None
    return None
