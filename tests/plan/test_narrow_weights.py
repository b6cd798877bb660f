"""FP8 and 4-bit weights are read where they lie."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.measure import served
from tests.plan.formats import E4M3, E5M2, FORMATS, layer_of
from tests.support.harness import (
    BF16,
    DEVICE,
    F32,
    assert_accurate,
    check,
    compiled,
    in_float64,
    keeps_round_trips,
    launches,
    meta,
    randn,
)

pytestmark = pytest.mark.numerical


def stored(name, n=40, k=160, device=DEVICE):
    with torch.device("meta" if device == "meta" else "cpu"):
        return [each.to(device) for each in FORMATS[name][1](n, k)]


def reads_only_what_is_stored(spec, tensors):
    static = (x for x in spec.region.inputs if all(extent.is_Integer for extent in x.shape))
    return max(x.dtype.bytes(int(math.prod(x.shape))) for x in static) == max(each.nbytes for each in tensors)


@pytest.mark.parametrize("name", FORMATS)
def test_it_matches_eager(name):
    tensors = stored(name)
    [spec] = check(layer_of(name), randn(5, 160, dtype=BF16), *tensors, verify=True)
    assert reads_only_what_is_stored(spec, tensors)


MARKS = {
    "e4m3 by block": pytest.mark.core,
    "bytes, low first": pytest.mark.core,
    "words, stacked": (),
    "a table": (),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=MARKS.get(x, pytest.mark.slow)) for x in FORMATS])
def test_at_the_size_of_an_8b_model_no_copy_is_written(name):
    tensors = stored(name, 4096, 14336, "meta")
    report = explain(layer_of(name), (meta(16, 14336, dtype=BF16), *tensors))
    matmul, *second_stage = report.kernels
    assert (matmul.kind, report.declined, report.totals.launches) == ("matmul", [], 1 + len(second_stage))
    assert report.totals.peak_bytes < tensors[0].nbytes / 4
    assert "mma.sync" in matmul.assembly
    assert not matmul.spill_bytes
    assert re.search(r"cp\.async.*0x10", matmul.assembly)
    assert not re.search(r"ld\.global\.[bu]8", matmul.assembly)


def test_many_rows_unpack_once_for_the_library():
    report = explain(
        layer_of("bytes, low first"),
        (meta(4096, 4096, dtype=BF16), *stored("bytes, low first", 4096, 4096, "meta")),
    )
    assert not report.kernels
    assert "with the library" in report.declined[0].reason


@pytest.mark.parametrize(
    ("name", "moves"),
    [("e5m2 by channel", True), ("signed bytes by channel", True), ("e4m3 by block", False)],
)
def test_a_scale_that_is_constant_along_k_moves_to_the_epilogue(name, moves):
    for emulates in (False, True):
        [spec] = check(
            layer_of(name), randn(5, 160, dtype=BF16), *stored(name), emulate_precision_casts=emulates
        )
        [dot], region = spec.region.dots.values(), spec.region
        multiplies = any(getattr(region.values[x], "op", "") == "mul" for x in region.needed_for([dot.right]))
        assert multiplies != (moves and not emulates)


def test_a_split_k_and_a_gate_and_any_number_of_rows():
    def fn(x, *tensors):
        gate, up = served.four_bit_weights(x, *tensors).chunk(2, -1)
        return F.silu(gate) * up

    x, *tensors = (each.to(DEVICE) for each in served.four_bit_inputs(2, 32, 8192)())
    check(fn, x, *tensors, kinds=("matmul", "reduction"))
    torch._dynamo.reset()
    ours, (_, *tensors) = compiled(fn), [each.to(DEVICE) for each in served.four_bit_inputs(2, 48, 128)()]
    for rows in (3, 70):
        torch._dynamo.mark_dynamic(x := randn(rows, 128, dtype=BF16), 0)
        with launches() as seen:
            assert_accurate(ours(x, *tensors), fn(x, *tensors), in_float64(fn, (x, *tensors)))
        assert reads_only_what_is_stored(*seen, tensors)


def test_two_matmuls_each_unpack_their_half_of_one_weight():
    def fn(x, *tensors):
        first, second = FORMATS["bytes, low first"][0](x.dtype, *tensors).chunk(2)
        return F.linear(F.linear(x, first).repeat(1, 8), second)

    tensors = stored("bytes, low first")
    seen = check(fn, randn(5, 160, dtype=BF16), *tensors, kinds=("matmul", "matmul"))
    assert all(reads_only_what_is_stored(spec, tensors) for spec in seen)


@pytest.mark.parametrize("target", [pytest.param("h100", marks=pytest.mark.core), "a100"])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_number_is_converted_both_ways(dtype, target):
    """An A100 has no instructions for it. Beyond its greatest number, e4m3 saturates."""

    def fn(codes, wide):
        rounded = wide.to(dtype)
        return codes.float().amax(-1), rounded, wide.amax(-1)

    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(dtype)
    exact = codes.float()
    ties = (exact[1:] + exact[:-1]) / 2
    wide = torch.cat(
        [exact, ties, ties * 1.0001, ties * 0.9999, exact.new_tensor([61440, -1e9, 1e-30])]
    ).view(-1, 16)
    with launches() as seen:
        widened, rounded, _ = compiled(fn, simulate=target)(codes[:, None].expand(-1, 16), wide)
    assert sum(x.dtype.in_torch == dtype for spec in seen for x in spec.region.tensors) == 2
    expected = (wide.clamp(-448, 448) if dtype == E4M3 else wide).to(dtype)
    torch.testing.assert_close(
        (widened, rounded.float()), (exact, expected.float()), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("target", ["rtx4090", "rtx5090", "mi300x"])
def test_it_fits_on_the_other_targets(target):
    for name in ("e4m3 by block", "bytes, low first"):
        args = meta(16, 4096, dtype=BF16), *stored(name, 14336, 4096, "meta")
        report = explain(layer_of(name), args, target=target, options={"claim": "all"})
        assert report.totals.peak_bytes < args[1].nbytes / 4
        assert not any(kernel.spill_bytes for kernel in report.kernels)


def test_float32_activations():
    name = "e5m2 by channel"
    check(layer_of(name), randn(5, 160, dtype=F32), *stored(name))


def test_a_frozen_weight_is_unpacked_again_for_the_gradient():
    def step(layer, x, *tensors):
        x = x.detach().requires_grad_()
        y = layer(x, *tensors)
        return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))

    layer, tensors = layer_of(name := "bytes, low first"), stored(name)
    args = randn(5, 160, dtype=BF16), *tensors
    with launches() as seen:
        got = step(compiled(layer), *args)
    assert [reads_only_what_is_stored(spec, tensors) for spec in seen] == [True, True]
    assert_accurate(got, step(layer, *args), in_float64(step, (layer, *args)))


def test_batch_invariance_writes_no_copy():
    layer, tensors, x = layer_of(name := "e4m3 by block"), stored(name), randn(5, 160, dtype=BF16)
    [spec] = check(layer, x, *tensors, batch_invariant=True)
    assert reads_only_what_is_stored(spec, tensors)
    ours = compiled(layer, batch_invariant=True)
    assert torch.equal(ours(x, *tensors)[:1], ours(x[:1], *tensors))


@keeps_round_trips
def test_a_scale_does_not_cross_a_cast_that_is_narrower_than_the_operand():
    def fn(x, w, scale):
        return F.linear(x, (w.float() * scale).bfloat16().float())

    args = randn(5, 160, dtype=F32), *stored("e5m2 by channel")
    with launches() as seen:
        torch.testing.assert_close(compiled(fn)(*args), fn(*args))
    assert len(seen) == 1
