"""Parses the expression of a select section."""

from collections.abc import Iterable
from typing import cast

from xce.resreq.errors import ParseError, quote
from xce.resreq.names import Kind, Known
from xce.resreq.parsing.grammar import MAX_DEPTH, Parsed, first_token
from xce.resreq.parsing.settings import NAME, read_resource, unquote
from xce.resreq.tree import Defined, Expression, Name, Number, Operation, Operator, Text, Unary
from xce.resreq.units import read_quantity

COMPARISONS = ("==", "!=", ">", "<", ">=", "<=")

_MAX_NUMBER = 10**29


def conjunction(parts: Iterable[Expression | None]) -> Expression | None:
    operands = [part for part in dict.fromkeys(parts) if part is not None]
    return _join("&&", operands) if operands else None


def read_expression(node: Parsed, known: Known | None, depth: int = 0) -> Expression:
    if depth > MAX_DEPTH:
        raise ParseError(first_token(node), f"Operators may nest {MAX_DEPTH} deep.")
    if isinstance(node, str):
        return _leaf(node, known)
    if node.data == "defined":
        return Defined(read_resource(node.children[0], known)[0])
    if node.data == "unary":
        return Unary("!" if node.children[0] == "!" else "-", read_expression(node.children[1], known, depth + 1))
    return _chain(node.children, known, depth)


def _chain(children: list[Parsed], known: Known | None, depth: int) -> Expression:
    """Operands with operators of one precedence between them. Each run of one operator becomes one Operation."""
    runs: list[tuple[Operator, list[Parsed]]] = []
    for sign, operand in zip(children[1::2], children[2::2], strict=True):
        operator = cast(Operator, "==" if sign == "=" else str(sign))
        if not runs or operator != runs[-1][0] or operator in COMPARISONS:
            runs.append((operator, []))
        runs[-1][1].append(operand)

    operator, (second, *_) = runs[0]
    result = _text_comparison(children[0], operator, second, known) if operator in COMPARISONS else None
    if result is None:
        result = read_expression(children[0], known, depth + len(runs))
    elif depth + len(runs) > MAX_DEPTH:
        raise ParseError(children[0], f"Operators may nest {MAX_DEPTH} deep.")
    else:
        del runs[0]
    for done, (operator, operands) in enumerate(runs):
        result = _join(operator, [result, *(read_expression(o, known, depth + len(runs) - done) for o in operands)])
    return result


def _join(operator: Operator, operands: list[Expression]) -> Expression:
    """Join operands and drop redundant parentheses, so that equivalent expressions give equal trees."""
    flat: list[Expression] = []
    for operand in operands:
        regroups = operator in ("&&", "||") or (not flat and operator not in COMPARISONS)
        if regroups and isinstance(operand, Operation) and operand.operator == operator:
            flat.extend(operand.operands)
        else:
            flat.append(operand)
    return Operation(operator, tuple(flat)) if len(flat) > 1 else flat[0]


def _text_comparison(left: Parsed, operator: Operator, right: Parsed, known: Known | None) -> Expression | None:
    if not (isinstance(left, str) and NAME.fullmatch(left)):
        return None
    name, kind = read_resource(left, known)
    if not isinstance(right, str):
        if kind is Kind.STRING:
            raise ParseError(
                first_token(right), f"{name} is compared with one value. Quote one with punctuation: 'a-1'."
            )
        return None
    only_text = not NAME.fullmatch(right) and read_quantity(right) is None
    if kind is Kind.STRING or (kind is None and only_text):
        return Operation(operator, (Name(name), Text(unquote(right))))
    if kind is not None and right[0] in "'\"":
        raise ParseError(right, f"{name} is not a string resource; compare it with a number.")
    return None


def _leaf(word: Parsed, known: Known | None) -> Expression:
    if NAME.fullmatch(word):
        name, kind = read_resource(word, known)
        if kind is Kind.STRING:
            raise ParseError(word, f"{name} is a string: it can only be compared with a value, as in {name}=='value'.")
        return Name(name)
    if word[0] in "'\"":
        raise ParseError(word, "A string stands only on the right of a comparison with a string resource.")
    value = read_quantity(word)
    if value is None:
        raise ParseError(word, f'Expected number, string, name, or "(" but found {quote(word)}.')
    if value > _MAX_NUMBER:
        raise ParseError(word, "This number is too large.")
    return Number(round(float(value), 12))
