"""Decoding's matmuls fill the chip, and a second stage does what follows them."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from schedules.planning import plan_ours
from tests.support.forms import FORMS, form_inputs, normed, rotated
from tests.support.harness import BF16, DEVICE, F16, assert_accurate, check, compiled, launches, meta, randn

TWO_STAGES = ("matmul", "reduction")


@pytest.fixture
def always_split(uncached):
    """Splits pay only at sizes that take long to simulate."""

    def plan(problem, target, may_copy, may_split, *main_loops):
        return replace(plan_ours(problem, target), splits=3 if may_split else 1)

    with mock.patch("inductor_ext.plan.pricing.plan_ours", plan):
        yield


@pytest.mark.numerical
@pytest.mark.usefixtures("always_split")
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    "name", [name for name in FORMS if name not in ("summed products", "a norm between two")]
)
def test_every_form_in_two_stages(name, rows):
    args = form_inputs(functools.partial(randn, std=0.25), rows, 384, 64)
    first, _ = check(FORMS[name], *args, kinds=TWO_STAGES, verify=True)
    assert "split" in first.name


def residual_and_norm(x, w, skip):
    h = F.linear(x, w) + skip
    return h, normed(h, skip[0])


@pytest.mark.numerical
@pytest.mark.usefixtures("always_split")
@pytest.mark.parametrize("rows", [1, 5])
def test_the_second_stage_does_the_residual_and_the_next_norm(rows):
    _, second = check(
        residual_and_norm, randn(rows, 300), randn(200, 300, std=0.1), randn(rows, 200), kinds=TWO_STAGES
    )
    assert "norm" in second.name


@pytest.mark.numerical
@pytest.mark.usefixtures("always_split")
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_folded_norm_on_either_side_of_a_split(dtype):
    args = [x.to(dtype) for x in form_inputs(functools.partial(randn, std=0.25), 3, 384, 64)]
    fn = FORMS["a norm between two"]
    with launches() as seen:
        got = compiled(fn, verify=True)(*args)
    assert [spec.region.kind for spec in seen][:3] == ["matmul", "reduction", "matmul"]
    assert_accurate(got, fn(*args), fn(*(x.double() for x in args)))


def into_the_cache(x, w, cos, sin, cache, positions):
    cache.index_copy_(1, positions, rotated(F.linear(x, w), cos, sin).transpose(0, 1))


@pytest.mark.numerical
@pytest.mark.usefixtures("always_split")
def test_the_second_stage_rotates_and_writes_the_cache():
    args = randn(2, 384), randn(128, 384, std=0.05), randn(2, 64), randn(2, 64)
    positions, ours = torch.tensor([7, 3], device=DEVICE), randn(2, 9, 64)
    eagers, exact = ours.clone(), ours.double()
    with launches() as seen:
        compiled(into_the_cache)(*args, ours, positions)
    into_the_cache(*args, eagers, positions)
    into_the_cache(*(x.double() for x in args), exact, positions)
    assert [spec.region.kind for spec in seen] == list(TWO_STAGES)
    assert seen[1].name.startswith("reduction_merge_scatter")
    assert_accurate(ours, eagers, exact)


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("name", ["gated", "siblings with rotary", "residual", "a norm of each head"])
@pytest.mark.sampled
def test_at_full_size_each_is_one_matmul_that_fills_the_chip(name, rows):
    matmul, *rest = explain(FORMS[name], form_inputs(meta, rows, 4096, 128), options={"claim": "all"}).kernels
    assert matmul.grid[0] >= 0.85 * 132
    assert [kernel.kind for kernel in rest] in ([], ["reduction"])


@pytest.mark.parametrize("widths", [(6144,), (4096, 1024, 1024), (2560,)])
def test_no_width_leaves_the_chip_idle(widths):
    def fn(x, *weights):
        return [x @ w.t() for w in weights]

    args = meta(2, 4096), *(meta(width, 4096) for width in widths)
    assert explain(fn, args, options={"claim": "all"}).kernels[0].grid[0] >= 0.85 * 132
