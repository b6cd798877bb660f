"""A few words for what a region computes, so that a profile can be read. Nothing else depends on them."""

from inductor_ext.region.region import Region
from inductor_ext.region.values import Apply, Cast, Dot, Load, Reduce, Swap

_MOST_OPERATIONS = 4
_UNTELLING = {
    *("add", "sub", "mul", "div", "fma", "rounded_divide", "reciprocal", "neg", "where", "isinf", "isnan"),
    *("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_not"),
}

Pattern = str | tuple["Pattern", ...]
"""An op and its operands in either order, a kind of value, `_` for any value, or `x` for one and the same."""

_IDIOMS: tuple[tuple[str, Pattern], ...] = (
    ("silu", ("div", "x", ("add", ("exp", ("neg", "x")), "Constant"))),
    ("silu", ("mul", "x", ("sigmoid", "x"))),
    ("gelu", ("add", ("erf", ("mul", "_", "Constant")), "Constant")),
    ("gelu", ("tanh", ("mul", "Constant", ("add", "_", ("mul", "Constant", "_"))))),
)
_ABSORBED = {
    "norm": ("sum", "welford"),
    "softmax": ("max", "sum", "exp"),
    "rotary": ("cos", "sin"),
    "draw": ("philox", "log", "log1p", "maximum", "softmax"),
}
"""What goes without saying beside each of these words."""


def words_for(region: Region) -> list[str]:
    """How the work is laid out, its operations in order, and how it is stored: `x3 norm rotary scatter`."""
    reader = _Reader(region)
    words: dict[int, str] = {}
    for position in range(len(region.values)):
        words[position], parts = reader.word(position)
        words |= dict.fromkeys(parts, "")
    absorbed = {each for word in words.values() for each in _ABSORBED.get(word, ())}
    operations = [word for word in dict.fromkeys(words.values()) if word and word not in absorbed]
    telling = [word for word in operations if word not in _UNTELLING][:_MOST_OPERATIONS]

    side_by_side = [f"x{region.matmuls_side_by_side}"] * (region.matmuls_side_by_side > 1)
    split = ["split"] * region.is_split + ["merge"] * region.merges_products
    scatter = ["scatter"] * any(store.subscripts for store in region.stores)
    return [*side_by_side, *split, *(telling + scatter or operations[:2])]


class _Reader:
    """Looks at a region's values as if there were no casts between them."""

    def __init__(self, region: Region) -> None:
        self._region, self._values = region, region.values
        self._sources: list[frozenset[int]] = []
        """For each value, the nearest products, reductions and swaps that it is computed from."""
        for position, value in enumerate(region.values):
            nearest = [[position]] if isinstance(value, Dot | Reduce | Swap) else None
            self._sources.append(frozenset().union(*nearest or (self._sources[arg] for arg in value.args)))

    def word(self, position: int) -> tuple[str, list[int]]:
        """The word for a value, if any, and the earlier values that the word accounts for."""
        value = self._values[position]
        if isinstance(value, Load) and not all(
            getattr(self._values[x], "clamped", False) for x in value.args
        ):
            return "gather", []
        if isinstance(value, Dot) and value.thin:
            return "lowrank", []
        if isinstance(value, Reduce):
            return value.combiner.removeprefix("online_"), []
        if not isinstance(value, Apply) or not value.dtype.is_float:
            return "", []
        for word, pattern in _IDIOMS:
            if parts := self._match(pattern, position, {}):
                return word, parts[1:]
        return self._role(position, value), []

    def _role(self, position: int, value: Apply) -> str:
        """An op may be known by where its operands come from."""
        sources, operands = {self._label(each) for each in self._sources[position]}, self._operands(position)
        if value.op in ("rsqrt", "sqrt") and sources & {"sum", "welford"}:
            return "norm"
        if value.op == "exp" and "max" in sources:
            return "softmax"
        if value.op == "mul" and self._are_different_products(*operands):
            return "gated"
        if value.op in ("add", "sub") and self._rotates(*operands):
            return "rotary"
        loads = [each for each in map(self._values.__getitem__, operands) if isinstance(each, Load)]
        if value.op == "add" and len(loads) == 1 and sources == {"Dot"}:
            is_whole = loads[0].address.has(self._region.rows)
            return "residual" if is_whole else "bias" if self._has_rows() else "add"
        return value.op

    def _has_rows(self) -> bool:
        """With one row, a bias and a residual look alike."""
        return bool(self._region.extents[self._region.rows] != 1)

    def _products(self, position: int) -> set[int]:
        return {each for each in self._sources[position] if self._label(each) in ("Dot", "Swap")}

    def _are_different_products(self, a: int, b: int) -> bool:
        first, second = self._products(a), self._products(b)
        return bool(first and second and first.isdisjoint(second))

    def _rotates(self, a: int, b: int) -> bool:
        """Two columns of the products with one weight, each times a factor that is no constant."""
        if not self._are_different_products(a, b) or not all(
            self._label(x) == "mul" and "Constant" not in map(self._label, self._operands(x)) for x in (a, b)
        ):
            return False
        return self._weights(a) == self._weights(b) and len(self._weights(a)) == 1

    def _weights(self, position: int) -> set[int]:
        dots, needed = self._region.dots | self._region.thin_dots, self._region.needed_for
        behind = needed(dots[each].right for each in needed([position]) if each in dots)
        return {value.input for value in map(self._values.__getitem__, behind) if isinstance(value, Load)}

    def _match(self, pattern: Pattern, position: int, bound: dict[str, int]) -> list[int] | None:
        """The ops that a pattern covers, the outermost first."""
        if isinstance(pattern, str):
            same = pattern == "x" and bound.setdefault("x", position) == position
            return [] if same or pattern in ("_", self._label(position)) else None
        if self._label(position) != pattern[0]:
            return None
        operands = self._operands(position)
        for order in (operands, operands[::-1]):
            trial = dict(bound)
            parts = [self._match(*pair, trial) for pair in zip(pattern[1:], order, strict=True)]
            if None not in parts:
                bound |= trial
                return [position, *(each for part in parts for each in part or ())]
        return None

    def _label(self, position: int) -> str:
        value = self._values[position]
        if isinstance(value, Reduce):
            return value.combiner
        return value.op if isinstance(value, Apply) else type(value).__name__

    def _operands(self, position: int) -> list[int]:
        def uncast(arg: int) -> int:
            while isinstance(value := self._values[arg], Cast):
                [arg] = value.args
            return arg

        return [uncast(arg) for arg in self._values[position].args]
