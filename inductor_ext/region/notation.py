"""Index expressions as Python text, for the JSON and for the kernels, and their values for given sizes."""

import ast
import functools
import operator
from collections.abc import Mapping
from typing import Any

import sympy
from sympy import Expr, Symbol

from inductor_ext.region.index import Quotient, Remainder, expand, symbol

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    ast.FloorDiv: Quotient,
    ast.Mod: Remainder,
}


@functools.lru_cache(maxsize=16384)
def spell(expr: Expr) -> str:
    if expr.is_Atom:
        return str(expr)
    if isinstance(expr, Quotient | Remainder):
        return (" // " if isinstance(expr, Quotient) else " % ").join(map(_bracketed, expr.args))
    if expr.is_Add:
        # The largest stride first, as people write addresses.
        terms = sorted(expr.args, key=lambda t: (t.is_Integer, -abs(t.as_coeff_Mul()[0]), spell(t)))
        return " + ".join(map(spell, terms)).replace("+ -", "- ")
    coefficient, rest = expr.as_coeff_Mul()
    factors = sorted(
        _bracketed(base) for base, power in rest.as_powers_dict().items() for _ in range(int(power))
    )
    if abs(coefficient) != 1:
        factors.append(str(abs(coefficient)))
    return ("-" if coefficient < 0 else "") + " * ".join(factors)


def _bracketed(expr: Expr) -> str:
    return spell(expr) if expr.is_Atom else f"({spell(expr)})"


def parse(text: str) -> Expr:
    """The inverse of `spell`. It evaluates nothing."""

    def build(node: ast.expr) -> Expr:
        match node:
            case ast.Constant(int(value)):
                return sympy.Integer(value)
            case ast.Name(name):
                return symbol(name)
            case ast.UnaryOp(op, operand):
                return expand(_OPERATORS[type(op)](build(operand)))
            case ast.BinOp(left, op, right):
                return expand(_OPERATORS[type(op)](build(left), build(right)))
        raise ValueError(f"not an index expression: {text!r}")

    return build(ast.parse(text, mode="eval").body)


def evaluate(expr: Expr, values: Mapping[Symbol, Any]) -> Any:
    """The value for given symbols, which may be anything with integer arithmetic, such as torch's SymInt."""
    if expr.is_Atom:
        return int(expr) if expr.is_Integer else values[expr]
    args = [evaluate(arg, values) for arg in expr.args]
    if expr.is_Pow:
        return functools.reduce(operator.mul, [args[0]] * args[1])
    combine = {sympy.Add: operator.add, sympy.Mul: operator.mul, Quotient: operator.floordiv}
    return functools.reduce(combine.get(expr.func, operator.mod), args)
