"""Every row of the op table, on special values, through an epilogue."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.region.ops import OPS
from inductor_ext.region.values import Apply
from tests.support.harness import DEVICE, OPTIONS, compiled, launches
from tests.support.wrappers import inductors_kernels

pytestmark = pytest.mark.numerical

INF, NAN = torch.inf, torch.nan
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, -7.25, 1e-3, 30.0, INF, -INF, NAN]
INTEGERS = [1, -1, 2, -2, 3, -3, 5, 7, -7, 8, 31, 32, 64, 100, -100, 127]
UNARY = """neg abs sign reciprocal relu sigmoid exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan
asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma floor ceil trunc round isnan isinf
signbit logical_not"""
SHARED = """add sub mul div fmod remainder maximum minimum eq ne lt le gt ge logical_and logical_or
logical_xor floor_divide"""


def named(names, arity):
    return [lambda *xs, name=name: getattr(torch, name)(*xs[:arity]) for name in names.split()]


def others(x, y):
    return (
        torch.div(x, y, rounding_mode="trunc"),
        torch.where(x > y, x, 2),
        x.clamp(-1, 2),
        torch.add(x, y, alpha=3),
    )


def floats(x, y):
    table = named(UNARY, 1) + named(f"{SHARED} pow atan2 hypot copysign", 2)
    powers = [x**exponent for exponent in (2, 3, 0.5, -0.5, -1, -2, 1.7)]
    fused = torch.ops.prims.fma(x, y, y)
    return [
        *(op(x, y) for op in table),
        *others(x, y),
        *powers,
        fused,
        2**x,
        torch.ldexp(x, y.nan_to_num(-130, 128, -3).int()),
        torch.ldexp(x, y),
        torch.copysign(x, x.new_full((), -0.0)),
    ]


def activations(x, y):
    names = "gelu silu mish elu selu softplus hardswish hardsigmoid hardtanh leaky_relu softsign tanhshrink"
    x = x.nan_to_num(0.25, 9, -9)
    return [*(getattr(F, name)(x) for name in names.split()), F.gelu(x, approximate="tanh")]


def integers(x, y):
    bits = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
    table = named("neg abs sign relu bitwise_not logical_not", 1) + named(f"{SHARED} {bits}", 2)
    return [*(op(x, y) for op in table), *others(x, y), x**3, x * 2.5, x.to(torch.bfloat16), x > 2.5]


def booleans(x, y):
    table = named("add mul maximum minimum eq ne lt ge bitwise_xor logical_or", 2)
    return [*(op(x, y) for op in table), ~x, x.half(), x * 3]


def through_epilogue(function, chunk):
    """The product is zero, and only selects x, so that special values reach the ops unchanged."""

    def fn(zeros, x, y):
        return function(torch.where((zeros @ zeros) == 0, x, y), y)[chunk]

    return fn


CASES = {
    "float32": (floats, FLOATS, torch.float32),
    "float64": (floats, FLOATS, torch.float64),
    "bfloat16": (floats, FLOATS, torch.bfloat16),
    "activations": (activations, FLOATS, torch.float32),
    "int8": (integers, INTEGERS, torch.int8),
    "int64": (integers, INTEGERS, torch.int64),
    "bool": (booleans, [0, 1] * 8, torch.bool),
}


@pytest.fixture(autouse=True)
def twenty_ops_to_a_kernel(uncached, monkeypatch):
    """A thread holds few elements of so small a tile, so it compiles quickly whatever it calls."""
    for module in ("codegen.strategies", "plan.growth.fusion"):
        monkeypatch.setattr(f"inductor_ext.{module}.MOST_INLINED", INF)


def run(name):
    function, numbers, dtype = CASES[name]
    y = torch.tensor(numbers, device=DEVICE, dtype=dtype).repeat(16, 1)
    args = torch.zeros(16, 16, dtype=torch.float16, device=DEVICE), y.t().contiguous(), y
    count, size = len(function(*args[1:])), 6 if name == "activations" else 20
    return [(through_epilogue(function, slice(i, i + size)), args) for i in range(0, count, size)]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.core] * (name in ("float32", "int8", "bool"))) for name in CASES],
)
def test_ops_match_eager(name):
    used = set()
    for fn, args in run(name):
        torch._dynamo.reset()
        with launches() as seen, inductors_kernels() as left:
            got = compiled(fn)(*args)
        assert not left
        used |= {value.op for value in seen[0].region.values if isinstance(value, Apply)}
        for position, (ours, theirs) in enumerate(zip(got, fn(*args), strict=True)):
            torch.testing.assert_close(
                ours, theirs, equal_nan=True, msg=lambda text, i=position: f"{i}: {text}"
            )
    if name == "float32":
        assert {op for op, row in OPS.items() if row.floats} - used == {"rounded_divide"}  # A mean's.


@pytest.mark.parametrize("name", ["float32", "int64"])
def test_ops_compile_for_amd(name):
    for fn, args in run(name):
        [kernel] = explain(fn, args, target="mi300x", options=OPTIONS).kernels
        assert "v_mfma" in kernel.assembly
