"""Jobs that are submitted together are alike in most things, which a long queue should hold only once."""

from typing import Any

from msgspec.structs import force_setattr

from xce.model.spec import JobSpec

_REMEMBERED = 65_536


class SpecInterner:
    def __init__(self) -> None:
        self._values: dict[Any, Any] = {}

    def share(self, spec: JobSpec) -> None:
        """Swap the parts that usually recur for equal ones of earlier jobs, which changes nothing but memory."""
        if len(self._values) > _REMEMBERED:
            self._values.clear()
        first, program = self._values.setdefault, spec.program
        force_setattr(spec, "request", first(spec.request, spec.request))
        force_setattr(spec, "from_host", first(spec.from_host, spec.from_host))
        force_setattr(spec, "inherited", first(spec.inherited, spec.inherited))
        force_setattr(program, "submit_dir", first(program.submit_dir, program.submit_dir))
        force_setattr(program, "environment", first(program.environment, program.environment))
        if program.stdout:
            force_setattr(program, "stdout", first(program.stdout, program.stdout))
        if program.script:
            force_setattr(program, "script", first(program.script, program.script))
