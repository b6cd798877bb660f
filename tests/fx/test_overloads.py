"""An op is taken only under an overload whose meaning is known."""

import pytest
import torch

import inductor_ext
from inductor_ext.fx.overloads import name_of
from tests.support.harness import F32, check, meta, randn, weight

aten, prims = torch.ops.aten, torch.ops.prims


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (aten.add.Tensor, "add"),
        (aten.pow.Tensor_Scalar, "pow"),
        (aten.sum.dim_IntList, "sum"),
        (aten.view.dtype, "view.dtype"),
        (aten.max.other, "max.other"),
        (aten.scatter.reduce, "scatter.reduce"),
        (aten.round.decimals, "round.decimals"),
        (aten.mm.out, "mm.out"),
        (prims.div.default, "prims.div"),
    ],
)
def test_only_a_known_overload_has_its_ops_name(op, name):
    assert name_of(op) == name


def test_reinterpreted_bits_are_no_view():
    x, w = randn(8, 32, dtype=F32).round(), weight(32, 16, F32).sign()
    check(lambda x, w: ((x @ w).view(torch.int32) >> 23) + 1, x, w)


@pytest.mark.skipif(
    "quantized" not in aten._scaled_dot_product_flash_attention.overloads(), reason="this torch lacks it"
)
def test_quantised_attention_is_declined_by_name():
    def attend(*args):
        return aten._scaled_dot_product_flash_attention.quantized(*args)[0]

    operands = (meta(1, 8, count, 128, dtype=torch.float8_e4m3fn) for count in (16, 4096, 4096))
    report = inductor_ext.explain(attend, (*operands, *[meta(1, 8, dtype=F32)] * 3), options={"claim": "all"})
    assert not report.kernels
    assert any("quantized" in each.reason for each in report.declined)
