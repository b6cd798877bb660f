"""The simulator fails on what a GPU would get wrong in silence."""

import pytest
import torch
import triton.language as tl

from inductor_ext.emit.source import Call, Parameter, Source
from inductor_ext.errors import SimulationError
from inductor_ext.runtime.toolchain import compile_source
from inductor_ext.simulate.launch import simulate
from schedules.target import target_named

pytestmark = pytest.mark.core


def kernel(line, types=("*fp32", "*fp32")):
    text = f"""import triton
import triton.language as tl

@triton.jit
def probe(x, y):
    i = tl.arange(0, 16)
    {line}
"""
    parameters = tuple(Parameter(name, type, aligned=True) for name, type in zip("xy", types, strict=True))
    return Source("probe", text, "triton", parameters, grid=1, warps=4, stages=1, contracts=True)


ONCE = Call(programs=1, scalars=())
COPY = "tl.store(y + i, tl.load(x + i))"


@pytest.mark.parametrize(
    ("line", "x", "message"),
    [
        ("tl.store(y + i, tl.load(x + i + 1))", torch.ones(16), "load out of bounds: offset 16 of x"),
        ("tl.store(y + i, tl.load(x + i - 1))", torch.ones(32)[4:20], "load out of bounds: offset -1 of x"),
        ("tl.store(y + i + 1, tl.load(x + i))", torch.ones(16), "store out of bounds: offset 16 of y"),
        (COPY, torch.ones(4, 8)[:, :6], "load out of bounds: offset 6 of x"),
        (COPY, torch.ones(17)[1:], "x is promised to be aligned, but is off by 4 bytes"),
        (
            "tl.store(y + i, tl.load(x + i), i != 3)",
            torch.ones(16),
            r"1 elements of y were never written.*\(3,\)",
        ),
        ("tl.store(x + i, 0.0)", torch.ones(16), "store to x, which is an input"),
    ],
)
def test_faults(line, x, message):
    with pytest.raises(SimulationError, match=f"probe: {message}"):
        simulate(kernel(line), ONCE, [x, torch.empty(16)], 1)


def test_bfloat16_rounds_to_nearest_even():
    x = torch.tensor([1 + i * 2.0**-9 for i in range(12)] + [3.4e38, -torch.inf, torch.nan, 1e-40])
    y = torch.empty(16, dtype=torch.bfloat16)
    simulate(kernel(COPY, ("*fp32", "*bf16")), ONCE, [x, y], 1)
    torch.testing.assert_close(y, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_triton_still_compiles_afterwards(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    before = [dict(vars(module)) for module in (tl, tl.core, tl.tensor)]
    source = kernel("tl.store(y + i, tl.sum(tl.load(x + i), 0) + tl.zeros([16], tl.float32))")
    y = torch.empty(16)
    simulate(source, ONCE, [torch.ones(16), y], 1)
    assert y.eq(16).all()
    assert [dict(vars(module)) for module in (tl, tl.core, tl.tensor)] == before
    assert "shfl" in compile_source(source, target_named("h100").chip).asm["ptx"]


@pytest.mark.parametrize("operator", ["//", "%"])
def test_a_negative_dividend_is_refused(operator):
    with pytest.raises(SimulationError, match="divides a negative number, -5"):
        simulate(kernel(f"tl.store(y + i, (i - 5) {operator} 4)"), ONCE, [torch.ones(16), torch.empty(16)], 1)


def simulated(expression, x, dtype=torch.float32, signature="*fp32"):
    y = torch.empty(16, dtype=dtype)
    simulate(
        kernel(f"tl.store(y + i, {expression.format('tl.load(x + i)')})", ("*fp32", signature)),
        ONCE,
        [x, y],
        1,
    )
    return y


def test_a_gpus_conversions_and_approximations_are_reproduced():
    assert simulated("{}.to(tl.uint8)", torch.full([16], -3.0), torch.uint8, "*u8").eq(0).all()
    assert simulated("tl.sqrt({})", torch.full([16], 1e-40)).eq(0).all()
    assert simulated("tl.sqrt_rn({})", torch.full([16], 1e-40)).gt(0).all()
    x = torch.linspace(70, 88, 16)
    assert (simulated("tl.exp({})", x) / x.double().exp() - 1).abs().max() > 8 * torch.finfo(x.dtype).eps
