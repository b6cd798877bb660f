"""Several accumulators, siblings, and epilogues that move data or reduce within a tile."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.fx.placement import N
from inductor_ext.region.values import Swap
from inductor_ext.transforms.nest import nest_of
from tests.support.harness import BF16, DEVICE, F32, OPTIONS, check, compiled, launches, meta, randn, weight
from tests.support.wrappers import inductors_kernels

pytestmark = pytest.mark.numerical

TWO = ("matmul", "matmul")


def alone(fn, *args, **options):
    """The region of a function that is one launch of ours and none of Inductor's."""
    with inductors_kernels() as others:
        [spec] = check(fn, *args, **options)
    assert not others
    return spec.region


def swaps(region):
    return {value.distance for value in region.values if isinstance(value, Swap)}


def gated(gate, up):
    return F.silu(gate) * up


GATED = {
    "two weights": lambda x, w, b: gated(x @ w[:, :40], x @ w[:, 40:]),
    "with biases": lambda x, w, b: F.gelu(x @ w[:, :40] + b[:40]) * F.linear(x, w[:, 40:].t(), b[40:]),
    "one weight, split": lambda x, w, b: gated(*(x @ w + b).chunk(2, -1)),
    "one weight, split the other way": lambda x, w, b: gated(*(x @ w).chunk(2, -1)[::-1]),
    "one weight, interleaved": lambda x, w, b: gated((y := x @ w)[..., ::2], y[..., 1::2]),
    "with both products kept": lambda x, w, b: (g := x @ w[:, :40], u := x @ w[:, 40:], gated(g, u)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.core] * (name == "with biases")) for name in GATED]
)
def test_a_gated_pair_is_two_accumulators_in_one_loop(name):
    region = alone(GATED[name], randn(2, 19, 72), weight(72, 80), randn(80))
    [loop] = nest_of(region)[0].loops
    assert (len(loop.dots), region.space.extents[N]) == (2, 40)


def test_summed_products_share_one_accumulator():
    args = randn(33, 64), weight(64, 40), randn(33, 24), weight(24, 40), randn(33, 100), weight(100, 40)
    region = alone(lambda a, b, c, d, e, f: (a @ b + c @ d + e @ f).relu(), *args)
    assert [dot.addend is None for dot in region.dots.values()].count(True) == 1 < len(region.dots) == 3


NOT_PARTNERS = {
    "one needs the other": lambda x, w, v: (y := x @ w) + y.relu() @ v,
    "they meet in other rows": lambda x, w, v: (x @ w) * (x.t() @ v).t(),
    "they differ in shape": lambda x, w, v: (x @ w) * (x[:1] @ v),
}


@pytest.mark.parametrize("name", NOT_PARTNERS)
def test_products_that_cannot_share_a_tile_stay_apart(name):
    check(NOT_PARTNERS[name], randn(32, 32), weight(32, 32), weight(32, 32), kinds=TWO)


def three(x, q, k, v, b):
    return F.linear(x, q, b).tanh(), F.linear(x, k) * 2, x @ v


@pytest.mark.core
@pytest.mark.parametrize("dynamic", [False, True])
def test_siblings_share_a_launch_and_copy_no_weight(dynamic):
    args = randn(2, 21, 64), randn(72, 64, std=0.1), randn(24, 64, std=0.1), weight(64, 40), randn(72)
    assert len(nest_of(alone(three, *args, dynamic=dynamic))) == 3


def test_siblings_under_autocast_share_the_cast_of_their_input():
    args = [randn(*shape, dtype=F32, std=0.2) for shape in ((2, 21, 64), (72, 64), (24, 64), (64, 40), (72,))]
    with torch.autocast(DEVICE, BF16), launches() as seen, inductors_kernels() as others:
        torch.testing.assert_close(compiled(three)(*args), three(*args), atol=2e-2, rtol=2e-2)
    assert (len(seen), others) == (1, [])


def test_a_sibling_that_needs_another_waits_for_it():
    def fn(x, w, v):
        return x @ (v * (x @ w).cumsum(0)[-1, :1])

    check(fn, randn(16, 32), weight(32, 16), weight(32, 24), kinds=TWO)


def half_split(q, cos, sin):
    low, high = q.chunk(2, -1)
    return q * cos + torch.cat([-high, low], -1) * sin


def interleaved(q, cos, sin):
    even, odd, cos, sin = q[..., ::2], q[..., 1::2], cos[..., ::2], sin[..., ::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def partial(q, cos, sin):
    return torch.cat([half_split(q[..., :16], cos[..., :16], sin[..., :16]), q[..., 16:]], -1)


def normed(q, cos, sin):
    wide = q.float()
    return half_split(
        (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(q.dtype) * cos[0], cos, sin
    )


def heads(x, w, width):
    return (x @ w).unflatten(-1, (-1, width)).transpose(1, 2)


@pytest.mark.parametrize(
    ("rotate", "distance"),
    [pytest.param(half_split, 16, marks=pytest.mark.core), (interleaved, 1), (partial, 8), (normed, 16)],
)
@pytest.mark.parametrize("tokens", [1, 19])
def test_a_rotary_embedding_swaps_columns_in_registers(rotate, distance, tokens):
    args = randn(2, tokens, 40), weight(40, 96), randn(tokens, 32), randn(tokens, 32)
    region = alone(lambda x, w, cos, sin: rotate(heads(x, w, 32), cos, sin).contiguous(), *args)
    assert (len(region.dots), swaps(region)) == (1, {distance})


def test_a_head_that_is_no_power_of_two_takes_more_accumulators():
    args = randn(2, 9, 40), weight(40, 72), randn(9, 24), randn(9, 24)
    region = alone(lambda x, w, cos, sin: half_split(heads(x, w, 24), cos, sin), *args)
    assert (len(region.dots), swaps(region)) == (3, set())


def test_rotating_queries_and_keys_of_one_weight():
    def fn(x, w, cos, sin):
        q, k, v = (each.unflatten(-1, (-1, 16)).transpose(1, 2) for each in (x @ w).split([64, 32, 32], -1))
        return half_split(q, cos, sin), half_split(k, cos, sin), v.contiguous()

    region = alone(fn, randn(2, 9, 40), weight(40, 128), randn(9, 16), randn(9, 16))
    assert (len(region.dots), swaps(region)) == (1, {8})


@pytest.mark.parametrize("dynamic", [False, True])
def test_grouped_keys_are_stored_once_for_each_query_head(dynamic):
    def fn(x, w, cos, sin):
        keys = half_split((x @ w).unflatten(-1, (2, 16)).transpose(1, 2), cos, sin)
        return keys[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)

    args = randn(2, 9, 40), weight(40, 32), randn(9, 16), randn(9, 16)
    for tensor, dim in zip(args, (1, None, 0, 0), strict=True):
        if dynamic and dim is not None:
            torch._dynamo.mark_dynamic(tensor, dim)
    region = alone(fn, *args)
    assert (len(region.outputs), len(region.stores)) == (1, 3)


WITHIN_A_TILE = {
    "a softmax for each head": lambda y: y.unflatten(-1, (-1, 16)).softmax(-1),
    "a LayerNorm for each head": lambda y: F.layer_norm(y.unflatten(-1, (-1, 32)), (32,)),
    "a result for each group": lambda y: (y.unflatten(-1, (-1, 8)).amax(-1), y),
    "a short row of any length": lambda y: y.log_softmax(-1),
}


@pytest.mark.parametrize("name", WITHIN_A_TILE)
def test_reductions_within_a_tile(name):
    alone(lambda x, w: WITHIN_A_TILE[name](x @ w), randn(21, 40), weight(40, 96))


BEYOND_A_TILE = {
    "groups that straddle tiles": lambda y: y.unflatten(-1, (-1, 24)).softmax(-1),
    "every third column": lambda y: y.unflatten(-1, (-1, 3)).softmax(-2),
    "groups that start off the grid": lambda y: y[:, 4:68].unflatten(-1, (-1, 16)).softmax(-1),
    "the rows": lambda y: y.softmax(0),
    "a long row": lambda y: y.softmax(-1),
}


@pytest.mark.parametrize("name", BEYOND_A_TILE)
def test_other_reductions_get_a_kernel_of_their_own(name):
    check(
        lambda x, w: BEYOND_A_TILE[name](x @ w), randn(21, 40), weight(40, 288), kinds=("matmul", "reduction")
    )


ELSEWHERE = {
    "another row": lambda y: y + y.flip(0),
    "the transpose": lambda y: y * y.t(),
    "rotated rows": lambda y: y * torch.cat([-y[16:], y[:16]]),
    "shifted columns": lambda y: y[:, 1:] - y[:, :-1],
    "rolled columns": lambda y: y + torch.cat([y[:, 5:], y[:, :5]], 1),
    "reversed columns": lambda y: y - y.flip(1),
    "one column": lambda y: y * y[:, 3:4],
    "another head's statistic": lambda y: (h := y.view(32, 2, 16)) - h.amax(-1, keepdim=True).flip(1),
    "some copies": lambda y: y[:, None].expand(-1, 3, -1).contiguous()[:, 1:].contiguous(),
    "stacked": lambda y: torch.stack([y[:, :16].neg(), y[:, 16:]]),
}


@pytest.mark.parametrize("name", ELSEWHERE)
def test_reads_of_other_places_are_right(name):
    args = randn(32, 40), weight(40, 32)
    with launches() as seen:
        got = compiled(lambda x, w: ELSEWHERE[name](x @ w))(*args)
    assert seen[0].region.kind == "matmul"
    torch.testing.assert_close(got, ELSEWHERE[name](args[0] @ args[1]), atol=1e-2, rtol=4e-3)


def test_a_cast_sees_the_product_overflow():
    def fn(x):
        return torch.nan_to_num(x @ x), (x @ x).float().isinf()

    x = torch.full((16, 16), 100, dtype=torch.float16, device=DEVICE)
    with launches() as seen:
        torch.testing.assert_close(compiled(fn)(x), fn(x))
    assert seen


@pytest.mark.core
def test_a_fused_layer_of_realistic_size_keeps_wide_accesses_and_wgmma():
    def fn(x, q, k, gate, up, cos, sin):
        rotated = [half_split(heads(x, w.t(), 128), cos, sin) for w in (q, k)]
        return rotated, gated(F.linear(y := x * 2, gate), F.linear(y, up)), y

    args = meta(1, 2048, 2048), meta(2048, 2048), meta(512, 2048), meta(8192, 2048), meta(8192, 2048)
    report = explain(fn, (*args, meta(2048, 128), meta(2048, 128)), options=OPTIONS)
    assert not report.declined
    assert report.kernels[-1].schedule.accumulators == 2
    for kernel in report.kernels:
        assert "wgmma.mma_async" in kernel.assembly
        assert "st.global.b16" not in kernel.assembly
        assert kernel.spill_bytes == 0
