"""Products of one or two rows, and small float32 ones, without tensor cores."""

import re

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.measure import programs, served
from inductor_ext.runtime.toolchain import compile_source, sass_of
from tests.support.by_hand import H100
from tests.support.forms import FORMS, form_inputs, normed
from tests.support.harness import (
    BF16,
    DEVICE,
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

ON_TENSOR_CORES = ("siblings that lie differently", "summed products", "a norm of each head")
"""A weight that lies along N, and a reduction over more columns than a block has."""


def random(*shape, dtype=BF16):
    return randn(*shape, dtype=dtype, std=shape[-1] ** -0.5 if shape[0] > 16 else 1)


def assert_gemv(fn, *args, **options):
    args = [each.to(DEVICE) for each in args]
    with launches() as seen:
        got = compiled(fn, **options)(*args)
    assert {spec.strategy for spec in seen if spec.region.dots} == {"gemv"}
    assert_accurate(got, fn(*args), in_float64(fn, args))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("form", [name for name in FORMS if name not in ON_TENSOR_CORES])
def test_every_fused_form(form, rows):
    assert_gemv(FORMS[form], *form_inputs(random, rows, 256, 64))


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(1, 40, 19, F16), (2, 33, 1000, BF16), (1, 5, 2051, F16), (13, 6, 70, F32)]
)
def test_ragged_sizes(m, n, k, dtype):
    """The prologue turns the zeros past the end of K into ones."""
    x, weight, bias = random(m, k + 1, dtype=dtype), random(n, k + 1, dtype=dtype), random(n, dtype=dtype)
    assert_gemv(lambda x, weight, bias: F.linear(x.cos(), weight, bias).relu(), x, weight, bias)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("norm", [normed, lambda x, gain: F.layer_norm(x, gain.shape, gain)])
def test_a_norm_is_folded_in(norm, dtype):
    x, gain, weight = (random(*shape, dtype=dtype) for shape in ((2, 600), (600,), (24, 600)))
    [spec] = check(lambda x, gain, weight: F.linear(norm(x, gain), weight), x * 100, gain, weight)
    assert spec.strategy == "gemv"


def test_integers_are_exact():
    a, b = (torch.randint(-128, 128, (rows, 1024), dtype=torch.int8) for rows in (2, 8))
    [spec] = check(lambda a, b: torch._int_mm(a, b.t()) + 1, a, b)
    assert spec.strategy == "gemv"


@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        (programs.int8_weights, programs.matmul(programs.int8_weights, 1, 24, 1024).inputs),
        (served.fp8_weights, served.fp8_weights_inputs(2, 128, 512)),
        (served.four_bit_weights, served.four_bit_inputs(1, 16, 256)),
        (served.four_bit_weights, served.four_bit_inputs(2, 16, 256, torch.int32)),
        (served.table_weights, served.table_inputs(1, 16, 256)),
        (served.gathered_experts, served.gathered_inputs(3, 16, 256, 4)),
    ],
    ids=["int8", "fp8", "4-bit bytes", "4-bit words", "table", "experts"],
)
def test_narrow_and_gathered_weights(fn, inputs):
    assert_gemv(fn, *inputs())


def test_a_cache_is_written_in_place():
    def step(x, weight, cache, position):
        cache[position] = F.linear(x, weight)

    x, weight, cache, position = (
        random(1, 128),
        random(32, 128),
        torch.zeros(4, 32, dtype=BF16),
        torch.tensor([2]),
    )
    with launches() as seen:
        compiled(step)(x, weight, cache, position)
    assert [spec.strategy for spec in seen] == ["gemv"]
    assert_accurate(cache[2:3], F.linear(x, weight), in_float64(F.linear, (x, weight)))
    assert not cache[[0, 1, 3]].any()


def test_a_nan_stays_in_its_row_and_its_column():
    x, weight = random(2, 300), random(20, 300)
    x[1, 299], weight[3, 0] = torch.nan, torch.inf
    assert_gemv(lambda x, weight: F.linear(x, weight) * 2, x, weight)


@pytest.mark.core
@pytest.mark.parametrize("weights", [BF16, torch.int8])
def test_the_binary_has_no_loop_and_moves_no_weight_through_shared_memory(weights):
    def layer(x, gain, gate, up):
        return programs.gated(normed(x, gain), gate.to(x.dtype), up.to(x.dtype))

    args = meta(1, 2048, dtype=BF16), meta(2048, dtype=BF16), *(meta(8192, 2048, dtype=weights) for _ in "gu")
    [kernel] = explain(layer, args).kernels
    sass = sass_of(compile_source(kernel._launch[0], H100.chip))
    assert kernel.schedule.instruction == "gemv"
    assert "for " not in kernel.source
    assert not re.search("HMMA|GMMA", sass)
    assert kernel.shared_bytes <= 512
    assert kernel.grid[0] >= 1024
