"""Run a function through the backend, on the GPU if there is one and in the simulator if not."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_ext import kernel
from inductor_ext.codegen.strategies import POINTERS, STRATEGIES, TMA
from inductor_ext.kernel import Kernel
from inductor_ext.measure.accuracy import Float64Products
from schedules import planning

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIONS = {"simulate": "h100", "claim": "all"}
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32

keeps_round_trips = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="Inductor may drop a cast to 16 bits and back before our pass runs"
)
has_row_scales = pytest.mark.skipif(
    torch.__version__ < "2.14" and DEVICE == "cpu", reason="eager has no FP8 product with row scales here"
)


def randn(*shape, dtype=F16, std=1.0):
    return (torch.randn(shape) * std).to(device=DEVICE, dtype=dtype)


def weight(k, n, dtype=F16):
    return randn(k, n, dtype=dtype, std=k**-0.5)


def meta(*shape, dtype=F16):
    return torch.empty(shape, dtype=dtype, device="meta")


def compiled(fn, dynamic=None, **options):
    return torch.compile(fn, backend="inductor_ext", options=OPTIONS | options, dynamic=dynamic)


@contextlib.contextmanager
def launches():
    """Collects the spec of each of our kernels that runs."""
    seen, call = [], Kernel.__call__

    def counted(self, tensors, sizes):
        seen.append(self.spec)
        call(self, tensors, sizes)

    with mock.patch.object(Kernel, "__call__", counted):
        yield seen


def languages():
    return of_each_source("language")


@contextlib.contextmanager
def of_each_source(field):
    """Collects a field of the source of each kernel that is launched."""
    seen = []

    def noting(start):
        def noted(source, *rest):
            seen.append(getattr(source, field))
            return start(source, *rest)

        return noted

    starts = {name: noting(getattr(kernel, name)) for name in ("simulate", "device_launch")}
    with mock.patch.multiple(kernel, _REMEMBERED_LAUNCHES=0, **starts):
        yield seen


def waits_taken_on_trust():
    """Reading where a binary waits doubles its build time, and the simulator checks that in the text."""
    return mock.patch("inductor_ext.runtime.hazards.runs_ahead", return_value=False)


def in_float64(fn, args):
    with Float64Products():
        return fn(*tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args))


def assert_accurate(got, eager, exact):
    """The project's numerics: 16-bit error within 1.5 times eager's, float32 within a reordered sum's."""
    for ours, theirs, truth in zip(*map(tree_leaves, (got, eager, exact)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs)
            continue
        finite = theirs.isfinite()
        # Where eager overflows on its way to a finite answer, ours has to be that answer.
        expected = torch.where(truth.to(theirs.dtype).isfinite(), truth.to(theirs.dtype), theirs)
        torch.testing.assert_close(ours[~finite], expected[~finite], equal_nan=True)
        error, eagers = ((t.double() - truth.double())[finite].norm().item() for t in (ours, theirs))
        reordering = 16 * torch.finfo(F32).eps * truth[finite].double().norm().item()
        assert error <= 1.5 * eagers + reordering, f"error {error:.3g}, against eager's {eagers:.3g}"


def check(fn, *args, kinds=("matmul",), dynamic=None, **options):
    """Assert that exactly these kinds of kernel run, in order, and that the result is accurate."""
    with launches() as seen:
        got = compiled(fn, dynamic, **options)(*args)
    assert [spec.region.kind for spec in seen] == list(kinds)
    eager = fn(*args)
    assert_accurate(got, eager, in_float64(fn, args))
    for ours, theirs in zip(tree_leaves(got), tree_leaves(eager), strict=True):
        assert ours.is_contiguous() or not theirs.is_contiguous(), "padding leaked into the strides"
    return seen


def pointers_with(**changes):
    """Replace some of the functions of the pointer strategy, and take away its rival."""
    changed = [
        replace(each, **changes) if each is POINTERS else each for each in STRATEGIES if each is not TMA
    ]
    return mock.patch("inductor_ext.codegen.strategies.STRATEGIES", changed)


def forget_choices():
    """After a change to the table of main loops."""
    planning.plan_ours.cache_clear()
    planning.best_main_loop.cache_clear()


def declining_everything():
    return mock.patch("schedules.margins.Margin.allowed_us", return_value=0)


@contextlib.contextmanager
def without_chains():
    """For what happens between two products that are launches of their own. No cache's key knows of this."""
    with (
        mock.patch("inductor_ext.plan.proposals.chains._may_join", lambda *_: False),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
