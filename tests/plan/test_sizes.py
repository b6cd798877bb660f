"""Dynamic sizes that are read off the tensors which a region replaces."""

import pytest
import torch

from tests.support.harness import (
    assert_accurate,
    check,
    compiled,
    in_float64,
    launches,
    randn,
    weight,
    without_chains,
)


def one_product(x, y, w, v):
    return ((y @ x) @ w).tanh() @ v


def two_siblings(x, y, w, v):
    h = y @ x
    return (h @ w).tanh() @ v + (h @ w).sigmoid() @ v


@pytest.mark.parametrize(("fn", "outputs"), [(one_product, [1, 1, 1]), (two_siblings, [1, 2, 1])])
@without_chains()
def test_a_product_is_not_stored_for_its_size_alone(fn, outputs):
    args = randn(31, 10, 10).transpose(0, 1), randn(10, 31, std=0.25), weight(10, 96), weight(96, 32)
    specs = check(fn, *args, kinds=["matmul"] * 3, dynamic=True)
    assert [len(spec.region.outputs) for spec in specs] == outputs


def scaled_by_a_count(x, w):
    y = x @ w
    count = (y > 100).sum().item()
    torch._check(count >= 0)
    return y * (count + 2)


def scaled_by_a_length(x, w):
    y = x @ w
    count = (y.sum(-1) < 1000).nonzero().shape[0]
    return y.tanh() * count, y.softmax(-1) * count


@pytest.mark.parametrize("fn", [scaled_by_a_count, scaled_by_a_length])
def test_a_size_that_depends_on_a_region_stays_outside_it(fn):
    args = randn(20, 32), weight(32, 48)
    capturing = torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
    with launches() as seen, capturing:
        got = compiled(fn)(*args)
    assert "matmul" in {spec.region.kind for spec in seen}
    assert_accurate(got, fn(*args), in_float64(fn, args))
