"""`torch._scaled_mm`, with its scales, its epilogue, and the quantising before it."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.measure import served
from schedules.matmul import PROMOTED_DEPTH
from tests.plan.formats import E4M3, E5M2, fp8, scales
from tests.support.harness import (
    BF16,
    DEVICE,
    F32,
    assert_accurate,
    compiled,
    has_row_scales,
    in_float64,
    launches,
    randn,
)
from tests.virtual_gpu import gpu

pytestmark = pytest.mark.numerical


@pytest.mark.parametrize(
    ("a_scales", "b_scales", "a_dtype", "fast"),
    [
        ((), (), E5M2, False),
        pytest.param((70, 1), (1, 160), E4M3, False, marks=pytest.mark.core),
        ((70, 1), (1, 160), E4M3, True),
        ((70, 3), (3, 2), E4M3, False),
    ],
    ids=["tensor", "rows", "rows, fast", "blocks"],
)
def test_it_is_the_scaled_product(a_scales, b_scales, a_dtype, fast):
    def fn(a, b, sa, sb, bias):
        gate, up = torch._scaled_mm(a, b, sa, sb, bias, out_dtype=BF16, use_fast_accum=fast).chunk(2, -1)
        return gate * up

    args = [
        x.to(DEVICE) for x in (fp8(70, 272, a_dtype), fp8(160, 272).t(), scales(*a_scales), scales(*b_scales))
    ]
    args.append(randn(160, dtype=BF16))
    with launches() as seen:
        got = compiled(fn, verify=True)(*args)
    [spec] = seen
    assert all(dot.promoted != fast for dot in spec.region.dots.values())
    exact = in_float64(torch._scaled_mm, args)  # On the CPU, eager has no scales for blocks.
    assert_accurate(got, torch.mul(*exact.to(BF16).chunk(2, -1)), in_float64(fn, args))


def test_blocks_follow_dynamic_sizes():
    def fn(a, b, sa, sb):
        return torch._scaled_mm(a, b, sa, sb, out_dtype=BF16).relu()

    run = compiled(fn, dynamic=True)
    for m, n, k in ((20, 144, 272), (33, 272, 512)):
        depths, columns = math.ceil(k / 128), math.ceil(n / 128)
        args = [x.to(DEVICE) for x in (fp8(m, k), fp8(n, k).t(), scales(m, depths), scales(depths, columns))]
        with launches() as seen:
            got = run(*args)
        assert [spec.region.kind for spec in seen] == ["matmul"]
        exact = in_float64(fn, args)
        assert_accurate(got, exact.to(BF16), exact)


@pytest.mark.parametrize(("depth", "biases"), [(48, 32), (64, 16), (64, 48)])
def test_sizes_that_disagree_are_left_to_torch_to_refuse(depth, biases):
    args = [x.to(DEVICE) for x in (fp8(16, 64), fp8(32, depth).t(), scales(), scales())]
    run = compiled(lambda *args: torch._scaled_mm(*args, out_dtype=BF16).relu())
    with launches() as seen, pytest.raises(RuntimeError):
        run(*args, randn(biases, dtype=BF16))
    assert not seen


@has_row_scales
def test_the_functional_spelling():
    def fn(x, w, sx, sw):
        return F.silu(F.scaled_mm(x, w.t(), sx, F.ScalingType.RowWise, sw, F.ScalingType.RowWise))

    args = [each.to(DEVICE) for each in served.fp8_product_inputs(16, 32, 64)()]
    with launches() as seen:
        got = compiled(fn)(*args)
    assert len(seen) == 1
    assert_accurate(got, served.fp8_product(*args), in_float64(served.fp8_product, args))


def quantised(x):
    scale = x.abs().amax(-1, keepdim=True).float() / 448
    return (x / scale).clamp(-448, 448).to(E4M3), scale


@has_row_scales
def test_quantising_joins_the_kernel_before():
    def fn(x, gain, w, sw):
        codes, scale = quantised(F.rms_norm(x, gain.shape, gain))
        y = torch._scaled_mm(codes, w.t(), scale, sw, out_dtype=BF16)
        return (y.relu() * 4).to(E4M3)

    args = randn(16, 64, dtype=F32), randn(64, dtype=F32), fp8(32, 64).to(DEVICE), scales(1, 32).to(DEVICE)
    report = explain(fn, args, options={"claim": "all"})
    assert report.totals.launches == len(report.kernels) <= 2
    with launches() as seen:
        got = compiled(fn, verify=True)(*args)
    assert seen
    assert (got.float() == fn(*args).float()).float().mean() > 0.95


@pytest.mark.parametrize("n", [4096, 28672])
def test_at_16_rows_it_is_taken_by_default(n):
    with torch.device("meta"):
        report = explain(served.fp8_product, served.fp8_product_inputs(16, n, 4096)())
    assert not report.declined
    assert report.totals.launches == len(report.kernels) <= 2


@pytest.mark.core
@pytest.mark.parametrize(
    ("target", "instruction"),
    [("h100", "wgmma.*e4m3"), ("b200", "tcgen05.mma.*f8"), ("rtx4090", "mma.*e4m3")],
)
def test_a_large_product_uses_fp8_instructions(target, instruction):
    with torch.device("meta"):
        args = served.fp8_product_inputs(2048, 4096, 4096)()
    [kernel] = explain(served.fp8_product, args, target=target, options={"claim": "all"}).kernels
    assert re.search(instruction, kernel.assembly)
    assert not kernel.spill_bytes
    assert f"max_num_imprecise_acc={kernel.schedule.tile.block_k}" in kernel.source


@pytest.mark.core
@pytest.mark.parametrize(("target", "rows"), [("rtx4090", 16), ("rtx4090", 2048), ("rtx5090", 2048)])
@pytest.mark.parametrize("fn", [served.fp8_product, served.fast_fp8_product], ids=["promoted", "fast"])
def test_mma_sync_moves_its_sum_to_float32_at_each_step(fn, target, rows):
    """Triton's `max_num_imprecise_acc` does that only for Hopper's wgmma."""
    with torch.device("meta"):
        args = served.fp8_product_inputs(rows, 4096, 4096)()
    [kernel] = explain(fn, args, target=target, options={"claim": "all"}).kernels
    [loop] = (block for block in kernel.assembly.split("\n$L__BB") if "mma.sync" in block)
    loop, tile = loop[: loop.rindex("bra")], kernel.schedule.tile
    additions = len(re.findall(r"add(?:\.rn)?\.f32\s", loop)) + 2 * len(re.findall(r"add\S*f32x2", loop))
    for_each_thread = tile.block_m * tile.block_n // (32 * tile.warps)
    assert additions == (for_each_thread if fn is served.fp8_product else 0)
    assert tile.block_k <= PROMOTED_DEPTH or fn is served.fast_fp8_product


@pytest.mark.virtual_gpu("rtx4090")
def test_the_promoted_product_is_right_on_ada():
    def build():
        return served.fp8_product, [x.cuda() for x in served.fp8_product_inputs(70, 160, 528)()]

    ran = gpu.run(build, options={"claim": "all"})
    assert [launch.kind for launch in ran.launches] == ["ours"]
    assert_accurate(ran.result, ran.eager, ran.exact)


def test_a_target_without_fp8_instructions_declines():
    with torch.device("meta"):
        args = served.fp8_product_inputs(16, 64, 64)()
    [declined] = explain(served.fp8_product, args, target="a100", options={"claim": "all"}).declined
    assert "a100 has no matrix instruction for float8_e4m3fn" in declined.reason
