"""Tile rows that come in groups, such as the tokens of each expert, whose bounds lie in a tensor.

Each group starts a tile of its own. The grid has as many tiles as any bounds could need, so the host need not
know them. A block counts the groups' tiles to find its own, and ends at once if there is none for it.

    ends 3, 3, 30, and tiles of 16  ->  rows 0 to 2 of group 0;  3 to 18 and 19 to 29 of group 2;  none
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sympy import Expr, Integer

from inductor_ext.ir import partials
from inductor_ext.ir.program import Bound, Value
from inductor_ext.ir.tiles import Point, Tiles
from inductor_ext.ir.tiling import MatmulTiling
from inductor_ext.region.index import ZERO, Quotient, Space, Within, ceiling, symbol
from inductor_ext.region.values import Group
from schedules.units import next_power_of_two


class GroupedTiling(MatmulTiling):
    @property
    def _group_of_row(self) -> Group:
        [group] = self.function.region.groups.values()
        return group

    def tiles_down(self) -> Expr:
        rows, groups = self.extents[self.rows], self.extents[self._group_of_row.axis]
        most = ceiling(rows, self.height) + groups - 1
        return min(most, rows) if rows.is_Integer else most

    def with_rows(self, corner: Point, body: Callable[[Tiles], Sequence[Value]]) -> Sequence[Value]:
        builder, scope, rows = self.builder, self.scope(corner), self.extents[self.rows]
        tile, _ = Space({}).divmod(corner[self.rows], Integer(self.height))
        number, first, stop = self._search(scope, tile)
        scope.known.update(dict.fromkeys(self.function.region.groups, number))
        scope = replace(scope, stops={Within(self.rows, rows): symbol(stop.name)})
        has_rows = builder.inside("has_rows", [Bound(symbol(first.name), symbol(stop.name))])
        assert has_rows is not None
        start, reach = symbol(first.name), rows + self.height
        return builder.when(
            has_rows, (), lambda: body(self.along(scope, self.rows, start, self.height, reach))
        )

    def _search(self, scope: Tiles, tile: Expr) -> list[Value]:
        """The group that has this tile, the tile's first row, and the group's end. Zeros if none has."""
        builder, group, height = self.builder, self._group_of_row, Integer(self.height)
        count = next_power_of_two(int(self.extents[group.axis]))
        lanes = builder.lanes("groups", count, 1)
        starts, ends = self._bounds(scope.within(group.axis, ZERO, lanes, Integer(count), (1, count)), lanes)
        lengths = builder.extreme("lengths", "maximum", ends - starts, ZERO)
        tiles = builder.index("tiles", Quotient(lengths + height - 1, height))
        through = builder.emit("through", tiles.type, "running_sum", tiles)
        place = builder.let("place", tile - symbol(through.name) + symbol(tiles.name))
        is_own = builder.inside("is_own", [Bound(place, None), Bound(place, symbol(tiles.name))])
        assert is_own is not None
        found = (builder.index("own", each) for each in (lanes, starts + place * height, ends))
        sums = [partials.Partial("sum", (builder.apply("where", is_own, each, 0.0),)) for each in found]
        return [builder.reshape(each, ()) for each in partials.flattened(partials.reduce(builder, sums, 1))]

    def _bounds(self, groups: Tiles, lanes: Expr) -> tuple[Expr, Expr]:
        """Each group's rows. They are asserted to be in order, and stay in bounds even if they are not."""
        builder, group = self.builder, self._group_of_row
        rows, count = builder.index("all_rows", self.extents[self.rows]), self.extents[group.axis]
        starts, ends = (builder.cast(groups.value(x), builder.index_dtype, "bound") for x in group.args)

        def among_first(number: Expr) -> Value:
            return builder.apply("lt", builder.index("lanes", lanes), builder.index("count", number))

        starts, ends = (builder.apply("where", among_first(count), x, rows) for x in (starts, ends))
        in_order = builder.apply(
            "logical_and", builder.apply("le", starts, ends), builder.apply("le", ends, rows)
        )
        builder.effect(
            "assert", in_order, attribute="the offsets of the groups are out of order or out of bounds"
        )
        ends = builder.apply("where", among_first(count - 1), builder.apply("minimum", ends, rows), rows)
        return symbol(builder.apply("maximum", starts, 0.0).name), symbol(ends.name)
