"""A kernel inlines only so many long functions, whatever its kind. Inductor compiles the rest."""

import re

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.plan.growth.fusion import TOO_LONG
from inductor_ext.region.ops import MOST_INLINED, OPS
from tests.support.harness import F32, check, meta, randn, weight

SIDE = 16


def ten_pairs(x):
    for _ in range(10):
        x = (x.lgamma().abs() + 1) ** 1.3
    return x


def attention(x, on_scores=lambda scores: scores):
    return on_scores(x @ x.mT).softmax(-1) @ x


def report_of(fn):
    return explain(fn, (meta(SIDE, SIDE),), options={"claim": "all"})


def inlined(kernel):
    return sum(OPS[name].length for name in re.findall(r"libdevice\.(lgamma|pow)", kernel.source))


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (lambda x: ten_pairs(x @ x), "matmul"),
        (lambda x: x @ x + ten_pairs(x), "matmul"),
        (lambda x: ten_pairs(x).sum(-1), "reduction"),
        (lambda x: ten_pairs(x.softmax(-1)), "reduction"),
        (lambda x: ten_pairs(ten_pairs(x).softmax(-1)), "reduction"),
        (lambda x: ten_pairs(attention(x)), "attention"),
    ],
    ids=["epilogue", "side input", "producers", "consumers", "both", "after attention"],
)
def test_a_region_stops_growing_and_says_why(fn, kind):
    [kernel] = report_of(fn).kernels
    assert kernel.kind == kind
    assert inlined(kernel) <= MOST_INLINED
    assert any(TOO_LONG in reason for reason in kernel.not_fused), kernel.not_fused


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: attention(x, ten_pairs),
        lambda x: F.linear(x.lgamma().lgamma().lgamma(), x),
        lambda x: F.linear((y := ten_pairs(x)) * y.square().mean(-1, keepdim=True).rsqrt(), x),
        lambda x: (x @ x).lgamma().lgamma().logsumexp(-1),
    ],
    ids=["scores", "operand", "norm", "head"],
)
def test_no_other_fusion_passes_the_bound(fn):
    kernels = report_of(fn).kernels
    assert "matmul" in [kernel.kind for kernel in kernels]
    assert max(map(inlined, kernels)) <= MOST_INLINED


def test_attention_that_cannot_be_cut_says_why():
    reasons = [x for kernel in report_of(lambda x: attention(x, ten_pairs)).kernels for x in kernel.not_fused]
    assert any(x.startswith("the attention around it: it would take too long to compile") for x in reasons)


def test_small_powers_and_integer_remainders_count_for_nothing():
    def fn(x):
        y, columns = x @ x, torch.arange(SIDE, device=x.device)
        for divisor in range(3, 9):
            y = y**2 + columns % divisor
        return y

    assert report_of(fn).totals.launches == 1


@pytest.mark.numerical
def test_the_rest_of_the_chain_is_still_computed():
    def fn(x, w):
        y = x @ w
        for _ in range(6):
            y = y.sin()
        return y

    [spec] = check(fn, randn(SIDE, SIDE, dtype=F32), weight(SIDE, SIDE, F32))
    assert spec.region.inlined_length == 4 * OPS["sin"].length
