"""What a reduction takes with it, along any axis."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.dry_run.tracing import trace
from tests.support.by_hand import H100
from tests.support.harness import (
    DEVICE,
    F32,
    assert_accurate,
    check,
    compiled,
    in_float64,
    launches,
    meta,
    randn,
)
from tests.support.wrappers import inductors_kernels

pytestmark = pytest.mark.numerical

ONE, TWO = ["reduction"], ["reduction"] * 2


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def by_hand_layer_norm(x, weight):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight


ONE_KERNEL = {
    "softmax": lambda x, y, w, t: x.softmax(-1),
    "scaled and masked softmax": lambda x, y, w, t: (x * 0.3).masked_fill(y > 1, -torch.inf).softmax(-1),
    "softmax with a temperature": lambda x, y, w, t: (x / -0.7).softmax(-1),
    "log-softmax": lambda x, y, w, t: x.log_softmax(-1),
    "logsumexp": lambda x, y, w, t: x.logsumexp(-1),
    "RMSNorm": lambda x, y, w, t: rms_norm(x, w),
    "LayerNorm": lambda x, y, w, t: F.layer_norm(x, w.shape, w, w.flip(0)),
    "LayerNorm by hand": lambda x, y, w, t: by_hand_layer_norm(x, w),
    "residual and norm": lambda x, y, w, t: (h := x + y, rms_norm(h, w)),
    "residual in float32 and norm": lambda x, y, w, t: (
        (h := x.float() + y).to(x.dtype),
        F.layer_norm(h, w.shape),
    ),
    "cross-entropy": lambda x, y, w, t: F.cross_entropy(x, t, reduction="none"),
    "embedding and norm": lambda x, y, w, t: (h := F.embedding(t.abs() % 6, x), rms_norm(h, w)),
    "statistics side by side": lambda x, y, w, t: (x.sum(-1), x.relu(), (x * y).amax(-1), x.argmin(-1)),
    "cosine similarity": lambda x, y, w, t: F.cosine_similarity(x, y),
    "scaled by another tensor's norm": lambda x, y, w, t: y / x.norm(dim=-1, keepdim=True),
}


@pytest.mark.parametrize("columns", [72, 1280, 33_000], ids=["short", "on chip", "streamed"])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.core] * ("temp" in n or "ent" in n)) for n in ONE_KERNEL]
)
def test_one_kernel(name, columns, unsplit):
    targets = torch.tensor([0, columns - 1, 17, -100, 5, 3], device=DEVICE)
    with inductors_kernels() as others:
        check(ONE_KERNEL[name], randn(6, columns), randn(6, columns), randn(columns), targets, kinds=ONE)
    assert not others


@pytest.mark.parametrize(
    "name",
    [
        "softmax with a temperature",
        "LayerNorm",
        "residual and norm",
        "cross-entropy",
        "statistics side by side",
    ],
)
def test_a_few_long_rows_are_split_over_blocks(name):
    x, y, w = randn(2, 150_001), randn(2, 150_001), randn(150_001)
    with inductors_kernels() as others:
        first, _ = check(ONE_KERNEL[name], x, y, w, torch.tensor([150_000, 7], device=DEVICE), kinds=TWO)
    assert not others
    assert first.region.axes[0].extent >= 16


AXES = {
    "leading": lambda x: (x.sum(0), x.softmax(0)),
    "middle": lambda x: (x.var(1), x - x.mean(1, keepdim=True)),
    "several": lambda x: x.amax((0, 2)),
    "trailing two": lambda x: F.layer_norm(x, x.shape[1:]),
    "all": lambda x: (x.argmax(), x / x.abs().max()),
    "of a permuted view": lambda x: (x.permute(2, 0, 1).argmin(), x.permute(2, 0, 1).sum()),
    "of a strided slice": lambda x: x[::2, 1:, 3::3].log_softmax(-1),
    "of a broadcast": lambda x: x[:, :1].expand_as(x).sum(1),
    "of groups": lambda x: x.view(20, 3, 160).var(-1),
    "stored transposed": lambda x: x.softmax(-1).transpose(0, 1).contiguous(),
}


@pytest.mark.parametrize("name", AXES)
def test_any_axis(name):
    with inductors_kernels() as others:
        check(AXES[name], randn(20, 12, 40), kinds=ONE)
    assert not others


def test_a_group_norms_statistics_are_ours():
    check(lambda x, w, b: F.group_norm(x, 3, w, b), randn(20, 12, 40), randn(12), randn(12), kinds=ONE)


def test_a_long_leading_axis_is_split():
    check(lambda x: (x.sum(0), x.softmax(0)), randn(9000, 24), kinds=TWO)


NOT_ITS_OWN_ROW = {
    "another row's result": lambda x: x - x.amax(-1),
    "a transposed result": lambda x: (y := x.softmax(-1)) + y.t(),
    "a shifted result": lambda x: x[1:] / x.sum(-1, keepdim=True)[:-1],
    "another row's column": lambda x: x.log_softmax(-1).gather(
        0, torch.arange(24, device=x.device).flip(0)[None]
    ),
    "a sorted result": lambda x: (s := x.softmax(-1)) * s.sort().values,
}


@pytest.mark.parametrize("name", NOT_ITS_OWN_ROW)
def test_a_read_of_another_row_stays_outside(name):
    check(NOT_ITS_OWN_ROW[name], randn(24, 24, dtype=F32).abs() + 1, kinds=ONE)


@pytest.mark.core
def test_one_graph_serves_every_row_length():
    def fn(x, w):
        return F.layer_norm(x, w.shape, w).softmax(-1), x.argmax(-1)

    for rows, columns in [(5, 40), (3, 1001), (9, 4096), (2, 40_000), (70, 9)]:
        check(fn, randn(rows, columns), randn(columns), kinds=ONE, dynamic=True)


def test_a_split_that_was_traced_for_long_rows_serves_short_ones():
    for columns in (140_000, 30, 5000):
        check(lambda x: (x.softmax(-1), x.var(-1)), randn(2, columns), kinds=TWO, dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("norm", [pytest.param("layer", marks=pytest.mark.core), "rms"])
def test_a_norms_backward_reads_its_inputs_once(norm, dynamic):
    def fn(x, w, b):
        return F.layer_norm(x, (520,), w, b) if norm == "layer" else rms_norm(x, w) + b

    def gradients(model, seed, *tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        return torch.autograd.grad(model(*leaves), leaves, seed)

    model = compiled(fn)
    for rows in (19, 41, 7)[: 1 + 2 * dynamic]:
        args = randn(3, rows, 520), randn(3, rows, 520), randn(520), randn(520)
        with launches() as seen, inductors_kernels() as others:
            got = gradients(model, *args)
        _, backward, column_totals = seen
        assert not others
        assert len(backward.region.outputs) == 3
        assert [tensor.dtype.name for tensor in column_totals.region.inputs] == ["float32"] * 2
        assert_accurate(got, gradients(fn, *args), gradients(fn, *(arg.double() for arg in args)))


def test_the_mean_of_a_loss_is_one_more_launch():
    check(F.cross_entropy, randn(40, 100), torch.arange(40, device=DEVICE) * 2, kinds=TWO)


def test_a_comparison_with_the_maximum_finds_it():
    x, y = randn(8, 100), randn(8, 100)
    check(lambda x, y: (z := x * y) == z.amax(-1, keepdim=True), x, y, kinds=ONE)


def test_the_value_of_a_minimum_with_its_index_is_one_of_the_elements():
    check(lambda x: ((y := x * 0.3) - y.min(1, keepdim=True).values).sqrt(), randn(16, 32), kinds=ONE)


def test_a_comparison_of_a_scalar_meets_a_tile():
    check(lambda x: (x > 0) & (x.max() > 0), randn(48, 9), kinds=ONE)


def test_reductions_that_wait_for_each_other_each_spread_over_the_chip():
    report = explain(lambda w: (w - w.mean()).abs().mean(), (meta(4096, 4096),))
    assert [kernel.grid[0] > 132 for kernel in report.kernels] == [True, False, True, False]


@pytest.mark.skipif(DEVICE != "cpu", reason="a failed assertion on a GPU ends the process's use of it")
def test_a_target_out_of_range_is_an_error():
    with pytest.raises(RuntimeError, match="index out of bounds"):
        compiled(ONE_KERNEL["cross-entropy"])(randn(2, 30), None, None, torch.tensor([3, 30]))


@pytest.mark.parametrize(
    ("fn", "columns", "reason"),
    [
        (lambda x: x.sum(-1), 4, "unrolls a reduction of 4"),
        (lambda x: F.dropout(x.softmax(-1)), 512, "inductor_random"),
        (lambda x: x.softmax(-1).to(torch.float8_e4m3fnuz), 512, "convert_element_type"),
        (lambda x: x[:, :256].copy_(x.softmax(-1)[:, 256:]), 512, "scatter"),
        (lambda x: torch.cat([x.softmax(-1), x]), 512, "cat"),
        (lambda x: x.repeat(1, 2).sum(-1), 512, "repeat"),
    ],
)
def test_what_would_cost_a_launch_that_inductor_saves_is_declined(fn, columns, reason):
    report = explain(fn, (meta(256, columns),))
    assert not report.kernels
    assert all(reason in declined.reason for declined in report.declined[:1])
    assert report.declined


def test_a_column_sum_stays_out_of_a_region_whose_result_it_waits_for():
    def fn(x, y):
        total = x + y
        return total.square().sum(1), total.unsqueeze(1).logsumexp(0)

    args = randn(40, 2), randn(40, 2)
    with launches() as seen:
        got = compiled(fn)(*args)
    assert len(seen) > 1
    assert_accurate(got, fn(*args), in_float64(fn, args))


def test_many_reductions_of_one_tensor_make_kernels_of_a_bounded_size():
    """Triton's time grows with the square of a kernel's size, so the whole then grows with the work."""

    def outputs(count):
        with mock.patch("inductor_ext.codegen.pipeline.build_all", return_value={}):
            traced = trace(lambda x: [(x + i).amax(-1) for i in range(count)], (meta(64, 256),), {}, H100, {})
        return [len(each.spec.region.outputs) for each in traced.launches]

    few, many = outputs(30), outputs(150)
    assert (sum(few), sum(many)) == (30, 150)
    assert max(few) == max(many) <= 32


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, i],
        lambda x, i: x[i[:, None], i[None, :3]],
        lambda x, i: x[torch.arange(4, device=x.device) + 1, i.int()],
    ],
    ids=["rows", "second dimension", "broadcast", "positions"],
)
def test_indexing_by_tensors_joins_the_reduction(pick):
    x, indices = randn(6, 5, 48), torch.tensor([3, -1, 0, -5], device=DEVICE)
    [spec] = check(lambda x, i: pick(x, i).sum(-1), x, indices, kinds=["reduction"])
    assert {len(tensor.shape) for tensor in spec.region.inputs} == {1, 3}
