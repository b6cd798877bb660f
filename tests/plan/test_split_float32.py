"""Float32 products on tensor cores."""

import re

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from tests.support.harness import DEVICE, F32, compiled, launches, meta, randn

pytestmark = pytest.mark.numerical


def split(fn, *args, **options):
    with launches() as seen:
        got = compiled(fn, split_float32=True, **options)(*args)
    assert all(dot.split for dot in seen[0].region.dots.values())
    return got


SCALINGS = {
    "ordinary": lambda x: x,
    "all positive": torch.abs,
    "every element by itself": lambda x: x * 10 ** (torch.rand_like(x) * 24 - 12),
    "each row": lambda x: x * 10 ** (torch.rand_like(x[:, :1]) * 24 - 12),
    "tiny": lambda x: x * 1e-17,
    "with a large mean": lambda x: x + 1000,
}


@pytest.mark.parametrize("depth", [24, 64, 1000])
def test_the_error_is_at_most_twice_eagers(depth):
    for name, scaled in SCALINGS.items():
        x, w = (scaled(randn(rows, depth, dtype=F32)) for rows in (40, 48))
        exact = F.linear(x.double(), w.double())
        error, eagers = (
            (each - exact).norm() for each in (split(F.linear, x, w, verify=True), F.linear(x, w))
        )
        assert error <= 2 * eagers, name


def test_infinities_nan_and_the_greatest_numbers_behave_as_in_float32():
    x, w = randn(16, 40, dtype=F32), randn(16, 40, dtype=F32)
    x[0, 0], x[1, 1], x[2, 2], x[2, 35], w[0, 0] = torch.inf, torch.nan, torch.inf, -torch.inf, 0
    x[3], x[3, 5], w[:, 5] = 0, torch.finfo(F32).max, torch.linspace(-2, 2, 16, device=DEVICE)
    torch.testing.assert_close(split(F.linear, x, w), F.linear(x, w), equal_nan=True, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("target", "option", "instruction"),
    [
        pytest.param("h100", True, "wgmma.*bf16", marks=pytest.mark.core),
        ("a100", True, "mma.sync.*bf16"),
        ("b200", True, "mma.*(bf16|f16)"),
        ("h100", None, None),
        ("rtx4090", True, None),
    ],
)
def test_it_is_used_on_request_where_tensor_cores_are_faster(target, option, instruction):
    args, options = (meta(4096, 4096, dtype=F32),) * 2, {"split_float32": option}
    kernels = explain(lambda x, w: F.linear(x, w).relu(), args, target=target, options=options).kernels
    if instruction:
        assert re.search(instruction, kernels[0].assembly)
        assert not kernels[0].spill_bytes
    else:
        assert not any("mma" in kernel.assembly for kernel in kernels)


def test_the_bound_holds_for_a_single_term():
    x, w = randn(64, 64, dtype=F32), randn(64, dtype=F32).diag()
    error, eagers = ((each - x.double() @ w.double()).norm() for each in (split(torch.mm, x, w), x @ w))
    assert error <= 2 * eagers
