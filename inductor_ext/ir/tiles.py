"""Evaluate a region's scalar program on whole tiles."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from sympy import Expr, Integer, Symbol

from inductor_ext.ir import partials
from inductor_ext.ir.builder import Builder
from inductor_ext.ir.program import Bound, Shape, Type, Value
from inductor_ext.region.dtypes import BOOL, FLOAT32, INT16, INT32, INT64
from inductor_ext.region.index import (
    ONE,
    ZERO,
    Remainder,
    Space,
    Within,
    ceiling,
    expand,
    known_divisor,
    symbol,
)
from inductor_ext.region.ranges import lies_within, range_of, whole_numbers_of
from inductor_ext.region.region import Region
from inductor_ext.region.values import (
    Apply,
    Cast,
    Constant,
    Dot,
    Inside,
    Load,
    Position,
    Reduce,
    Store,
    Subscript,
    Swap,
    is_accumulation,
)
from inductor_ext.transforms.descriptors import Descriptor
from inductor_ext.transforms.online import in_fewest_passes
from inductor_ext.transforms.overwriting import reads_what_it_stores_over
from inductor_ext.transforms.packed.repeats import Runs, coarsened
from schedules.matmul import SMALLEST_SIDE
from schedules.units import next_power_of_two

Point = dict[Symbol, Expr]
_WIDEST_WARP = 64


@dataclass(frozen=True)
class Chaining:
    """What a dependent kernel does before it waits for the one ahead of it."""

    signals: bool = False
    """It takes a flag, which tells it to let the next kernel start at once."""
    prefetched_depth: int = 0
    """How far along K it asks L2 for its weights."""


class Function:
    """A kernel's function under construction, with its parameters declared."""

    def __init__(self, region: Region, wide: bool, chaining: Chaining | None) -> None:
        """Indices are `wide` if they need 64 bits."""
        self.region, self.chaining, self.builder = region, chaining, Builder(INT64 if wide else INT32)
        self.inputs, self.outputs = (
            [self.builder.argument(f"{name}{i}", Type(x.dtype, pointer=True)) for i, x in enumerate(tensors)]
            for name, tensors in (("in", region.inputs), ("out", region.outputs))
        )
        for size in region.size_symbols:
            self.builder.argument(size.name, Type(self.builder.index_dtype))
        self.signals_early = self.builder.argument("signals_early", Type(INT32)) if chaining else None
        self.subscripts = {x.name: i for i, x in enumerate(region.values) if isinstance(x, Subscript)}
        self.descriptors: dict[Value, Descriptor] = {}
        self.warps = 1
        self.vector: int | None = None
        """The tiling sets both. Without tensor cores, a thread takes so many of each operand along K."""

    def online(self) -> "Function":
        """For the same region in the fewest passes."""
        return Function(in_fewest_passes(self.region), self.builder.index_dtype == INT64, self.chaining)

    def declare(self, name: str, descriptor: Descriptor, block: Mapping[Symbol, int]) -> Value:
        """A descriptor as one more parameter, for blocks of these extents."""
        shape = tuple(block.get(axis, 1) for axis in descriptor.axes)
        type = Type(self.region.tensors[descriptor.tensor].dtype, shape, storage="descriptor")
        argument = self.builder.argument(f"{name}_desc", type)
        self.descriptors[argument] = descriptor
        return argument

    def box_at(self, descriptor: Value, corner: Point) -> list[Value]:
        """The coordinates of a descriptor's block."""
        starts = (self.builder.index(f"first_{x}", corner[x]) for x in self.descriptors[descriptor].axes)
        return [self.builder.cast(start, INT32, start.name) for start in starts]


@dataclass(frozen=True)
class Edge:
    """Where a loop's ends are peeled off: the conditions that then hold, within bounds of its own."""

    conditions: frozenset[Within]
    bounds: tuple[Bound, ...] = ()


@dataclass(eq=False)
class Tiles:
    """The values of a region where some axes are bound to tiles of indices. It sees those of outer scopes."""

    function: Function
    corner: Point
    """The first index along each axis."""
    coordinates: Point
    reach: Point
    """What the coordinates stay below, which decides the masks."""
    shape: Shape = ()
    edge: Edge | None = None
    spread: Symbol | None = None
    """A vector along this axis is loaded at the tile's shape, so that each thread reads its elements from
    the cache instead of getting them through shared memory."""
    slices: Sequence["Tiles"] = ()
    """If it is a slice of a tile: all of them, in order."""
    eviction: Mapping[Load, str] = field(default_factory=dict)
    known: collections.ChainMap[int, Value] = field(default_factory=collections.ChainMap)
    stops: Mapping[Within, Expr] = field(default_factory=dict)
    """Edges that come early in this block, as the end of a group of rows does."""
    aligned: tuple[Symbol | None, ...] = ()
    """In an operand's tile: each dimension's axis, if the tile starts at a multiple of its extent there."""
    spacing: int = 1
    """In one plane of a right operand: how far apart along K its rows lie."""
    _groups: dict[object, tuple[partials.Partial, Value]] = field(default_factory=dict, init=False)

    def within(self, axis: Symbol, start: Expr, index: Expr, reach: Expr, shape: Shape) -> "Tiles":
        """An inner scope, with one more axis bound."""
        bound = self.corner | {axis: start}, self.coordinates | {axis: index}, self.reach | {axis: reach}
        return Tiles(self.function, *bound, shape, known=self.known.new_child(), stops=self.stops)

    @property
    def _builder(self) -> Builder:
        return self.function.builder

    @functools.cached_property
    def _space(self) -> Space:
        return Space(self.reach)

    def value(self, position: int) -> Value:
        """Its arguments are evaluated first, each in turn, as a recursion would."""
        pending = [position]
        while pending:
            if (current := pending[-1]) in self.known:
                pending.pop()
            elif thin := self.function.region.thin_dots.get(current):
                self.known[current] = self._thin_product(thin)
            elif missing := [x for x in self.function.region.values[current].args if x not in self.known]:
                pending += reversed(missing)
            else:
                self.known[current] = self._evaluate(current)
        return self.known[position]

    def compute_ahead(self, roots: Iterable[int]) -> None:
        """Evaluate whatever some values need that takes no further axis and no unfinished accumulation."""
        region = self.function.region
        for position in region.needed_for(roots, given=self.known):
            value, is_bound = region.values[position], region.spans[position] <= self.coordinates.keys()
            if is_bound and not is_accumulation(value) and all(arg in self.known for arg in value.args):
                self.value(position)

    def _evaluate(self, position: int) -> Value:
        builder = self._builder
        match value := self.function.region.values[position]:
            case Load() if runs := self._runs_of(value):
                return self._repeated(*runs)
            case Load():
                spreads = self.spread in value.address.free_symbols
                return self._load(value, f"x{value.input}", self.shape if spreads else ())
            case Constant(dtype, literal):
                return builder.constant("c", Type(dtype), literal)
            case Position(dtype, index):
                return builder.cast(builder.index("position", self.at(index)), dtype, "position")
            case Inside(mask):
                return self.mask("inside", mask) or builder.constant("inside", Type(BOOL), "True")
            case Cast(dtype, (source,)) if self.aligned and dtype == FLOAT32 and self._is_a_code(source):
                code = self.value(source)
                return builder.emit("code", Type(dtype, code.type.shape), "from_code", code)
            case Cast(dtype, (source,)):
                return builder.cast(self.value(source), dtype, f"as_{dtype}")
            case Apply(_, op, args):
                return builder.apply(op, *map(self.value, args))
            case Subscript(clamped=True):
                return self._clamped(value)
            case Subscript():
                return self._checked(value)
            case Swap(_, (source,), _, distance) if distance >= self.shape[1]:
                return self.slices[self.slices.index(self) ^ distance // self.shape[1]].value(source)
            case Swap(dtype, (source,), _, distance):
                return builder.emit(
                    "swapped", Type(dtype, self.shape), "swap", self.value(source), attribute=distance
                )
            case Reduce(group=int(group)):
                return self._reduced_in_groups(value, group)
        raise AssertionError(f"no loop has computed {value}")

    def _is_a_code(self, position: int) -> bool:
        values = self.function.region.values
        is_integer = not values[position].dtype.is_float and values[position].dtype != BOOL
        return is_integer and lies_within(range_of(values, position), whole_numbers_of(INT16))

    def _runs_of(self, load: Load) -> tuple[Load, Runs] | None:
        """If an operand's load repeats its elements: the load that reads each once, and the runs."""
        if self.edge and not self.edge.bounds:
            load = replace(load, mask=tuple(each for each in load.mask if each not in self.edge.conditions))
        spans = (min(span, self.function.vector or span) for span in self._spans)
        widths = tuple((axis, width) for axis, width in zip(self.aligned, spans, strict=False) if axis)
        coarse, runs = coarsened(self.function.region, load, widths)
        is_within_spacing = bool(runs) and 1 < runs[0][1] < self.spacing
        return (coarse, runs) if any(run > 1 for _, run in runs) and not is_within_spacing else None

    @property
    def _spans(self) -> Shape:
        """How many indices the tile reaches over in each dimension."""
        return (self.shape[0] * self.spacing, *self.shape[1:]) if self.shape else ()

    def is_alike_in_every_plane(self, load: Load) -> bool:
        found = self._runs_of(load)
        return found is not None and found[1][0][1] >= self.spacing

    def _repeated(self, coarse: Load, runs: Runs) -> Value:
        builder, tiles = self._builder, self
        repeats = {self.aligned.index(axis): (axis, run) for axis, run in runs if run > 1}
        for dim, (axis, run) in repeats.items():
            start, count = Space({}).divmod(self.corner[axis], Integer(run))[0], self._spans[dim] // run
            vector = self.function.vector and max(self.function.vector // run, 1)
            lanes = builder.lanes(f"runs_{axis}", count, dim, vector) if count > 1 else ZERO
            tiles = tiles.within(axis, start, start + lanes, ceiling(self.reach[axis], run), ())
        loaded = tiles._load(coarse, f"x{coarse.input}", ())
        for dim, (_, run) in repeats.items():
            loaded = builder.repeat(loaded, dim, run if dim else run // self.spacing)
        return loaded

    def lanes_of(self, reduce: Reduce) -> partials.Partial:
        """A state in each lane: the element there, or the identity where the mask is false."""
        elements, valid = [self.value(each) for each in reduce.elements], self.mask("valid", reduce.mask)
        return partials.padded(self._builder, reduce.combiner, elements, valid, self.shape)

    def _reduced_in_groups(self, reduce: Reduce, group: int) -> Value:
        builder, (rows, columns) = self._builder, self.shape
        state, like = self._state_of_groups(reduce, (rows, columns // group, group))
        type = Type(reduce.dtype, like.type.shape)
        return builder.reshape(
            builder.emit("in_groups", type, "broadcast", state.fields[reduce.field], like), self.shape
        )

    def _state_of_groups(self, reduce: Reduce, shape: Shape) -> tuple[partials.Partial, Value]:
        """With the tile seen in a shape whose last dimension is a group. Also gives the elements so seen."""
        builder, key, last = (
            self._builder,
            (reduce.combiner, reduce.elements, reduce.mask, shape),
            len(shape) - 1,
        )
        if key in self._groups:
            return self._groups[key]
        if partials.is_summarised(reduce):
            elements, valid = self.elements_of(reduce, shape)
            state = partials.summarise(builder, reduce.combiner, [(elements, valid)], last)
            self._groups[key] = state, elements[0]
        else:
            fields = tuple(builder.reshape(each, shape) for each in self.lanes_of(reduce).fields)
            [state] = partials.reduce(builder, [partials.Partial(reduce.combiner, fields)], last)
            self._groups[key] = state, fields[0]
        return self._groups[key]

    def elements_of(self, reduce: Reduce, shape: Shape) -> partials.Elements:
        def shaped(value: Value) -> Value:
            return self._builder.reshape(self._builder.broadcast(value, self.shape), shape)

        valid = self.mask("valid", reduce.mask)
        return tuple(shaped(self.value(each)) for each in reduce.elements), valid and shaped(valid)

    def _thin_product(self, dot: Dot) -> Value:
        """One step covers its depth. The slices of a tile each multiply their own columns."""
        builder, (rows, columns) = self._builder, self.shape
        depth = max(next_power_of_two(int(self.function.region.extents[dot.axis])), SMALLEST_SIDE)
        left, right = (
            self.within(dot.axis, ZERO, builder.lanes(f"thin_{dot.axis}", depth, dim), Integer(depth), shape)
            for dim, shape in ((1, (rows, depth)), (0, (depth, columns)))
        )
        operands = left.operand(dot.left, "a", dot.mask), right.operand(dot.right, "b", dot.mask)
        zeros = builder.constant("thin", Type(dot.dtype, self.shape), "0")
        return builder.emit("thin", zeros.type, "dot", *operands, zeros, attribute=dot.precision)

    def at(self, expr: Expr, instead: Mapping[Symbol, Expr] | None = None) -> Expr:
        """An expression of the region, in the kernel's values."""
        positions = self.function.subscripts
        subscripts = {x: symbol(self.value(positions[x]).name) for x in expr.free_symbols & positions.keys()}
        expr = self._space.with_nonnegative_dividends(expr)
        return expr.xreplace(
            {**self.coordinates, **subscripts, **self._places_in_runs(expr), **(instead or {})}
        )

    def _places_in_runs(self, expr: Expr) -> Point:
        """In an aligned tile `k % 8` is the same at every step, and so can leave the loop."""
        places = {}
        for part in expr.atoms(Remainder) if self.aligned else ():
            index, run = part.args
            for axis, width in zip(self.aligned, self._spans, strict=True):
                if axis and run.is_Integer and width % run == known_divisor(index - axis) % run == 0:
                    place = expand(self.coordinates[axis] - self.corner[axis])
                    first, lanes = place.as_coeff_Add()
                    is_fixed = known_divisor(lanes) % run == 0  # As it is within a plane.
                    places[part] = Remainder(first if is_fixed else place, run)
        return places

    def _clamped(self, subscript: Subscript) -> Value:
        builder, index = self._builder, self.value(subscript.args[0])
        last = builder.cast(builder.index("last", subscript.extent - 1), INT64, "last")
        index = builder.apply("minimum", builder.apply("maximum", index, 0.0), last)
        return builder.cast(index, builder.index_dtype, "subscript")

    def _checked(self, subscript: Subscript) -> Value:
        """An index from memory, asserted to be in range. Where it is not it becomes zero, and stays safe."""
        builder, index = self._builder, self.value(subscript.args[0])
        if subscript.extent.is_Integer:
            possible = range_of(self.function.region.values, subscript.args[0])
            if lies_within(possible, (0, int(subscript.extent) - 1)):
                return builder.cast(index, builder.index_dtype, "subscript")
        name = symbol(index.name)
        in_range = builder.inside("in_range", [Bound(name, None), Bound(name, subscript.extent)])
        assert in_range is not None
        holds = in_range
        if mask := self.mask("used", subscript.mask):
            holds = builder.apply("logical_or", in_range, builder.apply("logical_not", mask))
        builder.effect("assert", holds, attribute="index out of bounds")
        return builder.cast(builder.apply("where", in_range, index, 0.0), builder.index_dtype, "subscript")

    def mask(self, name: str, mask: Iterable[Within]) -> Value | None:
        """Only the bounds that some lane could break."""
        bounds: list[Bound] = []
        for condition in mask:
            if self.edge and condition in self.edge.conditions:
                bounds += self.edge.bounds
                continue
            if condition in self.stops:
                bounds.append(Bound(self.at(condition.index), self.stops[condition]))
                continue
            if not self._space.nonnegative(condition.index):
                bounds.append(Bound(self.at(condition.index), None))
            if not self._space.below(condition.index, condition.extent):
                bounds.append(Bound(self.at(condition.index), self.at(condition.extent)))
        return self._builder.inside(name, list(dict.fromkeys(bounds)))

    def operand(self, position: int, name: str, mask: Iterable[Within]) -> Value:
        """A whole tile, even along an axis of one element, with zeros where the mask is false."""
        builder, values = self._builder, self.function.region.values
        if isinstance(source := values[position], Load) and position not in self.known:
            self.known[position] = self._load(source, name, self.shape)
        while isinstance(source, Cast):
            source = values[source.args[0]]
        gives_zeros = isinstance(source, Load) and (source is values[position] or not self._runs_of(source))
        operand, masked = self.value(position), source.mask if gives_zeros else ()  # type: ignore[union-attr]
        if valid := self.mask("valid", (each for each in mask if each not in masked)):
            operand = builder.apply("where", valid, operand, 0.0, name=name)
        return builder.broadcast(operand, self.shape)

    def _load(self, load: Load, name: str, shape: Shape) -> Value:
        return self._builder.load(name, *self._source(load, name), shape, self.eviction.get(load))

    def _source(self, load: Load, name: str) -> tuple[Value, Value | None]:
        pointer = self._builder.offset(f"{name}_ptr", self.function.inputs[load.input], self.at(load.address))
        return pointer, self.mask(f"{name}_mask", load.mask)

    def prefetch(self, load: Load) -> None:
        builder, (pointer, mask) = self._builder, self._source(load, "ahead")
        mask = mask or builder.constant("ahead_mask", Type(BOOL), "True")
        builder.effect("prefetch", builder.broadcast(pointer, mask.type.shape), mask)

    def store(self, store: Store) -> None:
        reduce = self.function.region.values[store.value]
        if isinstance(reduce, Reduce) and self._stores_one_column(store, reduce):
            self._store_statistic(store, reduce)
        else:
            value = self.value(store.value)
            pointer, mask = self._destination(store)
            may_race = self._is_replicated(pointer) or self.function.region.tensor_of(store).in_place
            if may_race and reads_what_it_stores_over(self.function.region, store):
                self._builder.effect("await_loads")
            self._builder.store(pointer, value, mask)

    def _is_replicated(self, tile: Value) -> bool:
        """Whether several warps may hold one element, because the tile is small or is broadcast."""
        enough = max(self.function.warps * _WIDEST_WARP, math.prod(self.shape))
        return self.function.warps > 1 and math.prod(tile.type.shape) < enough

    def _stores_one_column(self, store: Store, reduce: Reduce) -> bool:
        """Whether a group is made of whole slices, and only its first lane is stored."""
        if not reduce.group or reduce.group < self.shape[1]:
            return False
        return Within(Remainder(reduce.axis, Integer(reduce.group)), ONE) in store.mask

    def _store_statistic(self, store: Store, reduce: Reduce) -> None:
        """Each slice is reduced in its turn, which frees its registers. The group's last one stores."""
        self._state_of_groups(reduce, self.shape)
        count, end = cast(int, reduce.group) // self.shape[1], self.slices.index(self) + 1
        if end % count == 0:
            group, axis = self.slices[end - count : end], reduce.axis
            state = partials.merged(self._builder, [x._state_of_groups(reduce, x.shape)[0] for x in group])
            first, value = group[0].corner[axis], state.fields[reduce.field]
            pointer, mask = self.within(axis, first, first, self.reach[axis], ())._destination(store)
            self._builder.store(pointer, value, mask)

    def read_back(self, store: Store) -> None:
        """Take a value from where an earlier pass stored it, instead of computing it again."""
        self.known[store.value] = self._builder.load(f"y{store.output}", *self._destination(store))

    def _destination(self, store: Store) -> tuple[Value, Value | None]:
        name, output = f"out{store.output}", self.function.outputs[store.output]
        pointer = self._builder.offset(f"{name}_ptr", output, self.at(store.address))
        return pointer, self.mask(f"{name}_mask", store.mask)
