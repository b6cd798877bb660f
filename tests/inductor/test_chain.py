"""On the virtual GPU: who signals early, and what only CUDA graphs hold."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inductor_ext.kernel import Kernel
from tests.support.harness import BF16, assert_accurate
from tests.virtual_gpu import gpu

pytestmark = [pytest.mark.virtual_gpu, pytest.mark.core]


def broken_chain():
    """The scan is Inductor's, and reads what was written two launches before it."""

    def fn(x, weight):
        first = F.linear(x, weight).tanh()
        second = F.linear(first, weight).tanh()
        third = F.linear(second, weight).tanh()
        scanned = third.cumsum(1) * second
        return F.linear(F.linear(scanned, weight).tanh(), weight).tanh()

    return fn, (torch.randn(1, 320, device="cuda"), torch.randn(320, 320, device="cuda") / 18)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_launch_signals_early_only_if_ours_follows(mode):
    recorded = gpu.run(broken_chain, mode=mode, calls=3)
    assert_accurate(recorded.result, recorded.eager, recorded.exact)
    launches = [each for each in recorded.launches if each.kind != "extern"]  # A graph's inputs are copied.
    assert [each.kind for each in launches] == ["ours"] * 3 + ["triton"] + ["ours"] * 2
    assert [each.dependent for each in launches] == [True] * 3 + [False] + [True] * 2
    assert [each.open_before for each in launches][1:] == [1, 2, 1, 0, 1]


def test_an_early_signal_ahead_of_anothers_kernel_is_caught():
    initialise = Kernel.__init__
    with (
        mock.patch.object(Kernel, "__init__", lambda kernel, spec, **_: initialise(kernel, spec, True)),
        pytest.raises(RuntimeError, match="signals before it waits"),
    ):
        gpu.run(broken_chain)


@pytest.mark.parametrize(("wanted", "most_open"), [("signal", 2), ("prefetch", 1), (False, 0)])
def test_each_part_can_be_turned_off(wanted, most_open):
    recorded = gpu.run(broken_chain, options={"dependent_launch": wanted, "claim": "all"})
    assert_accurate(recorded.result, recorded.eager, recorded.exact)
    assert max(each.open_before for each in recorded.launches) == most_open


def one_row(dtype):
    def fn(x, weight, experts, column):
        gated = F.silu(F.linear(x, weight)) * x
        return gated, (gated.expand(2, 1, -1) @ experts.mT).relu(), (weight @ column).cumsum(0)

    shapes = (1, 256), (256, 256), (2, 24, 256), (256, 1)
    return fn, [torch.randn(shape, dtype=dtype, device="cuda") / 4 for shape in shapes]


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_one_row_stays_ours_under_coordinate_descent(dtype):
    recorded = gpu.run(one_row, dtype, options={"coordinate_descent_tuning": True})
    assert_accurate(recorded.result, recorded.eager, recorded.exact)
    assert [each.spec.strategy for each in recorded.launches if each.spec][:2] == ["gemv", "gemv"]
    assert "extern" not in {each.kind for each in recorded.launches}, "what we decline is a sum again"


def test_gradients_are_right_under_coordinate_descent():
    def build():
        fn, inputs = one_row(BF16)
        return fn, [each.requires_grad_() for each in inputs]

    recorded = gpu.run(build, options={"coordinate_descent_tuning": True})
    assert_accurate(recorded.result, recorded.eager, recorded.exact)
    assert any(each.spec and each.spec.region.dots for each in recorded.launches)


@pytest.mark.parametrize(("rows", "dtype", "bias"), [(1, torch.float32, True), (8, BF16, False)], ids=str)
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@torch.no_grad()
def test_a_step_of_a_cell_is_one_launch(kind, rows, dtype, bias):
    if kind is nn.GRUCell and torch.__version__ < "2.16":
        pytest.skip("this torch cannot trace a GRU cell on CUDA")
    if not bias and torch.__version__ < "2.14":
        pytest.skip("this torch cannot trace a cell with no bias on CUDA")

    def steps(cell, inputs, hidden, memory):
        state = (hidden, memory) if kind is nn.LSTMCell else hidden
        for each in inputs:
            state = cell(each, state)
        return state

    cell = kind(48, 64, bias, dtype=dtype)
    args = [torch.randn(shape, dtype=dtype) for shape in ((3, rows, 48), (rows, 64), (rows, 64))]
    with gpu.recording() as recorded:
        got = torch.compile(steps, backend="inductor_ext", fullgraph=True)(
            copy.deepcopy(cell).cuda(), *(each.cuda() for each in args)
        )
    assert [each.kind for each in recorded.launches] == ["ours"] * 3
    eager = steps(cell, *args)
    exact = steps(cell.double(), *(each.double() for each in args))
    assert_accurate([each.cpu() for each in torch.utils._pytree.tree_leaves(got)], eager, exact)
