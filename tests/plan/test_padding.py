"""Unaligned operands: masks, tails, copies, and the library's padding."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.plan.proposals import matmuls
from schedules import Matmul
from schedules.planning import Plan, Unfused, plan_library, plan_ours
from schedules.target import target_named
from tests.support.harness import check, declining_everything, meta, randn, weight, without_chains

H100 = target_named("h100")
ALL = {"claim": "all"}


def kinds(report):
    return [kernel.kind for kernel in report.kernels]


def loop_of(source):
    return [line for line in source.splitlines() if line.startswith(" " * 8)]


@pytest.mark.parametrize(
    ("a", "b", "copies"),
    [
        (meta(2047, 1024), meta(2048, 1024).t(), 0),
        (meta(2048, 768), meta(50257, 768).t(), 0),
        (meta(2048, 768), meta(768, 50257), 1),
        (meta(2048, 4095), meta(4095, 2048), 1),
        (meta(4095, 2048).t(), meta(4095, 2048), 0),
        (meta(1024, 1004), meta(1024, 1004).t(), 0),
    ],
    ids=["ragged M", "odd N stored NK", "odd N stored KN", "odd K in A", "odd K in neither", "8-byte rows"],
)
def test_loads_stay_pipelined_and_only_scalar_operands_are_copied(a, b, copies):
    report = explain(lambda a, b: (a @ b).relu(), (a, b), options=ALL)
    assert kinds(report) == ["copy"] * copies + ["matmul"]
    kernel = report.kernels[-1]
    assert "wgmma" in kernel.assembly
    assert "cp.async" in kernel.assembly
    assert kernel.shared_bytes >= 2 * kernel.schedule.tile.stages * kernel.schedule.tile.block_k * (
        kernel.schedule.tile.block_m + kernel.schedule.tile.block_n
    )
    assert kernel.spill_bytes == 0


def test_an_aligned_matmul_has_no_masks_and_an_odd_k_none_in_its_loop():
    [aligned] = explain(torch.mm, (meta(1024, 512), meta(512, 1024)), options=ALL).kernels
    assert "mask" not in aligned.source.partition("gdc_wait()")[2] != ""
    [odd] = explain(torch.mm, (meta(1024, 520)[:, :515], meta(515, 1024)), target="a100", options=ALL).kernels
    assert odd.schedule.peel_tail
    assert loop_of(odd.source)
    assert not any("mask" in line for line in loop_of(odd.source))


def test_a_tiny_operand_is_not_worth_a_copy():
    assert plan_ours(Matmul(128, 256, 23, b_strides=(1, 23)), H100, may_copy=True).copies == (False, False)


def test_siblings_share_a_copy():
    report = explain(
        lambda x, u, v: (x @ u, x @ v), (meta(2048, 4095), meta(4095, 2048), meta(4095, 1024)), options=ALL
    )
    assert kinds(report) == ["copy", "matmul", "matmul"]


@pytest.mark.numerical
@without_chains()
def test_an_intermediate_is_written_aligned_instead_of_copied():
    def mlp(x, up, down):
        return F.relu(x @ up) @ down

    first, second = check(mlp, randn(2, 9, 32), weight(32, 67), weight(67, 24), kinds=["matmul"] * 2)
    assert first.region.outputs[0].strides == second.region.inputs[0].strides == (9 * 72, 72, 1)
    [alone] = check(lambda x, y, w: (x * y) @ w, randn(9, 67), randn(9, 67), weight(67, 24))
    assert alone.region.inputs[0].strides == (72, 1)


def always_copying():
    """Copies pay only at sizes that take long to simulate."""
    return mock.patch("inductor_ext.plan.pricing.plan_ours", lambda *problem: Plan(0, (True, True)))


@contextlib.contextmanager
def always_padding_for_the_library():
    def as_if_large(problem, unfused, target):
        grown = {name: getattr(problem, name) + 8192 for name in "mnk"}
        return plan_library(replace(problem, **grown), Unfused(), target)

    with (
        mock.patch.object(matmuls, "plan_library", as_if_large),
        declining_everything(),
    ):
        yield


def operands(transposed, m=37, n=21, k=67):
    a, b = randn(2, m, k), randn(2, k, n, std=k**-0.5)
    return [tensor.mT.contiguous().mT if transposed else tensor for tensor in (a, b)]


@pytest.mark.numerical
@pytest.mark.usefixtures("uncached")
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.core)])
@pytest.mark.parametrize("transposed", [False, True])
class TestPaddingNeverLeaks:
    def test_from_our_kernel(self, transposed, dynamic):
        with always_copying():
            for shape in [(37, 21, 67), (9, 40, 130)][: 1 + dynamic]:
                args = operands(transposed, *shape)
                check(lambda a, b: (a @ b).exp(), *args, kinds=["copy", "copy", "matmul"], dynamic=dynamic)

    def test_where_the_copy_has_other_sizes_than_the_product(self, transposed, dynamic):
        def fn(a, b):
            return a @ (b.flatten(1).mT if transposed else b.flatten(0, 1))

        a, b = randn(9, 35), randn(12, 5, 7) if transposed else randn(5, 7, 12)
        with always_copying():
            check(fn, a, b, kinds=["copy", "copy", "matmul"], dynamic=dynamic)

    def test_from_the_library(self, transposed, dynamic):
        def fn(a, b, c):
            return a[0] @ b[1], torch.baddbmm(c, a, b, beta=2, alpha=0.5)

        with always_padding_for_the_library():
            for m, n, k in [(37, 21, 67), (9, 40, 130)][: 1 + dynamic]:
                args = *operands(transposed, m, n, k), randn(n, std=0.1)
                check(fn, *args, kinds=["copy"] * 4, dynamic=dynamic, claim="faster")


def test_a_declined_matmul_is_still_padded():
    report = explain(torch.mm, (meta(8192, 8191), meta(8191, 8192)))
    assert kinds(report) == ["copy", "copy"]
    assert "on padded operands" in report.declined[0].reason
