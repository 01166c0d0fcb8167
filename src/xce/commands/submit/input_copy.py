"""bsub -is: copy the job's input file when it is submitted."""

from collections.abc import Generator
from typing import Any

from xce.commands.effects import Effect, Read
from xce.commands.parsing import clip
from xce.commands.submit.spec_builder import SpecBuilder

MAX_BYTES = 2**16  # the copy is stored in the job's record


def copy_input(builder: SpecBuilder) -> Generator[Effect, Any, int]:
    """Have the client read the file of -is, if there is one, and return the copy's size.

    A file that cannot be copied is read when the job starts, as with -i.
    """
    path = builder.settings.pop("input_to_copy", None)
    if path is None:
        return 0
    data = yield Read(path, MAX_BYTES + 1)
    if isinstance(data, bytes) and len(data) <= MAX_BYTES:
        builder.settings["input_copy"] = bytes(data)
        return len(data)
    cause = data.rstrip(".") if isinstance(data, str) else f"It is larger than {MAX_BYTES // 1024} KB"
    builder.warnings.append(f"-is {clip(path)}: {cause}. It is not copied, and the job reads it when it starts")
    return 0
