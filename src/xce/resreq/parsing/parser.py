"""Parses requirement and -gpu strings into simple, compound and alternative requirements."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from xce.resreq.errors import ParseError, ResreqError, did_you_mean, either, quote
from xce.resreq.names import Known
from xce.resreq.parsing.expressions import conjunction, read_expression
from xce.resreq.parsing.grammar import MAX_DEPTH, SECTIONS, Parsed, error, first_token, read_tree
from xce.resreq.parsing.rusage import read_gpu, read_rusage
from xce.resreq.parsing.sections import Notes, read_affinity, read_compute_unit, read_order, read_same, read_span
from xce.resreq.parsing.settings import read_count, read_duration, read_settings
from xce.resreq.tree import Alternative, Branch, Compound, Primary, Requirement, Term

MAX_PARTS = 256  # terms in a compound, or branches in an alternative


def parse(text: str, known: Known | None = None) -> Requirement:
    """Parse one requirement string. Resource names are checked only if `known` is given."""
    if not text.strip():
        return Primary()
    with _reporting(text):
        return _Reader(text, known).requirement(read_tree(text), 0)


@lru_cache(maxsize=256)
def parse_gpu(text: str) -> Primary:
    """Read the value of -gpu, as a primary that reserves the GPUs and nothing else."""
    notes: Notes = {}
    with _reporting(text, "gpu"):
        settings = [] if text.strip() in ("", "-") else read_settings(read_tree(text, "settings", "gpu"))
        usage = read_gpu(settings, notes)
    return Primary(rusage=((usage,),), unhonoured=_unhonoured(notes))


@contextmanager
def _reporting(text: str, section: str | None = None) -> Iterator[None]:
    try:
        yield
    except ParseError as fault:
        raise error(fault.message, text, fault.position, section) from None


def _unhonoured(notes: Notes) -> tuple[tuple[str, str], ...]:
    return tuple((section, f"{key}={value}") for (section, key), value in sorted(notes.items()))


class _Reader:
    def __init__(self, text: str, known: Known | None) -> None:
        self._text = text
        self._known = known

    def requirement(self, tree: Parsed, depth: int) -> Requirement:
        if tree.data == "primary":
            return self._primary(*tree.children)
        if depth > MAX_DEPTH:
            raise ParseError(first_token(tree), f"Braces may nest {MAX_DEPTH} deep.")
        branches = []
        parts = _parts(tree, "branches")
        for place, part in enumerate(parts):
            terms, sections, delay = part.children
            if delay is not None and place == 0:
                raise ParseError(delay, "The first alternative is tried at once; only later ones take a delay.")
            requirement = self._with_same(self._compound(terms, depth), sections)
            if len(parts) == 1:
                return requirement
            if isinstance(requirement, Alternative):
                raise ParseError(first_token(part), "Alternatives do not nest; write {A} || {B} || {C}.")
            _check_part(requirement, part)
            branches.append(Branch(requirement, read_duration(delay, least=0) if delay else 0))
        return Alternative(tuple(branches))

    def _compound(self, tree: Parsed, depth: int) -> Requirement:
        terms = []
        parts = _parts(tree, "terms")
        for part in parts:
            opening, inner = part.children
            requirement = self.requirement(inner, depth + 1)
            if opening == "{" and len(parts) == 1:
                return requirement
            if opening == "{" and part is not parts[-1]:
                raise ParseError(opening, "Only the last term may go without a count, as in 2*{A} + {B}.")
            if not isinstance(requirement, Primary):
                raise ParseError(first_token(inner), "A term holds sections, not further terms or alternatives.")
            _check_part(requirement, part)
            count = None if opening == "{" else read_count(opening, opening.partition("*")[0].strip())
            terms.append(Term(count, requirement))
        return Compound(tuple(terms))

    def _with_same(self, requirement: Requirement, sections: Parsed) -> Requirement:
        for name, (opening, body) in self._sections(sections).items():
            if name != "same" or isinstance(requirement, Alternative):
                raise ParseError(opening, "Sections go inside the braces; only same[..] may follow a compound.")
            same = read_same(read_settings(body), self._known)
            requirement = replace(requirement, same=tuple(dict.fromkeys(requirement.same + same)))
        return requirement

    def _sections(self, tree: Parsed) -> dict[str, list[Parsed]]:
        sections = {}
        for section in tree.children:
            opening = section.children[0]
            name = opening[:-1].strip().lower()
            if name not in SECTIONS:
                hint = did_you_mean(name, SECTIONS) or f" Expected {either(SECTIONS)}."
                raise ParseError(opening, f"Unknown section {quote(name)}.{hint}")
            if name in sections:
                raise ResreqError(f'Error near "{name}" : duplicate section.', self._text, opening.start_pos)
            sections[name] = section.children
        return sections

    def _primary(self, bare: Parsed | None, tree: Parsed) -> Primary:
        known = self._known
        bodies = {name: body for name, (_, body) in self._sections(tree).items()}
        with _reporting(self._text, "select"):
            written = (bare, bodies.pop("select", None))
            select = conjunction(read_expression(part, known) for part in written if part is not None)
        notes: Notes = {}
        readers = {
            "order": lambda settings: read_order(settings, known),
            "rusage": lambda settings: read_rusage(settings, known, notes),
            "span": lambda settings: read_span(settings, notes),
            "same": lambda settings: read_same(settings, known),
            "cu": lambda settings: read_compute_unit(settings, known),
            "affinity": read_affinity,
        }
        fields: dict[str, Any] = {
            name: readers[name](read_settings(body, options=name == "rusage")) for name, body in bodies.items()
        }
        return Primary(select, **fields, unhonoured=_unhonoured(notes))


def _parts(tree: Parsed, what: str) -> list[Parsed]:
    parts: list[Parsed] = tree.children[::2]
    if len(parts) > MAX_PARTS:
        raise ParseError(first_token(parts[MAX_PARTS]), f"There may be {MAX_PARTS} {what}.")
    return parts


def _check_part(requirement: Primary | Compound, part: Parsed) -> None:
    if isinstance(requirement, Primary) and requirement.cu and (requirement.cu.exclusive or requirement.cu.balance):
        raise ParseError(first_token(part), "cu[excl] and cu[balance] cannot be used in a compound or an alternative.")
