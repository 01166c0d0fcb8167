"""Dependency conditions of `bsub -w` and `bwait -w`: their stored form, parser and printer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, cast, get_args

from msgspec import Struct
from msgspec.structs import replace

from xce.model.errors import XceError
from xce.model.indices import MAX_ELEMENTS, Indices
from xce.resreq.errors import ParseError, did_you_mean, either, point_at, quote
from xce.resreq.parsing.grammar import Grammar, Parsed, UnexpectedInput, first_token

Comparison = Literal["==", "!=", ">", ">=", "<", "<="]
Milestone = Literal["done", "ended", "exit", "started", "post_done", "post_err"]
Counter = Literal["numdone", "numended", "numexit", "numhold", "numpend", "numrun", "numstart"]


class _Node(Struct, frozen=True, omit_defaults=True, gc=False, cache_hash=True):
    pass


class Test(_Node, frozen=True, tag="test"):
    """One condition on one job, such as `done(7)`, `exit(build[1-3], >2)` or `numdone(7, *)`."""

    what: Milestone | Counter
    job: int | str  # a name, which may hold `*`, only until admission
    indices: Indices | None = None
    pairwise: bool = False  # `[*]`: each element waits for its counterpart
    compare: tuple[Comparison, int] | None = None  # None: any exit code, or all elements


class Not(_Node, frozen=True, tag="not"):
    """The negation `!A`."""

    operand: Condition


class All(_Node, frozen=True, tag="all"):
    """The conjunction `A && B`."""

    operands: tuple[Condition, ...]


class AnyOf(_Node, frozen=True, tag="anyof"):
    """The disjunction `A || B`."""

    operands: tuple[Condition, ...]


class Each(_Node, frozen=True, tag="each"):
    """One test that must hold for each of several jobs. A name that matches several jobs resolves to this."""

    test: Test  # its `job` is 0
    jobs: Indices  # two or more ids

    def tests(self) -> Iterator[Test]:
        return (replace(self.test, job=job_id) for job_id in self.jobs)


Condition = Test | Not | All | AnyOf | Each


def has_pairwise(condition: Condition) -> bool:
    if isinstance(condition, Test | Each):
        return isinstance(condition, Test) and condition.pairwise
    return has_pairwise(condition.operand) if isinstance(condition, Not) else any(map(has_pairwise, condition.operands))


def needs_success(test: Test) -> bool:
    """Whether the test waits for its job to succeed, so that it may hold after a failed job's rerun."""
    return test.what in ("done", "post_done", "numdone")


def id_ranges(condition: Condition) -> Iterator[range]:
    """The ids of the jobs that a resolved condition refers to. They may repeat."""
    if isinstance(condition, Test):
        yield range(int(condition.job), int(condition.job) + 1)
    elif isinstance(condition, Each):
        yield from condition.jobs.ranges()
    else:
        for operand in (condition.operand,) if isinstance(condition, Not) else condition.operands:
            yield from id_ranges(operand)


def job_ids(condition: Condition) -> frozenset[int]:
    return frozenset().union(*id_ranges(condition))


MAX_LENGTH = 200_000
MAX_DEPTH = 64

_COUNTERS = get_args(Counter)
_TESTS = (*get_args(Milestone), *_COUNTERS)

_GRAMMAR = Grammar(
    r"""
    ?any: all (_OR all)*
    ?all: operand (_AND operand)*
    ?operand: job | _LEFT any _RIGHT
        | NOT operand -> negation
        | CALL job [_COMMA [COMPARISON] (WORD | STRING)] _RIGHT -> test
    job: (WORD | STRING) [INDICES]

    CALL.2: /[A-Za-z_]{1,40}\s*\(/
    WORD: /[^\s()&|!,'"\[\]<>=]+/
    STRING: /'[^']*'|"[^"]*"/
    INDICES: /\[[^\[\]]*\]/
    COMPARISON: /[<>=]=?|!=/
    NOT: "!"
    _OR: "||"
    _AND: "&&"
    _COMMA: ","
    _LEFT: "("
    _RIGHT: ")"
    %ignore /\s+/
    """,
    "any",
)

_PHRASES = {
    "CALL": "a condition such as done(1)",
    "WORD": "a name or number",
    "_AND": '"&&"',
    "_OR": '"||"',
    "_COMMA": '","',
    "_RIGHT": '")"',
    "$END": "the end",
}

_DIGITS = re.compile(r"[0-9]+")
_PLAIN_NAME = re.compile(r"[A-Za-z_*][A-Za-z0-9_.*-]*")
_WITH_INDICES = re.compile(r"(.+)(\[[^\[\]]*\])", re.DOTALL)


def parse_dependency(text: str) -> Condition:
    """Parse a condition. Job ids become int and names str. A bare job means `done(job)`."""
    if len(text) > MAX_LENGTH:
        raise _error(f"It may have {MAX_LENGTH:,} characters; this one has {len(text):,}.", text, MAX_LENGTH)
    try:
        return _Reader().condition(_GRAMMAR.parse(text, "any"), 0)
    except UnexpectedInput as error:
        found = quote(error.found) if error.found else "the end"
        message = f"Expected {either(error.wanted(_PHRASES))} but found {found}."
        if error.found in ("'", '"', "["):
            message = f"This {error.found} is never closed."
        raise _error(message, text, error.position) from None
    except ParseError as error:
        raise _error(error.message, text, error.position) from None


def dependency_text(condition: Condition) -> str:
    """Print a condition in canonical form, which parses back to the same condition."""
    match condition:
        case AnyOf(operands):
            return " || ".join(_operand_text(operand, AnyOf) for operand in operands)
        case All(operands):
            return " && ".join(_operand_text(operand, AnyOf, All, Each) for operand in operands)
        case Each():
            return dependency_text(All(tuple(condition.tests())))
        case Not(operand):
            return "!" + _operand_text(operand, AnyOf, All, Each)
    job = str(condition.job)
    if isinstance(condition.job, str) and not _PLAIN_NAME.fullmatch(job):
        job = f"'{job}'" if '"' in job else f'"{job}"'
    if condition.pairwise or condition.indices:
        job += f"[{condition.indices or '*'}]"
    if condition.compare:
        return f"{condition.what}({job}, {condition.compare[0]}{condition.compare[1]})"
    return f"{condition.what}({job}, *)" if condition.what in _COUNTERS else f"{condition.what}({job})"


def _operand_text(operand: Condition, *looser: type) -> str:
    return f"({dependency_text(operand)})" if isinstance(operand, looser) else dependency_text(operand)


def _error(message: str, text: str, position: int) -> XceError:
    return XceError(f"Dependency condition syntax error. {message}\n{point_at(text, position)}")


class _Reader:
    def __init__(self) -> None:
        self._listed = 0  # elements in comma-separated index lists, which may have to be expanded

    def condition(self, tree: Parsed, depth: int) -> Condition:
        if depth > MAX_DEPTH:
            raise ParseError(first_token(tree), f"Conditions may nest {MAX_DEPTH} deep.")
        if tree.data == "job":
            return Test("done", *self._job(tree))
        if tree.data == "test":
            return self._test(*tree.children)
        if tree.data == "negation":
            return Not(self.condition(tree.children[1], depth + 1))
        operands = tuple(self.condition(child, depth + 1) for child in tree.children)
        return All(operands) if tree.data == "all" else AnyOf(operands)

    def _test(self, call: Parsed, job: Parsed, sign: Parsed | None, number: Parsed | None) -> Test:
        what = call[:-1].strip().lower()
        if what == "external":
            raise ParseError(call, "external() is not supported: XCE's jobs have no posted messages to wait for.")
        if what not in _TESTS:
            hint = did_you_mean(what, _TESTS) or f" Expected {either(_TESTS)}."
            raise ParseError(call, f"Unknown condition {quote(what)}.{hint}")
        comparison = cast(Comparison, "==" if sign in (None, "=") else str(sign))
        if number is None:
            if what in _COUNTERS:
                raise ParseError(call, f"{what} needs a number of elements, as in {what}(7, >=3), or * for all.")
            compare = None
        elif what != "exit" and what not in _COUNTERS:
            raise ParseError(sign or number, f"{what} takes a job and nothing more.")
        elif number == "*" and what in _COUNTERS and comparison == "==":
            compare = None
        else:
            compare = (comparison, _whole_number(number))
        return Test(what, *self._job(job), compare)

    def _job(self, tree: Parsed) -> tuple[int | str, Indices | None, bool]:
        word, brackets = tree.children
        job: int | str = _whole_number(word) if _DIGITS.fullmatch(word) else str(word)
        if word[0] in "'\"":
            job = str(word[1:-1])
            if brackets is None and (match := _WITH_INDICES.fullmatch(job)):
                job, brackets = match.groups()
        if not job:
            raise ParseError(word, "Expected a job's name, or an id from 1 up.")
        if brackets is None or brackets[1:-1].strip() == "*":
            return job, None, brackets is not None
        try:
            indices = Indices.parse(brackets[1:-1])
        except XceError as error:
            raise ParseError(tree.children[1] or word, f"{error}.") from None
        self._listed += len(indices) if "," in brackets else 0
        if self._listed > MAX_ELEMENTS:
            raise ParseError(word, f"Lists of indices may name {MAX_ELEMENTS:,} elements in all.")
        return job, indices, False


def _whole_number(word: Parsed) -> int:
    if not _DIGITS.fullmatch(word) or len(word) > 18:
        raise ParseError(word, f"Expected a whole number of up to 18 digits but found {quote(word)}.")
    return int(word)
