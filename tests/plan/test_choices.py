"""What the planner does with real shapes: claims, splits of K, prologues and dynamic rows."""

import re

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.codegen import pipeline
from inductor_ext.transforms.specialise import specialise
from tests.support.harness import BF16, DEVICE, F32, OPTIONS, check, compiled, launches, meta, randn, weight
from tests.support.wrappers import inductors_kernels

SPLIT = ("matmul", "reduction")


@pytest.mark.parametrize("target", ["h100", "a100", "b200"])
def test_large_aligned_matmuls_with_nothing_to_fuse_stay_with_the_library(target):
    shapes = [(2048, 2048, 2048), (4096, 4096, 4096), (8192, 8192, 1024), (2048, 14336, 4096)]
    pairs = [(meta(m, k), meta(n, k)) for m, n, k in shapes]
    report = explain(lambda pairs: [F.linear(*pair) for pair in pairs], (pairs,), target=target)
    assert (report.kernels, len(report.declined)) == ([], len(shapes))
    assert all(
        each.ours_us > 0 < each.inductors_us and "predicted" in each.reason for each in report.declined
    )


@pytest.mark.parametrize(("m", "n", "k"), [(16, 4096, 4096), (1, 4096, 14336), (256, 256, 65536)])
def test_small_outputs_fill_the_chip(m, n, k):
    report = explain(F.linear, (meta(m, k), meta(n, k)), options=OPTIONS)
    assert report.kernels[0].grid[0] >= 120
    assert not any(re.search(r"\s(atom|red)\.", kernel.assembly) for kernel in report.kernels)


def test_explain_gives_the_runners_up_the_bound_and_both_times():
    [kernel] = explain(
        lambda x, w: F.gelu(x @ w), (meta(4096, 1024), meta(1024, 4096)), options=OPTIONS
    ).kernels
    assert kernel.bound == "compute"
    assert len(kernel.runners_up) == 3
    assert all(
        schedule != kernel.schedule and us >= kernel.predicted_us for schedule, us in kernel.runners_up
    )
    assert 0.5 < kernel.inductors_us / kernel.predicted_us < 2


SPLIT_EPILOGUES = {
    "none": lambda y, b, skip: y,
    "bias and residual": lambda y, b, skip: F.gelu(y + b) + skip,
    "transposed and sliced": lambda y, b, skip: (y.t().contiguous(), (y[3:, 5:] * b[5:]).float()),
}


@pytest.mark.numerical
@pytest.mark.parametrize("k", [pytest.param(16384, marks=pytest.mark.core), 20_008])
@pytest.mark.parametrize("name", SPLIT_EPILOGUES)
def test_a_long_k_is_split_and_the_second_launch_runs_the_epilogue(name, k):
    args = randn(19, k), weight(k, 24), randn(24), randn(19, 24)
    with inductors_kernels() as others:
        first, _ = check(lambda x, w, *rest: SPLIT_EPILOGUES[name](x @ w, *rest), *args, kinds=SPLIT)
    assert not others
    assert first.region.outputs[0].dtype.name == "float32"


@pytest.mark.numerical
def test_a_split_of_a_dynamic_k_serves_short_ones():
    for k in (16384, 40, 1000):
        x, w = randn(k, 24), weight(k, 16)
        for tensor in (x, w):
            torch._dynamo.mark_dynamic(tensor, 0)
        check(weight_gradient, x, w, kinds=SPLIT)


def weight_gradient(x, w):
    return (x.t() @ w).float()


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE)


PROLOGUES = {
    "int8 weights, scaled after": lambda x, w, s: F.linear(x, w.to(x.dtype)) * s,
    "int8 weights, scaled before": lambda x, w, s: F.linear(x, w.to(x.dtype) * s[:, None]),
    "with a zero point, which padding must not keep": lambda x, w, s: F.linear(
        x.exp(), (w.to(x.dtype) + 3) * s[:, None]
    ),
    "scales for groups": lambda x, w, s: F.linear(
        x, (w.view(48, 5, 16) * s[:, None, None] * s[:5, None]).view(48, 80)
    ),
}


@pytest.mark.numerical
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.core] * ("before" in x)) for x in PROLOGUES]
)
def test_weights_are_dequantised_inside_the_kernel(name):
    with inductors_kernels() as others:
        [spec] = check(PROLOGUES[name], randn(3, 80), int8(48, 80), randn(48, std=0.02))
    assert not others
    assert "int8" in [tensor.dtype.name for tensor in spec.region.inputs]


@pytest.mark.numerical
def test_autocasts_weights_are_cast_inside_the_kernel():
    args = randn(5, 72, dtype=F32), randn(40, 72, dtype=F32, std=0.1), randn(40, dtype=F32)

    def fn(x, w, b):
        return F.linear(x, w, b).relu()

    with torch.autocast(DEVICE, BF16), launches() as seen, inductors_kernels() as others:
        torch.testing.assert_close(compiled(fn)(*args), fn(*args))
    assert (len(seen), others) == (1, [])


def test_a_prologue_that_every_tile_would_repeat_too_often_is_left_to_inductor():
    args = meta(8192, 4096), meta(4096, 4096, dtype=torch.int8)
    [kernel] = explain(lambda x, w: F.linear(x, w.half()), args, options=OPTIONS).kernels
    assert "int8" not in kernel.source


def test_one_graph_has_a_small_family_of_schedules_for_every_number_of_rows():
    x, w = randn(2, 512), weight(512, 1024)
    torch._dynamo.mark_dynamic(x, 0)
    with launches() as seen:
        compiled(lambda x, w: F.gelu(x @ w), claim="faster")(x, w)
    [spec] = seen
    tiles = {
        rows: pipeline.build(spec, specialise(spec.region, (rows,)), (rows,)).schedule.tile
        for rows in (2, 3, 9, 16, 130, 200, 256, 2049, 4096)
    }
    assert tiles[2].block_m == 16
    assert min(tiles[4096].block_m, tiles[4096].block_n) >= 128
    assert len(set(tiles.values())) <= 4


POSITIONS, SQUARE = meta(8, dtype=torch.int64), meta(4096, 4096, dtype=BF16)
ONLY_INDUCTOR_AVOIDS_THE_WORK = {
    "picked columns": (lambda x, i: x.float().softmax(-1)[:, i], SQUARE, POSITIONS),
    "gathered": (lambda x, i: x.float().log_softmax(-1).gather(-1, i.expand(4096, 8)), SQUARE, POSITIONS),
    "a diagonal": (lambda x: x.float().log_softmax(-1).diagonal().mean(), SQUARE),
    "windows": (lambda x: x.unfold(1, 64, 1).amax(-1), meta(1024, 4096)),
    "computed windows": (lambda x: x.float().unfold(1, 64, 1).amax(-1), meta(1024, 4096)),
    "all pairs": (lambda x, y: (x[:, None] - y).abs().sum(-1), meta(1024, 128), meta(1024, 128)),
}


@pytest.mark.parametrize("name", ONLY_INDUCTOR_AVOIDS_THE_WORK)
def test_what_inductor_would_not_store_or_reread_is_left_to_it(name):
    fn, *args = ONLY_INDUCTOR_AVOIDS_THE_WORK[name]
    report = explain(fn, args)
    assert report.declined
    assert report.totals.moved_bytes <= report.inductors_totals.moved_bytes
    assert report.totals.predicted_us <= report.inductors_totals.predicted_us


def test_of_a_product_whose_diagonal_is_read_only_that_is_computed():
    x = meta(4096, 64)
    report = explain(lambda x: (F.linear(x, x).float() * 2).diagonal().exp(), (x,))
    assert report.kernels and report.totals.moved_bytes < 4 * x.nbytes
    assert report.totals.predicted_us <= report.inductors_totals.predicted_us
