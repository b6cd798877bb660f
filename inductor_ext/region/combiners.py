"""How partial results of a reduction are merged. Adding a reduction is a row of `COMBINERS`.

A combiner has a state of one or more fields. The functions here are written against `Arithmetic`, so
that they serve for a thread's running state and for the merge across threads alike.

A merge must give the same bits whichever state comes first, however the compiler fuses its multiplications.
Two lanes that exchange states each take their own first, and from Triton 3.8 all of a warp's lanes then store
their result to one address in shared memory (triton-lang/triton#11614).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from inductor_ext.region.dtypes import DType

State = Sequence[Any]
Fold = Callable[[str, Callable[..., Any]], Any]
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


def _in_order(do: Arithmetic, a_is_first: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return do("where", a_is_first, a, b), do("where", a_is_first, b, a)


def _merge_moments(do: Arithmetic, a: State, b: State) -> State:
    """Welford's state is (mean, sum of squared deviations, count). This is Chan's merge of two.

    It starts from the mean of more elements, which an outlier among a few others then cannot blur.
    """
    a_leads = do("where", do("eq", a[2], b[2]), do("lt", a[0], b[0]), do("gt", a[2], b[2]))
    (mean, other), (most, fewer) = (_in_order(do, a_leads, a[field], b[field]) for field in (0, 2))
    count, gap = do("add", a[2], b[2]), do("sub", other, mean)
    step = do("mul", gap, do("div", fewer, do("maximum", count, 1.0)))
    between = do("mul", do("mul", step, most), gap)
    return do("add", mean, step), do("add", do("add", a[1], b[1]), between), count


def _moments(do: Arithmetic, fold: Fold, before: State | None) -> State:
    """The mean starts at an element, so that it is exact for equal ones and cannot overflow.

    That element may be an outlier, whose rounding a second correction takes out.
    """
    count = fold("sum", lambda x: 1.0)
    share = do("reciprocal", count)

    def corrected(mean: Any) -> Any:
        return do("add", mean, fold("sum", lambda x: do("mul", do("sub", x, mean), share)))

    mean = do("where", do("eq", count, 0.0), 0.0, corrected(corrected(fold("max", lambda x: x))))
    fresh = mean, fold("sum", lambda x: do("mul", deviation := do("sub", x, mean), deviation)), count
    return _merge_moments(do, before, fresh) if before else fresh


def _finite(do: Arithmetic, peak: Any) -> Any:
    """An infinite peak counts as zero, since subtracting it would turn every term into NaN."""
    return do("where", do("isinf", peak), 0.0, peak)


def relative_exp(do: Arithmetic, x: Any, peak: Any) -> Any:
    return do("exp", do("sub", x, _finite(do, peak)))


def _merge_exponentials(do: Arithmetic, a: State, b: State) -> State:
    """The state is (maximum, sum of relative_exp(x, maximum)). Only the lower one's sum is rescaled."""
    low, peak = do("minimum", a[0], b[0]), do("maximum", a[0], b[0])
    of_low, of_peak = _in_order(do, do("lt", a[0], b[0]), a[1], b[1])
    return peak, do("fma", of_low, relative_exp(do, low, peak), of_peak)


def _exponentials(do: Arithmetic, fold: Fold, before: State | None) -> State:
    peak = fold("max", lambda x: x)
    if before:
        peak = do("maximum", before[0], peak)
    total = fold("sum", lambda x: relative_exp(do, x, peak))
    if before:
        total = do("add", total, do("mul", before[1], relative_exp(do, before[0], peak)))
    return peak, total


def _merge_gaps(do: Arithmetic, a: State, b: State) -> State:
    """The state is (maximum, sum of w * (x - maximum), sum of w), for elements x and weights w."""
    peak = do("maximum", a[0], b[0])
    rises = (do("sub", _finite(do, side[0]), _finite(do, peak)) for side in (a, b))
    totals = (do("fma", rise, side[2], side[1]) for rise, side in zip(rises, (a, b), strict=True))
    return peak, do("add", *totals), do("add", a[2], b[2])


def _gaps(do: Arithmetic, fold: Fold, before: State | None) -> State:
    peak = fold("max", lambda x, w: x)
    shift = _finite(do, peak)
    fresh = peak, fold("sum", lambda x, w: do("mul", w, do("sub", x, shift))), fold("sum", lambda x, w: w)
    return _merge_gaps(do, before, fresh) if before else fresh


def _merge_draws(do: Arithmetic, a: State, b: State) -> State:
    """The state is (maximum, the greatest x - maximum + noise, its position).

    Beside a large x itself, such as a mask's fill, the noise would be rounded away.
    """
    peak = do("maximum", a[0], b[0])
    of_a, of_b = (do("add", do("sub", side[0], _finite(do, peak)), side[1]) for side in (a, b))
    first = do("where", do("eq", of_a, of_b), do("gt", a[2], b[2]), do("gt", of_a, of_b))
    is_nan = do("logical_or", do("isnan", of_a), do("isnan", of_b))
    return peak, do("maximum", of_a, of_b), do("where", is_nan, 0.0, do("where", first, a[2], b[2]))


def _draws(do: Arithmetic, fold: Fold, before: State | None) -> State:
    peak = fold("max", lambda x, noise, position: x)

    def key(x: Any, noise: Any, position: Any) -> Any:
        return do("add", do("sub", x, _finite(do, peak)), noise)

    best = fold("max", key)
    fresh = peak, best, fold("max", lambda *each: do("where", do("eq", key(*each), best), each[2], 0.0))
    return _merge_draws(do, before, fresh) if before else fresh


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
    "sum_from_peak": Combiner(lambda dtype: (-math.inf, 0, 0), _merge_gaps, _gaps),
    "draw": Combiner(lambda dtype: (-math.inf, -math.inf, 0), _merge_draws, _draws),
}


def identity_of(combiner: str, dtypes: Sequence[DType]) -> list[float]:
    """For fields of these dtypes. In an integer field, infinity stands for its largest value."""
    fields = COMBINERS[combiner].identity(dtypes[0])
    return [
        _highest(dtype) if value == math.inf else value for value, dtype in zip(fields, dtypes, strict=True)
    ]
