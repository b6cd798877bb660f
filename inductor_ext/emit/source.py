"""A kernel's text, with what the compiler and the launcher need to know beside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sympy import Expr

from inductor_ext.region.index import ZERO, size_symbol
from inductor_ext.region.notation import evaluate
from inductor_ext.transforms.descriptors import Descriptor


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    """As in Triton's signatures: `*fp16`, `i32`. For a descriptor, the type of its elements."""
    aligned: bool = False
    """The promise to the compiler that this pointer is a multiple of 16."""
    in_place: bool = False
    """An output of which only some elements are written."""
    block: tuple[int, ...] = ()
    """For a descriptor, the shape of one copy."""


@dataclass(frozen=True)
class Box:
    """A descriptor at one launch's sizes."""

    parameter: Parameter
    tensor: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """What a launch passes after the pointers."""

    programs: int
    scalars: tuple[int, ...]
    boxes: tuple[Box, ...] = ()
    first_blocks: tuple[int, ...] = (0,)
    """For `check`, which runs each branch. They are not passed."""


@dataclass(frozen=True)
class Source:
    """The parameters are the tensors, the sizes, a dependent kernel's flag, `counts` and `descriptors`."""

    name: str
    text: str
    language: Literal["triton", "gluon"]
    parameters: tuple[Parameter, ...]
    grid: Expr
    warps: int
    stages: int
    contracts: bool
    """Whether the compiler may fuse a multiplication with an addition."""
    most_programs: int | None = None
    counts: tuple[Expr, ...] = ()
    """A persistent kernel's `tiles` and `steps`. As arguments, they let `check` run the text on fewer."""
    descriptors: tuple[Descriptor, ...] = ()
    first_blocks: tuple[Expr, ...] = (ZERO,)
    dependent: bool = False
    """It is launched before the kernel ahead of it has ended, and waits for that itself."""

    def call(self, sizes: Sequence[int], signals_early: bool = False) -> Call:
        values = {size_symbol(position): size for position, size in enumerate(sizes)}

        def numbers(exprs: Sequence[Expr]) -> tuple[int, ...]:
            return tuple(evaluate(expr, values) for expr in exprs)

        boxes = tuple(
            Box(
                parameter,
                each.tensor,
                evaluate(each.offset, values),
                numbers(each.shape),
                numbers(each.strides),
            )
            for parameter, each in zip((p for p in self.parameters if p.block), self.descriptors, strict=True)
        )
        blocks = evaluate(self.grid, values)
        programs = min(blocks, self.most_programs or blocks)
        flag = [int(signals_early)] * self.dependent
        return Call(programs, (*sizes, *flag, *numbers(self.counts)), boxes, numbers(self.first_blocks))
