"""Compiles `select` expressions and `order` keys into functions of the host columns."""

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from xce.core.scheduler.resources.ledger import POOLS, Ledger, ResourceLedgers
from xce.resreq.names import Kind, scale
from xce.resreq.tree import Defined, Expression, Name, Number, Operation, Text, Unary

EVERY_HOST = slice(None)

# One function serves for one host and for all: it is given a host id or EVERY_HOST.
Evaluate = Callable[[Ledger, int | slice], Any]


def _divide(left: Any, right: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.divide(left, right)


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "||": np.logical_or,
    "&&": np.logical_and,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    ">=": operator.ge,
    "<=": operator.le,
    "+": lambda left, right: left * 1.0 + right,  # the product turns truth values into numbers
    "-": lambda left, right: left * 1.0 - right,
    "*": lambda left, right: left * 1.0 * right,
    "/": _divide,
}
_COMPARISONS = ("==", "!=", ">", "<", ">=", "<=")


def conjuncts(expression: Expression | None) -> Iterator[Expression]:
    """The conditions that must all hold."""
    if isinstance(expression, Operation) and expression.operator == "&&":
        for operand in expression.operands:
            yield from conjuncts(operand)
    elif expression is not None:
        yield expression


def names_in(expression: Expression) -> set[str]:
    match expression:
        case Name(name):
            return {name}
        case Unary(_, operand):
            return names_in(operand)
        case Operation(_, operands):
            return set().union(*map(names_in, operands))
    return set()


def compile_expression(expression: Expression, ledgers: ResourceLedgers, origin: str = "") -> Evaluate:
    """`origin` is the host whose type or model `local` stands for."""
    match expression:
        case Number(value) | Text(value):
            return lambda ledger, at: value
        case Name(name):
            return compile_resource(name, ledgers)
        case Defined(name):
            defined = ledgers.table.defined(name)
            return lambda ledger, at: defined[at]
        case Unary(sign, operand):
            inner = compile_expression(operand, ledgers, origin)
            if sign == "!":
                return lambda ledger, at: np.logical_not(inner(ledger, at))
            return lambda ledger, at: inner(ledger, at) * -1.0
        case Operation(symbol, (Name("type" | "model"), Text("any"))):
            return lambda ledger, at: symbol != "!="
        case Operation(symbol, (Name("type" | "model" as name), Text("local"))):
            column, compare, ids = ledgers.table.column(name), _OPERATORS[symbol], ledgers.table.ids
            local = column[ids.get(origin, ids[next(iter(ledgers.table.config.hosts))])] if ids else ""
            return lambda ledger, at: compare(column[at], local)
    combine = _OPERATORS[expression.operator]
    operands = [compile_expression(operand, ledgers, origin) for operand in expression.operands]
    if expression.operator in _COMPARISONS and (dynamic := names_in(expression) & ledgers.table.has_value.keys()):
        masks = [ledgers.table.has_value[name] for name in dynamic]  # a comparison with a missing value is false
        return lambda ledger, at: reduce(
            np.logical_and, [mask[at] for mask in masks], reduce(combine, [each(ledger, at) for each in operands])
        )
    return lambda ledger, at: reduce(combine, [operand(ledger, at) for operand in operands])


def compile_resource(name: str, ledgers: ResourceLedgers) -> Evaluate:
    """A resource's value in the units that users write. A consumable's value is what is free of it."""
    table, unit = ledgers.table, scale(name)
    kind = table.known[name]
    if kind is Kind.SHARED:
        pool = ledgers.pools[name]
        return lambda ledger, at: ledger.free[POOLS][pool] / unit
    if kind is Kind.CONSUMABLE:
        account = ledgers.accounts[name]
        return lambda ledger, at: (ledger.free[account][at] if isinstance(at, int) else ledger.vector(account)) / unit
    if kind is Kind.LOAD:

        def load(ledger: Ledger, at: int | slice) -> Any:
            reserved = ledgers.accounts.get(name)
            if reserved is None:
                return table.load[name][at]
            return table.load[name][at] - ledger.vector(reserved)[at] / unit

        return load
    column = table.column(name)
    return lambda ledger, at: column[at]
