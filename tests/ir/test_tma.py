"""The persistent TMA matmul in plain Triton."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.emit.source import Source
from schedules.main_loops import MAIN_LOOPS
from tests.ir.test_ring import CASES, layer, layer_inputs
from tests.support.forms import FORMS, form_inputs, rotated
from tests.support.harness import BF16, DEVICE, check, forget_choices, meta, randn

has_tma = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() not in ((9, 0), (10, 0)), reason="needs TMA"
)


@pytest.fixture
def descriptors(uncached):
    """TMA wins at any size. Collects how many descriptors each launch that is made ready has."""
    seen, call = {}, Source.call

    def noted(self, sizes, *flag):
        seen[self.text, tuple(sizes)] = len(self.descriptors)
        return call(self, sizes, *flag)

    favoured = {"tma": replace(MAIN_LOOPS["tma"], handicap=0)}
    with mock.patch.dict(MAIN_LOOPS, favoured), mock.patch.object(Source, "call", noted):
        forget_choices()
        yield seen.values()
    forget_choices()


@has_tma
@pytest.mark.numerical
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.core] * (x == "batched")) for x in CASES if x != "one row"]
)
def test_matches_eager(name, descriptors):
    [spec] = check(*CASES[name]())
    assert spec.strategy == "tma"
    assert min(descriptors) >= 2


@has_tma
@pytest.mark.numerical
@pytest.mark.parametrize("name", FORMS)
def test_fused_forms_match_eager(name, descriptors):
    args = form_inputs(functools.partial(randn, std=0.25), 150, 256, 64)
    check(FORMS[name], *args, kinds=["matmul"] * (1 + (name == "a norm between two")))
    assert max(descriptors) >= 2


@has_tma
@pytest.mark.numerical
def test_siblings_with_more_tiles_than_programs_share_them_out(descriptors):
    def three(x, w):
        return F.linear(x, w[:40]).relu(), F.linear(x, w[40:56]).neg(), F.linear(x, w[56:]).abs()

    check(three, randn(9000, 16), randn(64, 16), dynamic=True)
    assert min(descriptors) >= 4


@has_tma
@pytest.mark.numerical
def test_pointers_take_over_where_a_size_or_a_pointer_is_misaligned(descriptors):
    for shape in ((70, 64, 64), (300, 136, 200), (9, 24, 27)):
        check(layer, *layer_inputs(*shape), dynamic=True)
    x, *rest = layer_inputs(70, 64, 64)
    check(layer, randn(70 * 64 + 1)[1:].view_as(x), *rest, dynamic=True)
    # On a GPU, Inductor copies a misaligned input before our kernel sees it.
    assert [count > 0 for count in descriptors] == [True, True, False, False][: 3 + (DEVICE == "cpu")]


def gated(x, gate, up, cos, sin, skip):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def query_and_key(x, query, key, cos, sin, skip):
    return rotated(F.linear(x, query), cos, sin), rotated(F.linear(x, key[:1024]), cos, sin)


def projection(x, weight, _, cos, sin, skip):
    return F.linear(x, weight) + skip


@pytest.mark.slow
def test_a_rotary_embedding_stays_fused_where_it_needs_a_narrower_tile():
    report = explain(
        query_and_key, form_inputs(meta, 4096, 2048, 64), target="b200", options={"claim": "all"}
    )
    assert report.totals.launches == len(report.kernels) == 1


@pytest.mark.parametrize(("m", "n", "k"), [(4096, 14336, 4096), (8192, 4096, 4096), (4096, 28672, 8192)])
def test_a_gated_layer_is_one_kernel_at_any_large_size(m, n, k):
    args = (meta(*shape, dtype=BF16) for shape in ((m, k), (n, k), (n, k)))
    [kernel] = explain(gated, (*args, None, None, None), options={"claim": "all"}).kernels
    assert "cp.async.bulk.tensor" in kernel.assembly


@pytest.mark.parametrize(("target", "rows"), [("h100", 16), ("a100", 4096), ("rtx5090", 4096)])
def test_others_stay_on_pointers(target, rows):
    args = meta(rows, 4096, dtype=BF16), meta(4096, 4096, dtype=BF16)
    [kernel] = explain(F.linear, args, target=target, options={"claim": "all"}).kernels
    assert "cp.async.bulk" not in kernel.assembly
