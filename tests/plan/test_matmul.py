"""Every form of product, against eager."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.support.harness import BF16, DEVICE, F16, F32, check, compiled, launches, randn, weight

pytestmark = pytest.mark.numerical


def laid_out(tensor, transposed):
    return tensor.mT.contiguous().mT if transposed else tensor


@pytest.mark.parametrize("dtype", [F16, pytest.param(BF16, marks=pytest.mark.core), F32], ids=str)
def test_every_operand_layout(dtype):
    def fn(*operands):
        return [a @ b for a, b in itertools.product(operands[:2], operands[2:])]

    a, b = randn(72, 104, dtype=dtype), weight(104, 40, dtype)
    specs = check(fn, a, laid_out(a, True), b, laid_out(b, True), kinds=["matmul"] * 2)
    assert [len(spec.region.dots) for spec in specs] == [2, 2]


@pytest.mark.parametrize(
    "shape", [(1, 37, 100), (37, 1, 300), (2, 3, 5), (130, 65, 129), (17, 260, 7)], ids=str
)
def test_awkward_sizes(shape):
    m, n, k = shape
    check(lambda c, a, b: torch.addmm(c, a, b).tanh(), randn(n), randn(m, k), weight(k, n))


def test_batched_products_with_scalars():
    def fn(c, a, b):
        return torch.baddbmm(c, a, b, beta=0.5, alpha=-2), torch.bmm(a.flip(0), b).relu()

    check(fn, randn(3, 1, 24), randn(3, 20, 40), randn(3, 24, 40, std=0.2).mT, kinds=["matmul"] * 2)


@pytest.mark.core
def test_int8_accumulates_exactly():
    a, b = (
        torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE) for shape in ((40, 1048), (24, 1048))
    )
    a[0], b[0] = -128, -128  # The sum is above 2**24, where float32 would drop the last bit.
    a[0, 0], b[0, 0] = 1, 1
    check(lambda a, b: torch._int_mm(a, b.t()) + 1, a, b)


def test_int8_is_dequantised_in_the_epilogue():
    a, b = (
        torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE) for shape in ((32, 64), (64, 24))
    )
    scales = randn(32, 1, dtype=F32), randn(24, dtype=F32)
    check(lambda a, b, s, t: (torch._int_mm(a, b) * s * t).bfloat16(), a, b, *scales)


@pytest.mark.core
def test_tf32_follows_the_setting_between_calls():
    fn, x = compiled(torch.mm), 1 + torch.full((64, 64), 2.0**-14, device=DEVICE)
    identity, before = torch.eye(64, device=DEVICE), torch.get_float32_matmul_precision()
    try:
        with launches() as seen:
            exact = fn(x, identity)
            torch.set_float32_matmul_precision("high")
            rounded = fn(x, identity)
    finally:
        torch.set_float32_matmul_precision(before)
    assert len(seen) == 2
    assert torch.equal(exact, x)
    assert torch.equal(rounded, torch.ones_like(x))


def test_offsets_widen_to_64_bits():
    stride = 2**31 // 4 + 16
    x = torch.empty(5 * stride, dtype=F16, device=DEVICE).as_strided((5, 32), (stride, 1)).copy_(randn(5, 32))
    check(lambda x, w: (x @ w).relu(), x, weight(32, 16))


@pytest.mark.core
def test_one_graph_serves_aligned_and_unaligned_dynamic_sizes():
    def fn(x, w, b):
        return F.silu(F.linear(x, w, b)).transpose(0, 1).contiguous()

    for batch, tokens, k, n in [(2, 9, 64, 32), (3, 33, 67, 21), (4, 5, 200, 136)]:
        check(fn, randn(batch, tokens, k), weight(k, n).t().contiguous(), randn(n), dynamic=True)


def test_sizes_computed_in_the_graph():
    def fn(x, w):
        return (x[: x.shape[0] // 2] @ w) * x.shape[0]

    for rows in (20, 47):
        check(fn, randn(rows, 32), weight(32, 24), dynamic=True)


@pytest.mark.core
def test_a_size_that_depends_on_data_may_be_zero():
    def fn(x, w):
        return (x[x[:, 0] > 0] @ w).relu()

    x, w = randn(30, 32), weight(32, 16)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(fn, x, w)
        check(fn, -x.abs(), w)
