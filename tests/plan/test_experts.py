"""Experts: a weight that an index picks, and rows that come in groups."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.measure import served
from tests.support.harness import (
    BF16,
    DEVICE,
    assert_accurate,
    check,
    compiled,
    in_float64,
    launches,
    meta,
    randn,
)

pytestmark = pytest.mark.numerical


def drawn(inputs):
    return [each.to(DEVICE) for each in inputs()]


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE)


def activated(x, experts, ends):
    return F.silu(served.grouped_product(x, experts, ends))


GATHERS = {
    "a column": served.gathered_experts,
    "a row": lambda x, w, chosen: torch.bmm(x[:, None], w[chosen].mT).relu(),
    "einsum over two experts": lambda x, w, chosen: torch.einsum("ti,taoi->tao", x[:3], w[chosen.view(3, 2)]),
    "index_select": lambda x, w, chosen: w.index_select(0, chosen) @ x[..., None],
    "one of them": lambda x, w, chosen: F.linear(x, w[chosen[:1]][0]),
    "scaled": lambda x, w, chosen: x[:, None] @ (w[chosen] * w[chosen, :, :1]).mT,
}


@pytest.mark.parametrize("name", GATHERS)
def test_a_picked_weight_is_read_in_place(name):
    x, w, chosen = drawn(served.gathered_inputs(6, 40, 72, 4))
    [spec] = check(GATHERS[name], x, w, chosen, verify=True)
    assert (4, 40, 72) in [tensor.shape for tensor in spec.region.inputs]


def test_picked_narrow_weights():
    def fn(x, w, scale, chosen):
        return x[:, None] @ (w.to(x.dtype) * scale)[chosen].mT

    x, w, chosen = drawn(served.gathered_inputs(6, 40, 64, 4))
    [spec] = check(fn, x, (w * 99).to(torch.int8), randn(4, 40, 1, dtype=BF16), chosen - 2)
    assert "int8" in [tensor.dtype.name for tensor in spec.region.inputs]


def test_groups_may_be_empty_or_of_any_size_in_one_graph():
    ours, w = compiled(activated, verify=True), randn(5, 24, 72, dtype=BF16)
    for ends in [
        (3, 3, 40, 41, 90),
        (0, 0, 0, 0, 7),
        (33, 33, 33, 33, 33),
        (1, 2, 3, 4, 5),
        (16, 32, 48, 64, 80),
    ]:
        torch._dynamo.mark_dynamic(x := randn(ends[-1], 72, dtype=BF16), 0)
        args = x, w, offsets(*ends)
        with launches() as seen, torch._dynamo.config.patch(error_on_recompile=True):
            assert_accurate(ours(*args), activated(*args), in_float64(activated, args))
        assert [len(spec.region.groups) for spec in seen] == [1]


@pytest.mark.parametrize(
    ("rows", "ends"),
    [(1, (0, 1, 1)), (20, (20,)), (20, (4, 9, 12))],
    ids=["one row", "one group", "rows beyond"],
)
def test_edge_cases_of_groups(rows, ends):
    args = randn(rows, 32, dtype=BF16), randn(len(ends), 16, 32, dtype=BF16), offsets(*ends)
    with launches() as seen:
        got = compiled(activated)(*args)
    assert len(seen) == 1
    assert_accurate(*(each[: ends[-1]] for each in (got, activated(*args), in_float64(activated, args))))


@pytest.mark.core
def test_a_layer_is_two_matmuls_and_a_sum():
    args = drawn(served.experts_inputs(9, 32, 48, 5, 2))
    check(served.layer_of_experts, *args, kinds=("matmul", "matmul", "reduction"), verify=True)
    assert explain(served.layer_of_experts, args, options={"claim": "all"}).totals.launches == 3


def test_gate_and_up_with_weights_of_their_own_and_a_bias():
    def fn(x, gate, up, bias, chosen, ends):
        return activated(x, gate, ends) * (served.grouped_product(x, up, ends) + bias[chosen])

    chosen = torch.tensor([0] * 3 + [2] * 18, device=DEVICE)
    weights = [randn(3, 16, 32, dtype=BF16) for _ in range(2)]
    check(fn, randn(21, 32, dtype=BF16), *weights, randn(3, 16, dtype=BF16), chosen, offsets(3, 3, 21))


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion would end the process's use of the GPU")
def test_bad_indices_and_offsets_are_caught():
    x, w, chosen = drawn(served.gathered_inputs(6, 32, 32, 3))
    with pytest.raises(Exception, match="index out of bounds"):
        compiled(served.gathered_experts)(x, w, chosen + 3)
    for ends in [(4, 2, 6), (-1, 2, 6), (2, 4, 7)]:
        with pytest.raises(Exception, match="offsets of the groups are out of order or out of bounds"):
            compiled(activated)(x, w, offsets(*ends))


def test_a_weights_gradient_is_declined():
    args = (
        meta(16, 32, dtype=BF16).requires_grad_(),
        meta(4, 16, 32, dtype=BF16).requires_grad_(),
        meta(4, dtype=torch.int32),
    )
    report = explain(lambda *args: activated(*args).sum().backward(), args, options={"claim": "all"})
    assert ["only groups of rows" in each.reason for each in report.declined] == [True]


AT_THE_8B_SIZE = {
    "gathered": (served.gathered_experts, served.gathered_inputs(16, 28672, 4096, 8)),
    "grouped": (
        activated,
        lambda: (meta(16, 4096, dtype=BF16), meta(8, 14336, 4096, dtype=BF16), meta(8, dtype=torch.int32)),
    ),
}


@pytest.mark.core
@pytest.mark.parametrize("name", AT_THE_8B_SIZE)
def test_at_16_rows_it_is_one_matmul_of_wide_loads_by_default(name):
    fn, inputs = AT_THE_8B_SIZE[name]
    with torch.device("meta"):
        report = explain(fn, inputs())
    [kernel] = report.kernels
    assert (report.declined, report.totals.launches, kernel.spill_bytes) == ([], 1, 0)
    assert report.totals.peak_bytes <= 16 * 14336 * 2
    is_a_gemv = name == "gathered"  # Each row is a product of its own.
    assert ("cp.async" in kernel.assembly, "ld.global.v4" in kernel.assembly) == (not is_a_gemv, is_a_gemv)


def test_a_layer_of_many_tokens_fits_on_amd():
    with torch.device("meta"):
        args = served.experts_inputs(2048, 2048, 768, 128, 8)()
    kernels = explain(served.layer_of_experts, args, target="mi300x", options={"claim": "all"}).kernels
    assert [kernel.kind for kernel in kernels[:2]] == ["matmul"] * 2
    assert not any(kernel.spill_bytes for kernel in kernels)


def test_picked_4_bit_experts_are_loaded_once_and_in_vectors():
    def fn(x, w, chosen):
        return x[:, None] @ torch.stack([w[chosen] & 15, w[chosen] >> 4], -1).flatten(2).to(x.dtype).mT

    args = meta(16, 4096, dtype=BF16), meta(8, 14336, 2048, dtype=torch.uint8), meta(16, dtype=torch.int64)
    [kernel] = explain(fn, args).kernels
    assert kernel.source.split("for first_k")[1].count("tl.load") == 2
    assert "ld.global.b8" not in kernel.assembly


def test_by_default_gate_and_up_share_a_launch_whatever_is_dynamic():
    def fn(x, gate, up, ends):
        return activated(x, gate, ends) * served.grouped_product(x, up, ends)

    x, gate, ends = AT_THE_8B_SIZE["grouped"][1]()
    assert explain(fn, (x, gate, gate.clone(), ends)).totals.launches == 1
    check(
        fn,
        randn(21, 32, dtype=BF16),
        *randn(2, 3, 16, 32, dtype=BF16).clone(),
        offsets(3, 3, 21),
        dynamic=True,
    )
