"""The persistent main loop in plain Triton: tiles arrive by TMA, and Triton does the synchronising.

    for tile in range(program, tiles, programs), flattened:
        for k in range(0, K, block_k):
            acc = dot(a_desc.load([m, k]), b_desc.load([n, k]).T, acc)
        out_desc.store([m, n], epilogue(acc))

Flattened, the next tile's loads start during the epilogue. Triton cannot flatten loops that lie in branches,
so matmuls side by side get such a loop each. Each begins with the program whose turn it would be next.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from sympy import Expr, Integer, Symbol

from inductor_ext.ir import walker
from inductor_ext.ir.prefetch import prefetch_weights
from inductor_ext.ir.program import Bound, Program, Type, Value
from inductor_ext.ir.tiles import Function, Point, Tiles
from inductor_ext.ir.tiling import MatmulTiling
from inductor_ext.region.index import ZERO, Remainder
from inductor_ext.region.region import Region
from inductor_ext.region.values import Dot, Load, Store
from inductor_ext.transforms.descriptors import Descriptor, describe_access, operand_descriptors
from inductor_ext.transforms.nest import Branch, nest_of, walk
from schedules.persistent import PersistentSchedule


def refusal(region: Region, once_copied: bool) -> str | None:
    """Why a nest's operands cannot arrive by TMA, if they cannot. `once_copied`, any plain load can."""
    if region.groups:
        return "its rows come in groups"
    for loop in (loop for branch in nest_of(region) for loop in walk(branch.loops)):
        if loop.inner or loop.stores or loop.ends:
            return "it has a loop within a loop, or one whose bounds move"
        if loop.dots and loop.statistics:
            return "a statistic reads the operand, which never reaches registers"
        for dot in loop.dots.values():
            if not all(isinstance(region.values[operand], Load) for operand in (dot.left, dot.right)):
                return "an operand is computed"
            if region.space.unproved(dot.mask) or not (once_copied or all(operand_descriptors(region, dot))):
                return "an operand is not a box of whole, aligned vectors"
    return walker.refusal(region)


def build_tma(function: Function, schedule: PersistentSchedule) -> Program:
    program = _TmaWalker(MatmulTiling(function, schedule), schedule).build()
    return replace(program, most_programs=schedule.programs)


class _TmaWalker(walker.Walker):
    tiling: MatmulTiling

    def __init__(self, tiling: MatmulTiling, schedule: PersistentSchedule) -> None:
        super().__init__(tiling)
        self._programs, self._flatten = schedule.programs, schedule.overlapped
        self._declared: dict[Descriptor, Value] = {}

    def _shares(self) -> Iterator[tuple[Branch, Expr, Expr]]:
        """For each branch: this program's first tile of it, and how many tiles it has."""
        before, programs = ZERO, Integer(self._programs)
        for branch, across in self.tiling.tiles_across.items():
            first = self.builder.program_id()
            if (taken := Remainder(before, programs)) != 0:
                first = self.builder.let("first", Remainder(first + programs - taken, programs))
            yield branch, first, (tiles := self.tiling.blocks_of(across))
            before += tiles

    def _corner(self, branch: Branch, tile: Expr) -> Point:
        corner, across = self.tiling.position(tile, self.tiling.tiles_across[branch])
        return corner | {branch.columns: across * self.tiling.width}

    def prefetch(self) -> None:
        branch, first, tiles = next(self._shares())
        has_one = self.builder.inside("has_a_tile", [Bound(first, tiles)])
        assert has_one is not None
        self.builder.when(
            has_one, (), lambda: prefetch_weights(self.tiling, branch, self._corner(branch, first))
        )

    def start(self) -> None:
        def turn(branch: Branch, first: Expr, done: Expr) -> Sequence[Value]:
            return self.tile(branch, self._corner(branch, self.builder.let("tile", first + done)))

        for branch, first, tiles in self._shares():
            body = functools.partial(turn, branch, first)
            self.builder.loop("done", tiles - first, self._programs, (), body, flatten=self._flatten)

    def _argument(self, name: str, descriptor: Descriptor, block: dict[Symbol, int]) -> Value:
        if descriptor not in self._declared:
            self._declared[descriptor] = self.function.declare(name, descriptor, block)
        return self._declared[descriptor]

    def operands(self, dot: Dot, scope: Tiles, left: Tiles) -> Iterable[tuple[Value, Value]]:
        block = {dot.rows: left.shape[0], dot.axis: left.shape[1], dot.columns: self.tiling.width}
        a, b = operand_descriptors(self.region, dot)
        assert a and b
        if dot.left not in left.known:
            left.known[dot.left] = self._load(self._argument("a", a, block), left.corner, dot.axis)
        return [(left.known[dot.left], self._load(self._argument("b", b, block), left.corner, dot.columns))]

    def _load(self, descriptor: Value, corner: Point, columns: Symbol) -> Value:
        """A block as a matrix whose second axis is `columns`."""
        builder, name, type = (
            self.builder,
            descriptor.name[0],
            Type(descriptor.type.dtype, descriptor.type.shape),
        )
        block = builder.emit(name, type, "box_load", descriptor, *self.function.box_at(descriptor, corner))
        matrix = builder.reshape(block, type.shape[-2:])
        if self.function.descriptors[descriptor].axes[-1] == columns:
            return matrix
        return builder.emit(name, Type(type.dtype, matrix.type.shape[::-1]), "transpose", matrix)

    def store(self, store: Store, tiles: Tiles, slice_number: int) -> None:
        if not (len(store.axes) == 2 and (described := describe_access(self.region, store, *store.axes))):
            super().store(store, tiles, slice_number)
            return
        builder = self.builder
        descriptor = self._argument(
            f"out{store.output}", described, dict(zip(store.axes, tiles.shape, strict=True))
        )
        value = builder.reshape(
            builder.broadcast(tiles.value(store.value), tiles.shape), descriptor.type.shape
        )
        builder.effect("box_store", descriptor, value, *self.function.box_at(descriptor, tiles.corner))
