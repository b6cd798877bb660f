"""The IR. A program is a block of ops on tiles, and an op may hold a block. `opcodes.py` lists the ops."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from sympy import Expr, Symbol

from inductor_ext.ir.opcodes import OPCODES, PURE, Effects
from inductor_ext.region.dtypes import DType
from inductor_ext.region.index import symbol
from inductor_ext.transforms.descriptors import Descriptor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Type:
    dtype: DType
    shape: Shape = ()
    pointer: bool = False
    storage: Literal["registers", "shared", "descriptor"] = "registers"
    """A buffer in shared memory is a row of slots. A descriptor has the shape of one copy."""

    def __str__(self) -> str:
        prefix = "*" * self.pointer if self.storage == "registers" else f"{self.storage} "
        return prefix + self.dtype.name + (str(list(self.shape)) if self.shape else "")


MBARRIER = DType("mbarrier", 64)
PHASE = Type(DType("phase", 32))


class InvalidProgram(ValueError):
    pass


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
class Range:
    step: int
    stages: int = 1
    """Loads run this far ahead. Those that feed a `dot` follow the program's stages."""
    flatten: bool = False
    """The loop within is pipelined across this one's turns."""

    def __str__(self) -> str:
        return (
            f"step {self.step}" + f", {self.stages} stages" * (self.stages > 1) + ", flattened" * self.flatten
        )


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

    def __post_init__(self) -> None:
        if self.opcode not in OPCODES:
            raise InvalidProgram(f"{self.opcode} has no row in OPCODES, which has to declare its effects")

    @property
    def effects(self) -> Effects:
        return OPCODES[self.opcode]

    @property
    def carried(self) -> list[tuple[Value, Value, Value, Value]]:
        """For each value that a `loop` or a `when` carries: it before, in the body, as yielded, and after."""
        if self.opcode not in ("loop", "when") or self.body is None:
            return []
        inside = self.body.arguments[self.opcode == "loop" :]
        return list(zip(self.operands[1:], inside, self.body.yields, self.results, strict=True))

    @property
    def uses(self) -> Iterator[Value]:
        """Every value that it reads, its body's included."""
        yield from self.operands
        if self.body:
            yield from (value for op in self.body.ops for value in op.uses)
            yield from self.body.yields

    @property
    def is_lasting(self) -> bool:
        return self.effects.lasting or (self.body is not None and any(op.is_lasting for op in self.body.ops))

    @property
    def is_pure(self) -> bool:
        """It depends on its operands alone, so it may be moved and merged freely."""
        return self.effects == PURE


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
    first_blocks: tuple[Expr, ...] = ()
    """The first block that takes each branch."""


def placeholder(position: int) -> Symbol:
    return symbol(f"_{position}")
