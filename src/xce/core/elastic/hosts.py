"""Makes hosts from templates: imagined ones for trials, and real ones from what was probed."""

from msgspec.structs import replace

from xce.config.schema import Host, Template
from xce.resreq import format_amount
from xce.util.text import counted

MAX_REQUEST = 1000  # machines of one template in one request
_LEAST_MEMORY = 0.8  # of the template's: the kernel keeps some of a machine's nominal memory
_START_MARGIN = 60  # seconds of a lifetime that may pass before a job starts, or a tenth of it if that is less
_UNSET = Host("", 0, 0)


def usable_time(template: Template) -> float | None:
    """The longest run that a new host of this template could take."""
    return template.lifetime and template.lifetime - min(_START_MARGIN, template.lifetime / 10)


def imagined_host(template: Template, number: int, now: float | None = None) -> Host:
    """A host that would join at `now`, with a name that no real host can have."""
    usable = usable_time(template)
    return replace(template.host, name=f"{template.name}#{number}", ends_at=now + usable if usable and now else None)


def shortfall(probed: Host, template: Template) -> str:
    """What a machine has, if that is less than its template promises."""
    promised = template.host
    if probed.mem < promised.mem * _LEAST_MEMORY:
        has, wanted = format_amount("mem", probed.mem), format_amount("mem", promised.mem)
        return f"{has} of memory, and template {template.name} says {wanted}"
    if len(probed.gpus) < len(promised.gpus):
        return f"{counted(len(probed.gpus), 'GPU')}, and template {template.name} says {len(promised.gpus)}"
    return ""


def as_template(probed: Host, template: Template, end: float | None) -> Host:
    """A machine with its template's values, so that it can run the jobs for which it was requested."""
    given = template.host
    named = {key: getattr(given, key) for key in ("type", "model") if getattr(given, key) != getattr(_UNSET, key)}
    return replace(
        probed,
        **named,
        slots=given.slots,
        mem=given.mem,
        measured=probed.measured - {"mem"},
        cpuf=given.cpuf,
        gpus=probed.gpus[: len(given.gpus)],
        resources=probed.resources | given.resources,
        dispatch_windows=given.dispatch_windows,
        ends_at=end,
        template=template.name,
    )
