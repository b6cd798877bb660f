"""Every combiner, for every dtype, at awkward lengths, on the values that break reductions."""

import pytest
import torch

from inductor_ext.region.combiners import COMBINERS
from inductor_ext.region.values import Reduce
from inductor_ext.transforms.online import in_fewest_passes
from tests.support.harness import DEVICE, assert_accurate, compiled, in_float64, launches

pytestmark = pytest.mark.numerical

INF, NAN = torch.inf, torch.nan
LENGTHS = [0, 1, 31, 33, 4097, 70001]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


def float_rows(length, dtype, generator):
    """Plain rows, ties, NaN, each infinity, a masked row, a row masked but for its end, and zeros."""
    x = torch.randn(9, length, generator=generator) + 3
    x[1] = -x[1].round()
    if length:
        at = torch.randint(length, (4,), generator=generator)
        x[2, at[:2]], x[3, at[2]], x[4, at[3]] = NAN, INF, -INF
    x[5], x[6, :-1], x[7] = -INF, -INF, 0
    x[8, -1:] = 9
    return x.to(dtype)


def integer_rows(length, dtype, generator):
    """The whole range, ties, rows of each limit, and rows that are all zero or all one but for their end."""
    if dtype == torch.bool:
        low, high = 0, 1
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.randint(low, max(high, 2), (7, length), generator=generator)
    x[1], x[2], x[3], x[4], x[5], x[6] = x[1] % 3, low, high, 0, 1, x[6] | 1
    x[4, -1:], x[5, -1:] = 1, 0
    return x.to(dtype)


def exact_ops(x):
    results = [x.any(-1), x.all(-1)]
    if x.shape[-1]:
        results += [x.amax(-1), x.amin(-1), *x.max(-1), *x.min(-1)]
    if x.shape[-1] and x.dtype != torch.bool:
        results += [x.argmax(-1), x.argmin(-1)]
    return results if x.is_floating_point() else [*results, x.sum(-1), x.prod(-1)]


def rounded_ops(x):
    # Powers of two multiply exactly, so the product is the same in any order.
    factors = torch.where(x.isfinite(), torch.where(x > 6.5, -2.0, 1.0), x)
    return x.sum(-1), x.mean(-1), factors.prod(-1), x.var(-1, correction=0), x.logsumexp(-1), x.softmax(-1)


def run(fn, x):
    with launches() as seen:
        got = compiled(fn, dynamic=False)(x)
    assert bool(seen) == (x.numel() > 0)
    regions = [in_fewest_passes(spec.region) for spec in seen]
    return got, {value.combiner for region in regions for value in region.values if isinstance(value, Reduce)}


def case(dtype, length):
    """The longest rows take up to a minute each, so CI runs them for one dtype."""
    return pytest.param(
        dtype, length, marks=[pytest.mark.slow] * (dtype != torch.bfloat16 and length == max(LENGTHS))
    )


@pytest.mark.parametrize(
    ("dtype", "length"),
    [case(x, length) for x in (*FLOATS, *INTEGERS, torch.bool) for length in LENGTHS],
    ids=str,
)
def test_against_eager(dtype, length):
    rows = float_rows if dtype.is_floating_point else integer_rows
    x = rows(length, dtype, torch.Generator().manual_seed(length)).to(DEVICE)
    got, used = run(exact_ops, x)
    # Empty reductions are Inductor's, whose `any` of no uint8 is a bool.
    torch.testing.assert_close(got, exact_ops(x), rtol=0, atol=0, equal_nan=True, check_dtype=length > 0)
    if dtype.is_floating_point:
        got, also_used = run(rounded_ops, x)
        assert_accurate(got, rounded_ops(x), in_float64(rounded_ops, (x,)))
        # Inductor's decompositions spell `all` with `any`, and only a head's loss sums from the peak.
        assert length < 2 or used | also_used >= COMBINERS.keys() - {"all", "sum_from_peak", "draw"}
