"""Values and sizes at which an algebraic shortcut, or a GPU's own instruction, parts from eager."""

import re

import pytest
import torch

from inductor_ext import explain
from inductor_ext.region.values import Reduce
from inductor_ext.transforms.online import in_fewest_passes
from tests.support.harness import (
    BF16,
    DEVICE,
    F32,
    OPTIONS,
    check,
    compiled,
    keeps_round_trips,
    launches,
    meta,
    randn,
    weight,
    without_chains,
)

pytestmark = pytest.mark.numerical

INF = torch.inf


def assert_matches(fn, *args, dynamic=None, tolerance=1e-5, **options):
    with launches() as seen:
        got = compiled(fn, dynamic, **options)(*args)
    assert seen
    torch.testing.assert_close(got, fn(*args), equal_nan=True, rtol=tolerance, atol=tolerance)
    return seen


def combiners(specs):
    regions = (in_fewest_passes(spec.region) for spec in specs)
    return {value.combiner for region in regions for value in region.values if isinstance(value, Reduce)}


def rows_with_infinities():
    x = randn(6, 40_000, dtype=F32)
    x[0], x[1, 7], x[2, :30_000], x[3] = -INF, INF, -INF, x[3] - 2e4
    x[4] = torch.where(x[4] > 0, 0, -INF)
    return x


@pytest.mark.parametrize(
    ("shift", "online"),
    [
        (lambda peak: peak, True),
        (lambda peak: peak.clamp(min=-1e4), True),
        (lambda peak: peak.clamp(-3, 3) + 1, True),
        (lambda peak: peak.masked_fill(peak.isinf(), 0), True),
        (lambda peak: peak.abs().log(), False),
        (lambda peak: -peak, False),
        pytest.param(lambda peak: peak.half().clamp(max=3).float(), False, marks=keeps_round_trips),
    ],
)
@pytest.mark.parametrize("claim", ["faster", "all"])
def test_an_online_softmax_holds_for_the_shift_that_was_written(shift, online, claim):
    def fn(x):
        return (x - shift(x.amax(-1, keepdim=True))).exp().sum(-1)

    assert ("online_softmax" in combiners(assert_matches(fn, rows_with_infinities(), claim=claim))) == online


@pytest.mark.parametrize(
    ("centre", "online"),
    [(lambda mean: mean, True), (lambda mean: mean.clamp(-1, 1), False), (torch.neg, False)],
)
def test_an_online_variance_holds_for_the_centre_that_was_written(centre, online):
    def fn(x):
        return (x - centre(x.mean(-1, keepdim=True))).square().sum(-1)

    assert ("welford" in combiners(assert_matches(fn, rows_with_infinities(), tolerance=1e-4))) == online


@pytest.mark.parametrize("factor", ["beta", "alpha"])
def test_a_factor_that_comes_from_a_size_drops_its_term_at_zero(factor):
    def fn(c, a, b):
        return torch.baddbmm(c, a, b, **{factor: a.shape[1] - 3})

    ours = compiled(fn, dynamic=True)
    for rows in (6, 3):
        c, a, b = (randn(2, *shape, dtype=F32) for shape in ((rows, 8), (rows, 16), (16, 8)))
        if rows == 3 and factor == "beta":
            c.fill_(torch.nan)
        with launches() as seen:
            torch.testing.assert_close(ours(c, a, b), fn(c, a, b), rtol=1e-4, atol=1e-4)
        assert seen


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, m: x[m].t().reshape(-1).abs().sum(),
        lambda x, m: x[m].t().reshape(-1).flip(0).mul(torch.arange(m.sum() * 6, device=DEVICE)).sum(),
        lambda x, m: (x[m].t() @ x[m]).relu(),
        lambda x, m: x[m].sum(0),
    ],
)
def test_a_size_that_depends_on_data_may_be_zero(fn, verify):
    x = randn(9, 6, dtype=F32)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        for picked in (4, 0, 1):
            assert_matches(fn, x, torch.arange(9, device=DEVICE) < picked, verify=verify)


@pytest.mark.core
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64], ids=str)
def test_integers_at_the_ends_of_their_range(dtype):
    def fn(x, y):
        results = ~x, -x, x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), 1 - x, x.abs(), x.sign()
        return [each.sum(-1) for each in results]

    limits = torch.iinfo(dtype)
    values = [limits.min, limits.min + 1, limits.max, 0, 1, 7, limits.min // 2, limits.max // 3]
    divisors = [2, 3, limits.max, limits.min or 5, 1, (limits.min // 4) or 9, 7, 100]
    x, y = (torch.tensor(each, dtype=dtype, device=DEVICE) for each in (values, divisors))
    assert_matches(fn, x[:, None].repeat(1, 8), y.repeat(8, 1))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (x @ w)[:, 5:].reshape(-1, 4, 5).transpose(1, 2).contiguous(),
        lambda x, w: (x @ w)[3::2, 5::4] * 2,
        lambda x, w: (x @ w) + torch.cat([x[:, :5], x[:, :20].reshape(-1, 5, 4).mT.flatten(1)], 1),
        lambda x, w: (x @ w) * x[:, :25].reshape(-1, 5, 5).mT.flatten(1).flip(0, 1),
        lambda x, w: (x @ w) * ((torch.arange(25, device=DEVICE) - 13) // 4),
    ],
)
def test_no_negative_number_is_divided(fn, dynamic):
    """The simulator refuses one."""
    assert_matches(fn, randn(11, 32, dtype=F32), weight(32, 25, F32), dynamic=dynamic)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_negative_float_wraps_on_its_way_to_uint8(dtype):
    x = torch.tensor([-1.0, -3.5, -0.5, -200.0, 3.0, 255.0, -128.0, 17.0], device=DEVICE).repeat(4, 1)
    assert_matches(lambda x: x.to(torch.uint8).sum(-1), x.to(dtype))


def test_float32_results_get_the_accurate_functions():
    def fn(x, tiny):
        return x.exp().amax(-1), (-x).sigmoid().amax(-1), tiny.sqrt().amax(-1)

    x = torch.linspace(60, 87, 512, device=DEVICE)[:, None].repeat(1, 8)
    with launches() as seen:
        got = compiled(fn)(x, x * 1e-42)
    assert seen
    for ours, exact in zip(got, fn(x.double(), (x * 1e-42).double()), strict=True):
        assert (ours / exact - 1).abs().max() < 3 * torch.finfo(F32).eps


def test_a_result_that_is_rounded_to_16_bits_keeps_the_fast_exponential():
    for dtype, spelling in ((BF16, "tl.exp2("), (F32, "libdevice.exp(")):
        [kernel] = explain(lambda x: x.softmax(-1), (meta(4096, 1024, dtype=dtype),)).kernels
        assert spelling in kernel.source


@pytest.mark.parametrize("options", [{"gluon": True}, {}])
@without_chains()
def test_rows_that_end_inside_a_vector_are_stored_without_an_overrun(options):
    """The first product is stored with padded strides, which TMA could address."""
    args = randn(70, 64), weight(64, 72)[:, :67], weight(67, 24)
    check(lambda x, up, down: (x @ up).relu() @ down, *args, kinds=["matmul"] * 2, **options)


@pytest.mark.core
@pytest.mark.parametrize(
    ("shape", "target", "options"),
    [
        ((64, 2**31), "h100", {}),
        ((1, 2**31), "h100", {"batch_invariant": True}),
        ((1, 2**32 - 8), "h100", {"batch_invariant": True}),
        ((1, 2**31 - 8), "mi300x", {"batch_invariant": True}),
    ],
)
def test_a_loop_counter_is_wide_enough_for_its_bound_and_a_step(shape, target, options):
    report = explain(lambda x: x.sum(-1), (meta(*shape, dtype=torch.int8),), target=target, options=options)
    kernel = report.kernels[0]
    assert re.search(r"ld\.global|global_load|buffer_load", kernel.assembly)
    for bound in re.findall(r"range\(0, (\w+),", kernel.source):
        assert re.search(rf"{bound} = tl.full\(\[\], \d+, tl.int64\)", kernel.source)


@pytest.mark.parametrize(("rows", "target"), [(2**32, "h100"), (2**26, "mi300x")])
def test_a_grid_that_is_too_large_is_declined(rows, target):
    report = explain(lambda x: x.sum(-1), (meta(rows, 16384),), target=target, options=OPTIONS)
    [declined] = report.declined
    assert not report.kernels
    assert re.search(rf"needs \d+ blocks, and {target} allows", declined.reason)


def test_rows_past_a_descriptors_reach_stay_with_pointers():
    for rows, language in ((2**30, "gluon"), (2**31, "triton")):
        [kernel] = explain(
            torch.mm, (meta(rows, 64), meta(64, 64)), options=OPTIONS | {"gluon": True}
        ).kernels
        assert kernel.language == language


@keeps_round_trips
def test_a_product_that_is_rounded_to_16_bits_is_not_fused_with_the_next_addition():
    """PTX allows that unless the instruction names a rounding, and no simulation of the text shows it."""

    def fn(x, y, z):
        return (y.float() * z.float()).half() + x.float().sum(-1, keepdim=True).half()

    [kernel] = explain(fn, (meta(64, 1024),) * 3, options={"claim": "all"}).kernels
    assert set(re.findall(r"(?:mul|fma)(?:\.rn)?(?=\.f16)", kernel.assembly)) == {"mul.rn"}
