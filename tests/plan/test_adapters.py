"""A thin product beside a deep one, as a low-rank adapter has."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from tests.support.harness import (
    BF16,
    F16,
    F32,
    assert_accurate,
    check,
    compiled,
    in_float64,
    launches,
    meta,
    randn,
)

pytestmark = pytest.mark.numerical


def adapted(x, w, low, up):
    """As peft writes it, given the down-projection."""
    y = F.linear(x, w)
    return (y + F.linear(low, up) * 2).to(y.dtype)


def operands(rows=37, columns=72, depth=96, rank=8, dtype=F32, make=randn):
    x, w = make(rows, depth, dtype=BF16), make(columns, depth, dtype=BF16)
    return x, w, make(rows, rank, dtype=dtype), make(columns, rank, dtype=dtype)


@pytest.mark.parametrize(
    ("rank", "dtype"), [pytest.param(8, F32, marks=pytest.mark.core), (1, F32), (20, BF16), (7, F16)]
)
def test_a_thin_product_takes_no_loop(rank, dtype):
    [spec] = check(adapted, *operands(rank=rank, dtype=dtype), verify=True)
    assert (len(spec.region.dots), len(spec.region.thin_dots)) == (1, 1)


def test_a_thin_product_that_is_only_added_joins_the_accumulator():
    [spec] = check(lambda x, w, low, up: F.linear(x, w) + F.linear(low, up), *operands(dtype=BF16))
    assert [dot.addend is not None for dot in spec.region.dots.values()] == [False, True]


def test_the_padding_of_a_thin_product_adds_nothing():
    def fn(x, w, low, up):
        return F.linear(x, w) + F.linear(low.exp(), 1 / up.abs().clamp(min=0.5))

    args = operands(rank=5)
    args[2][3, 4], args[3][7, 0] = torch.inf, torch.nan
    check(fn, *args)


def test_each_side_of_a_gate_has_its_own_adapter():
    def fn(x, w, low, up, v, other):
        return F.silu(adapted(x, w, low, up)) * adapted(x, v, low, other)

    x, w, low, up = operands()
    [spec] = check(fn, x, w, low, up, w.flip(0), up.flip(0))
    assert (len(spec.region.dots), len(spec.region.thin_dots)) == (2, 2)


def test_down_projections_of_one_input_are_siblings():
    def fn(x, first, second):
        return F.linear(x.to(first.dtype), first), F.linear(x.to(second.dtype), second)

    [spec] = check(fn, randn(37, 96, dtype=BF16), randn(8, 96, dtype=F32), randn(8, 96, dtype=F32))
    assert len(spec.region.dots) == 2


def test_gradients_for_any_number_of_tokens():
    def layer(x, w, down, up):
        return adapted(x, w, F.linear(x.to(down.dtype), down), up)

    def cost_of(fn):
        def step(x, w, down, up):
            x, down, up = leaves = [each.detach().requires_grad_() for each in (x, down, up)]
            y = fn(x, w, down, up)
            return y.detach(), torch.autograd.grad(y, leaves, torch.ones_like(y).triu())

        return step

    ours, eager = cost_of(compiled(layer, dynamic=None)), cost_of(layer)
    for rows in (37, 130):
        x, w, _, up = operands(rows)
        args = x, w, randn(8, 96, dtype=F32), up
        with launches() as seen:
            assert_accurate(ours(*args), eager(*args), in_float64(eager, args))
        assert sum(len(spec.region.thin_dots) for spec in seen) == 2


def test_a_float32_adapter_is_not_rounded_to_tf32():
    args = operands(2048, 4096, 4096, 16, F32, meta)
    [kernel] = explain(adapted, args, options={"claim": "all"}).kernels
    assert "wgmma" in kernel.assembly
    assert "tf32" not in kernel.assembly
