"""How partial results of a reduction are merged. Adding a reduction is a row of `COMBINERS`.

A combiner has a state of one or more fields. The functions here are written against `Arithmetic`, so
that they serve for a thread's running state and for the merge across threads alike.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from inductor_ext.region.dtypes import DType

State = Sequence[Any]
Fold = Callable[[str, Callable[[Any], Any]], Any]
"""Reduces a function of each element with a combiner of one field. Lanes past the row's end are left out."""


class Arithmetic(Protocol):
    def __call__(self, op: str, *operands: Any) -> Any:
        """A row of the op table. An operand may be a Python float, which takes the others' dtype."""


@dataclass(frozen=True)
class Combiner:
    identity: Callable[[DType], tuple[float, ...]]
    """The state of no elements, for the first field's dtype."""
    merge: Callable[[Arithmetic, State, State], State]
    summarise: Callable[[Arithmetic, Fold, State | None], State] | None = None
    """For a costly merge: the state after many more elements, from cheap folds and the state before, if any.

    Without it, an element is itself a state.
    """


def _lowest(dtype: DType) -> float:
    return -math.inf if dtype.is_float else torch.iinfo(dtype.in_torch).min


def _highest(dtype: DType) -> float:
    return math.inf if dtype.is_float else torch.iinfo(dtype.in_torch).max


def _simple(op: str, identity: Callable[[DType], float]) -> Combiner:
    return Combiner(lambda dtype: (identity(dtype),), lambda do, a, b: (do(op, a[0], b[0]),))


def _with_index(better: str, identity: Callable[[DType], float]) -> Combiner:
    """As in torch, NaN beats every number and a tie goes to the lower index. No lane has the identity's."""

    def merge(do: Arithmetic, a: State, b: State) -> State:
        a_is_nan, b_is_nan = do("ne", a[0], a[0]), do("ne", b[0], b[0])
        wins = do(
            "logical_or", do(better, a[0], b[0]), do("logical_and", a_is_nan, do("logical_not", b_is_nan))
        )
        ties = do("logical_or", do("eq", a[0], b[0]), do("logical_and", a_is_nan, b_is_nan))
        first = do("logical_or", wins, do("logical_and", ties, do("lt", a[1], b[1])))
        return do("where", first, a[0], b[0]), do("where", first, a[1], b[1])

    return Combiner(lambda dtype: (identity(dtype), math.inf), merge)


def _merge_moments(do: Arithmetic, a: State, b: State) -> State:
    """Welford's state is (mean, sum of squared deviations, count). This is Chan's merge of two."""
    count, gap = do("add", a[2], b[2]), do("sub", b[0], a[0])
    share = do("div", b[2], do("maximum", count, 1.0))
    step = do("mul", gap, share)
    between = do("mul", step, do("mul", gap, a[2]))
    return do("add", a[0], step), do("add", do("add", a[1], b[1]), between), count


def _moments(do: Arithmetic, fold: Fold, before: State | None) -> State:
    count = fold("sum", lambda x: 1.0)
    mean = do("div", fold("sum", lambda x: x), do("maximum", count, 1.0))
    fresh = mean, fold("sum", lambda x: do("mul", deviation := do("sub", x, mean), deviation)), count
    return _merge_moments(do, before, fresh) if before else fresh


def relative_exp(do: Arithmetic, x: Any, peak: Any) -> Any:
    """`exp(x - peak)`, but an infinite peak counts as zero, since it would turn every term into NaN."""
    return do("exp", do("sub", x, do("where", do("isinf", peak), 0.0, peak)))


def _merge_exponentials(do: Arithmetic, a: State, b: State) -> State:
    """The state is (maximum, sum of relative_exp(x, maximum))."""
    peak = do("maximum", a[0], b[0])
    return peak, do("add", *(do("mul", side[1], relative_exp(do, side[0], peak)) for side in (a, b)))


def _exponentials(do: Arithmetic, fold: Fold, before: State | None) -> State:
    peak = fold("max", lambda x: x)
    if before:
        peak = do("maximum", before[0], peak)
    total = fold("sum", lambda x: relative_exp(do, x, peak))
    if before:
        total = do("add", total, do("mul", before[1], relative_exp(do, before[0], peak)))
    return peak, total


COMBINERS: dict[str, Combiner] = {
    "sum": _simple("add", lambda dtype: 0),
    "prod": _simple("mul", lambda dtype: 1),
    "max": _simple("maximum", _lowest),
    "min": _simple("minimum", _highest),
    "any": _simple("bitwise_or", lambda dtype: 0),
    "all": _simple("bitwise_and", lambda dtype: 1),
    "argmax": _with_index("gt", _lowest),
    "argmin": _with_index("lt", _highest),
    "welford": Combiner(lambda dtype: (0, 0, 0), _merge_moments, _moments),
    "online_softmax": Combiner(lambda dtype: (-math.inf, 0), _merge_exponentials, _exponentials),
}


def identity_of(combiner: str, dtypes: Sequence[DType]) -> list[float]:
    """For fields of these dtypes. In an integer field, infinity stands for its largest value."""
    fields = COMBINERS[combiner].identity(dtypes[0])
    return [
        _highest(dtype) if value == math.inf else value for value, dtype in zip(fields, dtypes, strict=True)
    ]
