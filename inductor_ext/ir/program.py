"""The IR. A program is a block of ops on tiles, and an op may hold a block of its own.

| opcode | operands | attribute | result |
| --- | --- | --- | --- |
| `program_id` | | | this block's number |
| `arange` | | | 0, 1, ... along the one dimension of its shape that is longer than 1 |
| `constant` | | literal | that literal, filling the result's shape |
| `index` | integers | expression | its value |
| `inside` | integers | bounds | whether all of them hold |
| `offset` | pointer, integers | expression | the pointer moved by that many elements |
| `cast`, `broadcast` | value | | the value in the result's dtype, or shape |
| `apply` | values | row of the op table | that op |
| `reshape` | tile | | the same elements in the result's shape |
| `reduce` | tiles | dimension | them merged along it by the body, which takes two sets of scalars |
| `assert` | condition | message | |
| `halves` | tile | | its left and its right columns |
| `dot` | a, b, accumulator | whether TF32 | `accumulator + a @ b` |
| `load` | pointer, [mask] | | the elements, zero where masked |
| `store` | pointer, value, [mask] | | |
| `loop` | stop, initial values | step, stages | what the body yielded last |

Expressions call the operands `_0`, `_1` and so on. A loop's body receives its counter, which starts
at zero, and then the carried values. The body of a `reduce` sees nothing outside itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sympy import Expr, Symbol

from inductor_ext.regions.index import symbol

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Type:
    dtype: str
    shape: Shape = ()
    pointer: bool = False

    def __str__(self) -> str:
        return "*" * self.pointer + self.dtype + (str(list(self.shape)) if self.shape else "")


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    type: Type


@dataclass(frozen=True)
class Bound:
    """`index < limit`, or `index >= 0` when there is no limit."""

    index: Expr
    limit: Expr | None


@dataclass(frozen=True)
class Op:
    opcode: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attribute: Any = None
    body: "Block | None" = None

    @property
    def uses(self) -> Iterator[Value]:
        """Every value that it reads, its body's included."""
        yield from self.operands
        if self.body:
            yield from (value for op in self.body.ops for value in op.uses)
            yield from self.body.yields

    @property
    def has_effect(self) -> bool:
        return self.opcode in ("store", "assert") or (
            self.body is not None and any(op.has_effect for op in self.body.ops)
        )

    @property
    def is_pure(self) -> bool:
        """It depends on its operands alone, so it may be moved and merged freely."""
        return self.opcode not in ("load", "store", "assert") and self.body is None


@dataclass(frozen=True)
class Block:
    arguments: tuple[Value, ...]
    ops: tuple[Op, ...]
    yields: tuple[Value, ...] = ()


@dataclass(frozen=True)
class Program:
    """The body's arguments are the kernel's: the inputs, the outputs, then the sizes."""

    body: Block
    grid: Expr
    """How many blocks run, in terms of the sizes."""
    warps: int
    stages: int


def placeholder(position: int) -> Symbol:
    return symbol(f"_{position}")
