"""No rewrite may cancel or overflow where the program as written does not."""

import sys

import pytest
import torch
import torch.nn.functional as F

from tests.conditions.running import heads, kinds, labels, run
from tests.support.harness import BF16, F16, F32, assert_accurate, in_float64, randn
from tests.virtual_gpu import gpu

pytestmark = pytest.mark.virtual_gpu


@pytest.mark.parametrize(
    ("fill", "weighted"), [(-1e4, False), (-1e9, False), (-1e9, True), (torch.finfo(F32).min, False)]
)
def test_a_smoothed_loss_of_a_row_with_a_finite_fill(fill, weighted):
    def loss(h, w, padding, y, classes):
        z = F.linear(h, w).to(classes.dtype).masked_fill(padding, fill)
        return F.cross_entropy(z, y, classes if weighted else None, label_smoothing=0.1, reduction="none")

    def build():
        h, w, padding = randn(33, 32, dtype=BF16), randn(601, 32, dtype=BF16, std=0.2), labels(33, 3) == 0
        return loss, (h, w, padding[:, None], labels(33, 601), randn(601, dtype=F32).abs())

    recorded = run(build)
    assert kinds(recorded)[0] == "matmul"
    assert (33, 601) not in [shape for shape, _ in recorded.allocations], "the logits were stored"


def test_gaps_below_a_maximum_with_a_common_offset():
    def mean_gap(h, w):
        z = F.linear(h, w) + 65536
        return (z - z.amax(-1, keepdim=True)).mean(-1)

    recorded = run(lambda: (mean_gap, (randn(33, 32, dtype=F32), randn(601, 32, dtype=F32, std=0.2))))
    assert kinds(recorded)[0] == "matmul"


BOUNDS = {
    "behind": lambda row, key, reach: row - key <= reach,
    "ahead": lambda row, key, reach: key <= row + reach,
    "from": lambda row, key, reach: key > row - reach,
    "length": lambda row, key, reach: (key < reach) & (row >= 0),
    "scaled": lambda row, key, reach: (row + reach) * 2 >= key,
}


def _attend_within(bound, dtype):
    def attend(q, k, v, reach):
        row, key = (torch.arange(x.size(2), dtype=dtype, device=x.device) for x in (q, k))
        scores = (q @ k.mT * 0.25).masked_fill(~bound(row[:, None], key, reach), -torch.inf)
        return (scores.softmax(-1) @ v).nan_to_num(3.0)

    return attend


def _assert_right_for_each(attend, reaches, **settings):
    compiled = torch.compile(attend, backend="inductor_ext", options={"claim": "all"}, **settings)
    operands = heads(70, 70, dtype=F16)
    for reach in reaches:
        with gpu.recording() as recorded:
            got = compiled(*operands, reach)
        assert "attention" in kinds(recorded)
        assert_accurate(got, attend(*operands, reach), in_float64(attend, (*operands, reach)))


@pytest.mark.parametrize(
    ("bound", "dtype"), [*((name, torch.int64) for name in BOUNDS), ("ahead", torch.int32)]
)
def test_a_loaded_bound_wraps_around_as_eagers_does(bound, dtype):
    most = torch.iinfo(dtype).max
    numbers = 20, -2, most, most - 9, most // 2 + 1, -most - 1, -most + 4
    _assert_right_for_each(
        _attend_within(BOUNDS[bound], dtype), [torch.tensor(each, dtype=dtype).cuda() for each in numbers]
    )


def test_a_window_that_is_a_dynamic_number_may_mean_unlimited():
    attend = _attend_within(BOUNDS["behind"], torch.int64)
    _assert_right_for_each(attend, (20, 2**31 - 1, 2**40, sys.maxsize), dynamic=True)


def test_a_bound_that_is_doubled_again_and_again():
    """Reading it as a tree would take 2**40 steps."""

    def doubled(row, key, reach):
        position = row + reach
        for _ in range(40):
            position = position + position
        return key <= position

    _assert_right_for_each(_attend_within(doubled, torch.int64), [torch.tensor(-30).cuda()])


@pytest.mark.parametrize("width", [24, 1000, 70001])
@pytest.mark.parametrize("dim", [0, -1])
def test_the_variance_of_equal_large_numbers_is_zero(width, dim):
    def build():
        values = torch.tensor([1e26, -3e30, 1.2345e37, torch.finfo(F32).max, 0.1]).cuda()
        rows = values[:, None].expand(-1, width).movedim(-1, dim).contiguous()
        return (lambda x: torch.var_mean(x, dim)), (rows,)

    recorded = run(build)
    assert "reduction" in kinds(recorded)
    assert not recorded.result[0].any()


@pytest.mark.parametrize("width", [24, 20001])
def test_the_variance_of_equal_large_products_is_zero(width):
    """A multiply-add would subtract the mean of the rounded products from the unrounded ones."""
    recorded = run(lambda: (lambda x: (x * 7e37).var(-1), (randn(7, 1, dtype=F32).repeat(1, width),)))
    assert "reduction" in kinds(recorded)
    assert not recorded.result.any()


@pytest.mark.parametrize("outlier", [1e3, -1e3])
def test_an_outlier_does_not_blur_a_mean(outlier):
    def build():
        x = randn(160, 40001, dtype=F32)
        x[:, 5], x[:, -3] = outlier, outlier
        return lambda x: torch.var_mean(x, -1), (x,)

    assert "reduction" in kinds(run(build))


def test_a_term_between_two_float32_products_stays_there():
    def build():
        b = (randn(64, 64, dtype=F32) * 1e6).round()
        inputs = torch.eye(64).cuda(), b, -b, randn(64, 32, dtype=F32), randn(32, 64, dtype=F32)
        return lambda a, b, x, c, d: (a @ b + x) + c @ d, inputs

    assert "matmul" in kinds(run(build))


def test_float32_weights_beside_a_sink_keep_their_range():
    def attend(q, k, v, bias):
        wide = torch.promote_types(q.dtype, F32)
        return ((q.to(wide) @ k.to(wide).mT + bias).softmax(-1) @ v.to(wide)).to(q.dtype)

    def build():
        q, k, v = heads(20, 200, dtype=torch.float16)
        v[:, :, 0] = 0
        return attend, (q * 0.1, k, v * 1000, 17.0 * (torch.arange(200).cuda() == 0))

    assert "attention" in kinds(run(build))


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x / x.sum(1, keepdim=True) + y / y.sum(0, keepdim=True),
        lambda x, y: ((z := x @ y) * (z.mean(1) + y[0])).sum(1),
    ],
    ids=["a column's sum beside a row's", "a row's mean that scales a column"],
)
def test_in_a_square_a_statistic_of_a_column_is_not_taken_for_that_of_a_row(fn):
    assert kinds(run(lambda: (fn, [randn(300, 300, dtype=F32).abs() for _ in "xy"])))
