"""What Inductor does only for a GPU, seen on the virtual GPU."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from inductor_ext.runtime.devices import chip_of
from schedules.target import target_named
from tests.support.harness import assert_accurate, randn, weight, without_chains
from tests.virtual_gpu import gpu

pytestmark = pytest.mark.virtual_gpu

ALL = {"claim": "all"}


def accurate(build, *args, **settings):
    run = gpu.run(build, *args, **settings)
    assert_accurate(run.result, run.eager, run.exact)
    return run


def kinds(run):
    return [launch.kind for launch in run.launches]


def mlp_stack(layers, grad=False):
    def fn(x, weights):
        for up, down in weights:
            x = x + F.gelu(x @ up) @ down
        return x

    weights = [
        (weight(64, 256).requires_grad_(grad), weight(256, 64).requires_grad_(grad)) for _ in range(layers)
    ]
    return fn, (randn(64, 64), weights)


def attention(grad, masked):
    def fn(x, w_qkv, w_out, mask):
        q, k, v = (x @ w_qkv).view(2, 16, 3, 2, 32).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return heads.transpose(1, 2).reshape(2, 16, 64) @ w_out

    mask = randn(2, 1, 16, 16) if masked else None
    return fn, (randn(2, 16, 64).requires_grad_(grad), weight(64, 192), weight(64, 64), mask)


def activated_attention(grad):
    """With an epilogue, so that one matmul is ours by default."""
    fn, args = attention(grad, masked=False)
    return lambda *args: fn(*args).tanh(), args


def wide_rows(grad):
    """Inductor's kernels on both sides of ours. Indexing by a tensor stays out of any region."""

    def fn(x, up, down, order):
        narrow = x.sin()[order] @ down
        return (narrow @ up).tanh()[order], narrow @ up.cos()

    x, up, down = randn(24, 1031), weight(16, 1027), weight(1031, 16)
    return fn, (*(each.requires_grad_(grad) for each in (x, up, down)), torch.randperm(24, device="cuda"))


def with_a_constant():
    def fn(x, w):
        return (x @ w) * torch.tensor([float(i) for i in range(16)], dtype=x.dtype, device=x.device)

    return fn, (randn(16, 32), weight(32, 16))


@pytest.mark.core
def test_the_limits_read_from_the_device_are_the_targets():
    chip = chip_of(torch.device("cuda", 0))
    assert chip == dataclasses.replace(target_named("h100").chip, name="Virtual H100")


@pytest.mark.core
@without_chains()
def test_one_launch_of_ours_replaces_a_library_call_and_a_pointwise_kernel():
    ours, stock = accurate(mlp_stack, 1, options=ALL), accurate(mlp_stack, 1, backend="inductor")
    assert kinds(ours) == ["ours", "ours"]
    assert kinds(stock)[:3] == ["extern", "triton", "extern"]
    assert stock.launches[0].name == "mm"


@pytest.mark.parametrize("masked", [False, pytest.param(True, marks=pytest.mark.core)])
def test_attention_is_one_launch_between_the_matmuls(masked):
    run = accurate(attention, False, masked, options=ALL)
    assert kinds(run) == ["ours"] * 3
    assert [launch.spec.region.kind for launch in run.launches] == ["matmul", "attention", "matmul"]


def test_attention_is_one_launch_in_the_backward_pass_too():
    run = accurate(attention, True, False, options=ALL)
    externs = [launch for launch in run.launches if launch.kind == "extern"]
    assert [launch.backward for launch in externs] == [False, True]
    assert all("attention" in launch.name for launch in externs)


def test_a_constant_tensor_reaches_our_kernel():
    assert kinds(accurate(with_a_constant, options=ALL))[-1] == "ours"


WITH_AND_WITHOUT_GRADIENTS = [
    pytest.param(False, marks=pytest.mark.core),
    pytest.param(True, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("grad", WITH_AND_WITHOUT_GRADIENTS)
def test_inductors_stride_padding_stops_at_our_kernels(grad):
    def padded(run):
        return [shape for shape, strides in run.allocations if len(shape) == 2 and strides[0] > shape[1]]

    assert (24, 1031) in padded(gpu.run(wide_rows, grad, backend="inductor")), "nothing tempts Inductor"
    run = accurate(wide_rows, grad, options=ALL)
    assert {"ours", "triton"} <= set(kinds(run))
    outputs, eagers = (each[0] if grad else each for each in (run.result, run.eager))
    assert [output.stride() for output in outputs] == [output.stride() for output in eagers]


@pytest.mark.parametrize("grad", WITH_AND_WITHOUT_GRADIENTS)
def test_peak_memory_is_no_higher_than_inductors(grad):
    ours, stock = accurate(mlp_stack, 4, grad, options=ALL), accurate(mlp_stack, 4, grad, backend="inductor")
    assert "extern" not in kinds(ours)
    assert 0 < ours.peak_bytes <= stock.peak_bytes


@pytest.mark.core
@without_chains()
def test_our_outputs_are_freed_and_reused():
    shallow, deep = (accurate(mlp_stack, layers, options=ALL) for layers in (3, 6))
    assert len(deep.launches) == 2 * len(shallow.launches)
    assert len(deep.allocations) == len(shallow.allocations)
    assert deep.peak_bytes == shallow.peak_bytes


@pytest.mark.core
@pytest.mark.parametrize("grad", [False, True])
def test_reduce_overhead_puts_each_pass_in_one_cuda_graph(grad):
    run = accurate(activated_attention, grad, mode="reduce-overhead", calls=3)
    graphs = {(x.backward, x.cuda_graph) for x in run.launches if "copy" not in x.name}  # Of the inputs.
    assert {"ours", "extern"} <= set(kinds(run))
    assert len(graphs) == 1 + grad
    assert all(graph is not None for _, graph in graphs)


def test_no_cuda_graph_is_made_unasked():
    assert {launch.cuda_graph for launch in gpu.run(mlp_stack, 1, options=ALL, calls=3).launches} == {None}
