"""Prints a requirement in canonical form, which parses back to the same tree."""

import re
from collections.abc import Iterable

from xce.resreq.names import BUILT_IN, GPUS, MB, Kind, scale
from xce.resreq.parsing.expressions import COMPARISONS
from xce.resreq.parsing.rusage import MODEL_WITH_MEMORY
from xce.resreq.tree import (
    Affinity,
    Alternative,
    Compound,
    ComputeUnit,
    Defined,
    Expression,
    Name,
    Number,
    Operation,
    Primary,
    Requirement,
    Span,
    Text,
    Unary,
    Usage,
)
from xce.resreq.units import amount_text, minutes_text, number_text

_LOOSEST_FIRST = (("||",), ("&&",), ("==", "!="), (">", "<", ">=", "<="), ("+", "-"), ("*", "/"))
_PRECEDENCE = {operator: rank for rank, operators in enumerate(_LOOSEST_FIRST) for operator in operators}
_WORD = re.compile(r"[A-Za-z0-9_.]+")


def canonical(requirement: Requirement) -> str:
    """Sections in a fixed order, main names, sizes in MB and durations in minutes."""
    if isinstance(requirement, Alternative):
        return " || ".join(
            f"{{{canonical(branch.requirement)}}}" + (f"@{minutes_text(branch.delay)}" if branch.delay else "")
            for branch in requirement.branches
        )
    if isinstance(requirement, Compound):
        text = " + ".join(
            (f"{term.count}*" if term.count else "") + f"{{{canonical(term.primary)}}}" for term in requirement.terms
        )
        return f"{{{text}}} same[{':'.join(requirement.same)}]" if requirement.same else text
    return " ".join(f"{name}[{body}]" for name, body in section_texts(requirement).items())


def section_texts(primary: Primary) -> dict[str, str]:
    """The body of each section that the primary has."""
    ignored: dict[str, list[str]] = {"rusage": [], "span": []}
    for section, text in primary.unhonoured:
        ignored[section].append(text)
    bodies = {
        "select": "" if primary.select is None else expression_text(primary.select),
        "order": ":".join(["-" * key.reverse + key.name for key in primary.order]),
        "rusage": _rusage(primary.rusage, ignored["rusage"]),
        "span": _joined([primary.span and _span(primary.span), *ignored["span"]]),
        "same": ":".join(primary.same),
        "cu": _compute_unit(primary.cu) if primary.cu else "",
        "affinity": _affinity(primary.affinity) if primary.affinity else "",
    }
    return {name: body for name, body in bodies.items() if body}


def expression_text(expression: Expression) -> str:
    match expression:
        case Number(value):
            return number_text(value)
        case Text(value):
            return _quoted(value)
        case Name(name):
            return name
        case Defined(name):
            return f"defined({name})"
        case Unary(sign, operand):
            return sign + _operand(operand, len(_LOOSEST_FIRST))
        case Operation(operator, (Name(name), Text(value))) if BUILT_IN.get(name) is Kind.STRING:
            return f"{name}{operator}{_word(value)}"
    rank = _PRECEDENCE[expression.operator]
    first, *rest = expression.operands
    between = expression.operator if expression.operator in COMPARISONS else f" {expression.operator} "
    return between.join([_operand(first, rank), *(_operand(operand, rank + 1) for operand in rest)])


def _operand(expression: Expression, rank: int) -> str:
    text = expression_text(expression)
    return f"({text})" if isinstance(expression, Operation) and _PRECEDENCE[expression.operator] < rank else text


def _quoted(value: str) -> str:
    return f'"{value}"' if "'" in value else f"'{value}'"


def _word(value: str) -> str:
    return value if _WORD.fullmatch(value) and not MODEL_WITH_MEMORY.fullmatch(value) else _quoted(value)


def _joined(parts: Iterable[object], separator: str = ":") -> str:
    return separator.join(map(str, filter(None, parts)))


def _rusage(options: tuple[tuple[Usage, ...], ...], gpu_settings: list[str]) -> str:
    return " || ".join([",".join([_usage(usage, gpu_settings) for usage in option]) for option in options])


def _usage(usage: Usage, gpu_settings: list[str]) -> str:
    def values(texts: list[str]) -> str:
        return texts[0] if len(usage.phases) == 1 else f"({' '.join(texts)})"

    amounts = values([amount_text(phase.amount, scale(usage.resource)) for phase in usage.phases])
    reserved = f"{usage.resource}={amounts}" + (f"/{usage.scope}" if usage.scope else "")
    if usage.resource != GPUS and not usage.phases[0].duration:
        return reserved
    timed = [phase for phase in usage.phases if phase.duration]
    return _joined(
        [
            reserved,
            timed and "duration=" + values([minutes_text(phase.duration or 0) for phase in timed]),
            any(phase.decay for phase in timed) and "decay=" + values([str(int(phase.decay)) for phase in timed]),
            usage.gpu_model and f"gmodel={_word(usage.gpu_model)}",
            usage.gpu_memory is not None and f"gmem={amount_text(usage.gpu_memory, MB)}",
            usage.resource == GPUS and _joined(gpu_settings),
        ]
    )


def _span(span: Span) -> str:
    if span.kind == "any":
        return "hosts=-1"
    if span.kind == "ptile":
        default = span.size or "'!'"
        return ",".join([f"ptile={default}", *(f"{_word(name)}:{size}" for name, size in span.tiles)])
    return _joined([span.kind, span.size], "=")


def _compute_unit(unit: ComputeUnit) -> str:
    parts = [
        unit.type and f"type={unit.type}",
        unit.prefer != "config" and f"pref={unit.prefer}",
        unit.max_units and f"maxcus={unit.max_units}",
        unit.min_tasks and f"usablecuslots={unit.min_tasks}",
        unit.balance and "balance",
        unit.exclusive and "excl",
    ]
    return _joined(parts) or "pref=config"


def _affinity(affinity: Affinity) -> str:
    arguments = [
        affinity.count,
        affinity.same and f"same={affinity.same}",
        affinity.exclusive and f"exclusive=({_joined([affinity.exclusive, affinity.exclusive_scope], ',')})",
    ]
    within = f"({affinity.pack_into}=1)" if affinity.pack_into else ""
    return _joined(
        [
            f"{affinity.unit}({_joined(arguments, ',')})" + (f"*{affinity.groups}" if affinity.groups > 1 else ""),
            affinity.cpubind and f"cpubind={affinity.cpubind}",
            affinity.membind and f"membind={affinity.membind}",
            affinity.distribute != "any" and f"distribute={affinity.distribute}{within}",
        ]
    )
