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
| `squeeze` | tile | | it without its last dimension, which is of one element |
| `reduce` | tiles | dimension | them merged along it by the body, which takes two sets of scalars |
| `assert` | condition | message | |
| `halves` | tile | | its left and its right columns |
| `swap` | tile | distance | at each column, the element of `column ^ distance` |
| `dot` | a, b, accumulator | whether TF32 | `accumulator + a @ b` |
| `finished` | accumulator | | the same, once every `dot` so far has ended |
| `load` | pointer, [mask] | | the elements, zero where masked |
| `store` | pointer, value, [mask] | | |
| `when` | condition | | |
| `loop` | stop, initial values | step, stages | what the body yielded last |

Expressions call the operands `_0`, `_1` and so on. A loop's body receives its counter, which starts
at zero, and then the carried values. The body of a `reduce` sees nothing outside itself.

The ops for shared memory and synchronisation are listed in `explicit.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from sympy import Expr, Symbol

from inductor_ext.regions.index import symbol
from inductor_ext.regions.tma import Descriptor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Type:
    dtype: str
    shape: Shape = ()
    pointer: bool = False
    storage: Literal["registers", "shared", "descriptor"] = "registers"
    """A buffer in shared memory is a row of slots. A descriptor has the shape of one copy."""

    def __str__(self) -> str:
        prefix = "*" * self.pointer if self.storage == "registers" else f"{self.storage} "
        return prefix + self.dtype + (str(list(self.shape)) if self.shape else "")


PHASE = Type("phase")
_WRITES = ("store", "assert", "shared_store", "tma_load", "tma_store", "init", "expect", "arrive")
_KEEP_THEIR_PLACE = ("load", "shared_load", "mma", "allocate", "barrier", *_WRITES)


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
class Barrier:
    """Result i of a barrier is its operand i, once it is safe to use."""

    kind: Literal["block", "fence", "mma_wait", "store_wait", "mbarrier_wait"]
    pending: int | None = None
    """How many of the latest MMAs or stores may still be running."""

    def __str__(self) -> str:
        return self.kind if self.pending is None else f"{self.kind} {self.pending}"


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
        return self.opcode in _WRITES or (
            self.body is not None and any(op.has_effect for op in self.body.ops)
        )

    @property
    def is_pure(self) -> bool:
        """It depends on its operands alone, so it may be moved and merged freely."""
        return self.opcode not in _KEEP_THEIR_PLACE and self.body is None


@dataclass(frozen=True)
class Block:
    arguments: tuple[Value, ...]
    ops: tuple[Op, ...]
    yields: tuple[Value, ...] = ()

    def walk(self) -> Iterator[Op]:
        """Every op, however deeply nested, in order."""
        for op in self.ops:
            yield op
            if op.body:
                yield from op.body.walk()


@dataclass(frozen=True)
class RowLayout:
    """Each warp holds one row of a tile, and each of its threads runs of `vector` neighbours."""

    vector: int


@dataclass(frozen=True)
class MmaLayout:
    """As wgmma leaves its result, for an instruction of `width` columns and `depth` along K."""

    width: int
    depth: int


@dataclass(frozen=True)
class Program:
    """The body's arguments are the kernel's: inputs, outputs, sizes, `counts` and `descriptors`."""

    body: Block
    grid: Expr
    """How many blocks of work there are, in terms of the sizes."""
    warps: int
    stages: int
    layout: RowLayout | MmaLayout | None = None
    """Of all tiles, in a program that is explicit about threads and shared memory. That takes Gluon."""
    most_programs: int | None = None
    """A persistent kernel starts no more programs than this, and they share the blocks out."""
    counts: tuple[Expr, ...] = ()
    descriptors: tuple[Descriptor, ...] = ()
    uses_wgmma: bool = False


def placeholder(position: int) -> Symbol:
    return symbol(f"_{position}")
