"""Norms folded into the matmuls around them."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.transforms.nest import nest_of
from tests.support.harness import BF16, F16, F32, OPTIONS, check, meta, randn, weight

pytestmark = pytest.mark.numerical


def rms_norm(x, gain=None):
    wide = x if x.dtype == torch.float64 else x.float()
    normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-12)).to(x.dtype)
    return normed if gain is None else normed * gain


def form(region):
    """Where the statistic comes from."""
    first, *_ = loops = nest_of(region)[0].loops
    return "the producer" if first.axis != loops[-1].axis else "the loop" if first.dots else "a pass"


def arguments(dtype, rows=21, width=200):
    return randn(rows, width, dtype=dtype), randn(width, dtype=dtype) + 3, weight(width, 40, dtype)


@pytest.mark.parametrize(
    ("dtype", "gain", "options", "expected"),
    [
        pytest.param(BF16, True, {}, "the loop", marks=pytest.mark.core),
        (F32, True, {}, "the loop"),
        (F16, True, {}, "a pass"),
        (BF16, False, {}, "the loop"),
        (BF16, True, {"emulate_precision_casts": True}, "a pass"),
    ],
)
def test_the_scale_moves_to_the_epilogue_only_where_that_is_safe(dtype, gain, options, expected):
    [spec] = check(lambda x, g, w: rms_norm(x, g if gain else None) @ w, *arguments(dtype), **options)
    assert form(spec.region) == expected


@pytest.mark.parametrize("from_a_matmul", [False, True])
def test_float16_rows_at_both_ends_of_its_range(from_a_matmul):
    def fn(x, g, w, a, b):
        x = x + a @ b if from_a_matmul else x
        return rms_norm(x, g) @ w, x

    x, g, w = arguments(F16, width=192)
    x[0, 5], x[1], x[2] = 25_982, x[1] * 1e-6, x[2] * 1e4
    check(fn, x, g * 4, w, randn(21, 16) * 0, weight(16, 192), kinds=["matmul"] * (1 + from_a_matmul))


@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=pytest.mark.core), F16], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_producer_leaves_partial_sums(dtype, dynamic):
    def fn(x, g, w, a, b):
        x = x + a @ b
        return F.silu(rms_norm(x, g) @ w), x

    x, g, w = arguments(dtype, width=576)
    a = randn(21, 32, dtype=dtype)
    for tensor in (x, a) if dynamic else ():
        torch._dynamo.mark_dynamic(tensor, 0)
    producer, consumer = check(fn, x, g, w, a, weight(32, 576, dtype), kinds=["matmul"] * 2)
    assert form(consumer.region) == "the producer"
    # Only bfloat16 has the range for the row times the norm's weight as a second output.
    assert len(producer.region.outputs) == (3 if dtype == BF16 else 2)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, g: F.layer_norm(x + 100, g.shape, g, g),
        lambda x, g: x.softmax(-1),
        lambda x, g: x / x.abs().amax(-1, keepdim=True),
        lambda x, g: rms_norm(x, g) + 1,
        lambda x, g: rms_norm(x, g).relu(),
    ],
)
def test_what_does_not_commute_is_computed_before_the_product(norm):
    """A launch that overlaps the next may cost less than two passes."""
    [spec] = check(lambda x, g, w: norm(x, g) @ w, *arguments(BF16), dependent_launch=False)
    assert form(spec.region) == "a pass"


LEFT_ALONE = {
    "returned too": lambda x, g, w: ((y := rms_norm(x, g)) @ w, y),
    "also the residual": lambda x, g, w: (y := rms_norm(x, g)) @ w + y,
    "transposed": lambda x, g, w: rms_norm(x, g).t() @ w,
    "on the right": lambda x, g, w: w @ rms_norm(x, g),
    "over the columns": lambda x, g, w: x.softmax(0) @ w,
    "over half rows": lambda x, g, w: rms_norm(x.view(-1, 20)).view(40, 40) @ w,
    "of some rows": lambda x, g, w: rms_norm(x, g)[8:] @ w,
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_near_misses_keep_their_kernel(name):
    check(LEFT_ALONE[name], *arguments(BF16, 40, 40), kinds=("reduction", "matmul"))


def test_a_large_matmul_is_not_slowed_for_its_norm():
    report = explain(
        lambda x, g, w: rms_norm(x, g) @ w, (meta(8192, 4096), meta(4096), meta(4096, 14336)), options=OPTIONS
    )
    assert [kernel.kind for kernel in report.kernels] == ["reduction", "matmul"]


def test_a_norm_folds_into_one_of_two_summed_products():
    def fn(x, gain, w, y, v):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        normed = gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        return normed @ w + y @ v

    shapes = (20, 64), (64,), (64, 64), (20, 96), (96, 64)
    check(fn, *(randn(*shape, dtype=torch.bfloat16) for shape in shapes))


@pytest.mark.parametrize("depth", [16, 256])
def test_the_producer_is_handed_only_what_comes_from_its_row(depth):
    def fn(a, b, gain, w, c, v):
        h = a @ b
        return h, F.rms_norm(h, (256,), gain) @ w + c.sigmoid() @ v

    shapes = (4, 64), (64, 256), (256,), (256, 64), (4, depth), (depth, 64)
    producer, _ = check(fn, *(randn(*shape, dtype=BF16) for shape in shapes), kinds=["matmul"] * 2)
    assert "sigmoid" not in producer.name


def test_a_peeled_loop_keeps_the_masks_of_a_concatenated_operand():
    def fn(x, y, w):
        return F.gelu(F.rms_norm(torch.cat([x, y], 1), (101,)) @ w)

    check(fn, randn(4, 40, dtype=BF16), randn(4, 61, dtype=BF16), weight(101, 72, BF16))


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "kinds"),
    [
        pytest.param(2, 200, BF16, ["matmul"], marks=pytest.mark.core),
        (1, 200, F16, ["matmul"]),
        (3, 16384, BF16, ["matmul", "reduction"]),
    ],
)
def test_with_few_rows_the_matmul_also_stores_the_residuals_sum(rows, width, dtype, kinds):
    def fn(x, y, g, w, v):
        hidden = x + y
        normed = rms_norm(hidden, g)
        return normed @ w, normed @ v, hidden

    x, g, w = arguments(dtype, rows, width)
    check(fn, x, randn(rows, width, dtype=dtype), g, w, weight(width, 72, dtype), kinds=kinds, verify=True)


def test_a_residual_that_the_matmul_needs_keeps_its_own_launch():
    def fn(x, y, g, w):
        hidden = x + y
        return rms_norm(hidden, g) @ w + hidden.flip(1), hidden

    x, g, _ = arguments(BF16, 2, 64)
    check(fn, x, randn(2, 64, dtype=BF16), g, weight(64, 64, BF16), kinds=["reduction", "matmul"])
