"""LSF's resource requirement language, as in `bsub -R 'select[..] rusage[..] span[..]'`.

A *primary* is LSF's simple requirement. A *compound* is `2*{A} + {B}`, and an *alternative* is `{A} || {B}`.
"""

from xce.resreq.bare_sizes import with_size_unit
from xce.resreq.demand import amount_at, branches, terms, unhonoured
from xce.resreq.errors import ResreqError
from xce.resreq.merging import effective
from xce.resreq.names import Kind, Known
from xce.resreq.parsing.parser import parse
from xce.resreq.printing import canonical, expression_text
from xce.resreq.rewriting import map_primaries, with_memory
from xce.resreq.tree import (
    Affinity,
    Alternative,
    Branch,
    Compound,
    ComputeUnit,
    Defined,
    Expression,
    Name,
    Number,
    Operation,
    OrderKey,
    Phase,
    Primary,
    Requirement,
    Scope,
    Span,
    Term,
    Text,
    Unary,
    Usage,
)
from xce.resreq.units import format_amount, parse_size

__all__ = [
    "Affinity",
    "Alternative",
    "Branch",
    "Compound",
    "ComputeUnit",
    "Defined",
    "Expression",
    "Kind",
    "Known",
    "Name",
    "Number",
    "Operation",
    "OrderKey",
    "Phase",
    "Primary",
    "Requirement",
    "ResreqError",
    "Scope",
    "Span",
    "Term",
    "Text",
    "Unary",
    "Usage",
    "amount_at",
    "branches",
    "canonical",
    "effective",
    "expression_text",
    "format_amount",
    "map_primaries",
    "parse",
    "parse_size",
    "terms",
    "unhonoured",
    "with_memory",
    "with_size_unit",
]
