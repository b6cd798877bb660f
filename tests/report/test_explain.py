from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.async_compile import AsyncCompile

from inductor_ext import explain, inductor_config
from tests.support.harness import check, launches, meta, randn, weight

ALL = {"claim": "all"}


def layer(x, w):
    return (x @ w).relu()


@pytest.mark.core
def test_it_starts_none_of_inductors_compile_workers():
    """On torch 2.11 a process can hang at exit on workers that have only just started."""
    with mock.patch.object(AsyncCompile, "process_pool") as pool:
        assert explain(lambda x: x.softmax(-1), (meta(64, 64),)).inductors_totals.launches == 1
    pool.assert_not_called()


@pytest.mark.core
def test_a_kernel_has_every_field_and_the_users_line():
    [kernel] = explain(layer, (meta(128, 256), meta(256, 64))).kernels
    assert (kernel.kind, kernel.language, kernel.spill_bytes) == ("matmul", "triton", 0)
    assert kernel.source_line == f"{__file__}:{layer.__code__.co_firstlineno + 1}: return (x @ w).relu()"
    assert kernel.source.startswith(f"# from {kernel.source_line}\n# matmul over m < 128, n < 64, k < 256\n")
    assert f"def {kernel.name}(" in kernel.source
    assert f".entry {kernel.name}" in kernel.assembly
    assert kernel.grid == (128 // kernel.schedule.tile.block_m * 64 // kernel.schedule.tile.block_n, 1, 1)
    assert min(kernel.predicted_us, kernel.shared_bytes, kernel.registers) > 0


def test_a_large_aligned_matmul_is_left_to_the_library_with_a_reason():
    report = explain(layer, (meta(8192, 8192), meta(8192, 8192)))
    [declined] = report.declined
    assert not report.kernels
    assert declined.op == "aten.mm.default"
    assert "with the library" in declined.reason
    assert "test_explain.py" in declined.source_line
    assert declined.reason in str(report)


def test_a_memory_bound_matmul_with_an_epilogue_is_taken():
    assert len(explain(layer, (meta(16384, 128), meta(128, 4096))).kernels) == 1


def test_an_unsupported_matmul_says_why():
    [declined] = explain(layer, (meta(64, 64, dtype=torch.float64),) * 2).declined
    assert declined.reason == "a product of float64 is not supported"


@pytest.mark.skipif(torch.__version__ < "2.12", reason="_int_mm takes only int8")
def test_unsigned_activations_are_not_taken_for_signed_ones():
    a, b = torch.empty(32, 64, dtype=torch.uint8), torch.empty(64, 96, dtype=torch.int8)
    report = explain(torch._int_mm, (a, b), options={"claim": "all"})
    assert not report.kernels
    assert [each.reason for each in report.declined] == ["a product of uint8 is not supported"]


@pytest.mark.core
def test_nothing_runs_or_changes_across_a_graph_break():
    linear, counter, x = torch.nn.Linear(32, 32), torch.zeros(1), torch.randn(8, 32)

    def fn(x, *, scale):
        counter.add_(1)
        x.mul_(scale)
        hidden = linear(x).tanh()
        torch._dynamo.graph_break()
        return linear(hidden).relu()

    before = x.clone()
    with launches() as seen:
        report = explain(fn, (x,), {"scale": 2}, options=ALL)
    assert ["tanh" in kernel.name for kernel in report.kernels] == [True, False]
    assert not seen
    assert counter == 0
    assert torch.equal(x, before)


@pytest.mark.core
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_backward_pass_is_reported_when_it_is_called(device):
    linear, x = (
        torch.nn.Linear(32, 16, bias=False, device=device),
        torch.ones(8, 32, device=device, requires_grad=True),
    )

    def step(x):
        y = linear(x)
        y.backward(y.detach())

    assert len(explain(linear, (x,), options=ALL).kernels) == 1
    assert len(explain(step, (x,), options=ALL).kernels) == 3
    assert linear.weight.grad is None
    assert x.grad is None


def test_attention_on_meta_tensors_stays_whole():
    report = explain(
        F.scaled_dot_product_attention, [meta(1, 4, 64, 32) for _ in range(3)], options={"claim": "all"}
    )
    assert [kernel.kind for kernel in report.kernels] == ["attention"]
    assert report.inductors_totals.launches == 1


def test_explaining_many_shapes_leaves_a_later_compile_alone():
    for rows in range(2, 12):
        assert explain(layer, (meta(rows, 8, dtype=torch.float64), meta(8, 8, dtype=torch.float64))).declined
    [spec] = check(layer, randn(20, 32), weight(32, 16))
    assert spec.region.sizes == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: explain(layer, meta(2, 2)), r"such as \(x,\), not a Tensor"),
        (lambda: explain(layer, (), target="v100"), "unknown target 'v100'"),
        (lambda: explain(layer, (), options=inductor_config()), "give explain the options themselves"),
        (lambda: explain(layer, (), options={"clam": "all"}), "did you mean 'claim'"),
        (lambda: explain(lambda x: x if x.sum() > 0 else -x, (torch.ones(2),)), "reads a tensor's values"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.core
def test_a_view_of_a_meta_tensor_is_an_argument_like_any_other():
    assert explain(torch.mm, (meta(64, 72)[:, :64], meta(64, 64)), options={"claim": "all"}).kernels
