"""Hopper's persistent matmul: its values, and the instructions that it compiles to."""

import functools
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext import explain
from inductor_ext.codegen.strategies import RING
from inductor_ext.dry_run.tracing import trace
from schedules import Matmul, predict_us
from schedules.target import target_named
from tests.support.forms import FORMS, form_inputs, qkv
from tests.support.harness import BF16, DEVICE, F32, OPTIONS, check, compiled, languages, meta, randn, weight

GLUON = OPTIONS | {"gluon": True}
H100 = target_named("h100")
on_hopper = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90"
)


def layer(x, w, b, skip):
    return F.gelu(F.linear(x, w, b)) + skip


def layer_inputs(m, n, k):
    return randn(m, k), weight(k, n).t().contiguous(), randn(n), randn(m, n)


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE)


CASES = {
    "ragged on every side": lambda: (layer, *layer_inputs(200, 264, 136)),
    "one row": lambda: (layer, *layer_inputs(1, 40, 64)),
    "an output that TMA cannot store": lambda: (layer, *layer_inputs(70, 23, 64)),
    "more tiles than programs": lambda: (lambda x, w: x @ w, randn(17_100, 72), weight(72, 8)),
    "both transposed": lambda: (lambda x, w: x.t() @ w, randn(96, 72, dtype=BF16), weight(96, 80, BF16)),
    "batched": lambda: (lambda a, b: (a @ b.mT).tanh(), randn(3, 70, 40), randn(3, 88, 40, std=0.1)),
    "one operand for the batch": lambda: (
        lambda a, b: a.expand(3, -1, -1) @ b,
        randn(1, 70, 40),
        randn(3, 40, 8),
    ),
    "slices": lambda: (lambda x, w: x[3:, 8:72] @ w[:, 16:], randn(80, 80), weight(64, 96)),
    "outputs of three kinds": lambda: (
        lambda x, w: ((y := x @ w).float().exp(), y.t().contiguous(), y[:, 8:].neg()),
        randn(80, 64),
        weight(64, 96),
    ),
    "int8": lambda: (lambda a, b: torch._int_mm(a, b.t()) + 1, int8(80, 160), int8(72, 160)),
}


@on_hopper
@pytest.mark.numerical
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.core] * (name in ("batched", "slices"))) for name in CASES]
)
def test_matches_eager(name):
    with languages() as seen:
        check(*CASES[name](), gluon=True)
    assert seen == ["gluon"]


@on_hopper
@pytest.mark.numerical
def test_one_graph_serves_every_size_and_falls_back_where_tma_cannot_go():
    with languages() as seen:
        for shape in ((70, 64, 64), (300, 136, 200), (9, 24, 27)):
            check(layer, *layer_inputs(*shape), dynamic=True, gluon=True)
    assert seen == ["gluon", "gluon", "triton"]


@on_hopper
@pytest.mark.numerical
def test_pruning_removes_barriers_and_changes_no_bit():
    args, results, counts = layer_inputs(1000, 1000, 1000), [], []
    for barriers in ("pessimistic", "pruned"):
        with languages() as seen:
            results.append(compiled(layer, gluon=True, barriers=barriers)(*args))
        assert seen == ["gluon"]
        counts += [
            kernel.barriers for kernel in explain(layer, args, options=GLUON | {"barriers": barriers}).kernels
        ]
    (inserted, kept), (also_inserted, fewer) = counts
    assert 0 < fewer < inserted == kept == also_inserted
    assert torch.equal(*results)


@pytest.mark.core
@pytest.mark.parametrize("shape", [(8192, 8192, 2048), (1000, 1000, 1000)], ids=str)
def test_compiles_to_the_intended_instructions(shape):
    m, n, k = shape
    [kernel] = explain(layer, (meta(m, k), meta(n, k), meta(n), meta(m, n)), options=GLUON).kernels
    for instruction in ("cp.async.bulk.tensor", "wgmma.mma_async", "mbarrier.try_wait.parity", "setmaxnreg"):
        assert instruction in kernel.assembly
    assert kernel.shared_bytes <= target_named("h100").chip.shared_bytes_per_block
    assert kernel.spill_bytes == 0
    assert kernel.grid[0] <= 132

    # The block barriers that were pruned because Triton inserts them.
    order = (
        r"bar(?:rier)?\.sync|wgmma.wait_group|mbarrier.arrive(?!.expect)|bulk.wait_group|stmatrix|fence.proxy"
    )
    order = " ".join(re.findall(rf"{order}|bulk.tensor\S*bulk_group", kernel.assembly))
    assert not re.search(
        "wgmma.wait_group mbarrier.arrive|bulk.wait_group stmatrix|fence.proxy bulk.tensor", order
    )
    assert re.search(r"wait_group bar\S+ mbarrier.arrive", order)
    assert re.search(r"stmatrix fence.proxy bar\S+ bulk.tensor", order)


@pytest.mark.parametrize(
    ("target", "dtype", "precision", "language"),
    [("h100", F32, "high", "gluon"), ("h100", F32, "highest", "triton"), ("a100", BF16, "highest", "triton")],
)
def test_where_it_applies(target, dtype, precision, language):
    torch.set_float32_matmul_precision(precision)
    try:
        report = explain(F.linear, [meta(512, 512, dtype=dtype) for _ in "xw"], target=target, options=GLUON)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [kernel.language for kernel in report.kernels] == [language]


def test_it_is_not_chosen_unasked():
    [kernel] = explain(F.linear, (meta(4096, 4096), meta(4096, 4096)), options=OPTIONS).kernels
    assert kernel.language == "triton"


def test_the_ring_is_priced_under_its_own_speed_limit(monkeypatch):
    h100, options = target_named("h100"), {"gluon": True, "claim": "all"}
    slow_ring = replace(h100, rates=replace(h100.rates, ring_speed_share=0.25))
    monkeypatch.setattr("inductor_ext.region.op.target_for", lambda chip: slow_ring)
    [kernel] = explain(F.linear, (meta(2048, 2048), meta(2048, 2048)), options=options).kernels
    library_us = predict_us(Matmul(2048, 2048, 2048, b_strides=(1, 2048)), None, h100)
    assert kernel.language == "gluon"
    assert kernel.predicted_us == pytest.approx(4 * library_us, rel=0.02)


@on_hopper
@pytest.mark.numerical
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.sampled
def test_fused_forms_run_on_the_ring(name):
    args = form_inputs(functools.partial(randn, std=0.25), 150, 256, 64)
    with languages() as seen:
        check(FORMS[name], *args, kinds=["matmul"] * (1 + (name == "a norm between two")), gluon=True)
    assert set(seen) == {"gluon"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.core] * (x in ("siblings with rotary", "a norm between two")))
        for x in FORMS
    ],
)
@pytest.mark.sampled
def test_fused_forms_fit_and_are_synchronised(name):
    kernels = explain(FORMS[name], form_inputs(meta, 4096, 2048, 128), options=GLUON).kernels
    assert kernels
    for kernel in (kernel for kernel in kernels if kernel.kind == "matmul"):
        assert "persistent TMA" in str(kernel.schedule)
        assert kernel.spill_bytes == 0
        inductor_ext.check(kernel)


def test_the_ring_tries_another_tile_when_ptxas_serialises_the_first():
    args = meta(128, 4096), meta(11008, 4096), meta(11008, 4096)
    [kernel] = explain(FORMS["gated"], args, options=GLUON).kernels
    assert kernel.language == "gluon"


@pytest.mark.parametrize(("head", "language"), [(4, "triton"), (8, "triton"), (16, "gluon")])
def test_rotary_partners_in_other_threads_are_left_to_triton(head, language):
    [kernel] = explain(FORMS["rotary"], form_inputs(meta, 131, 64, head), options=GLUON).kernels
    assert kernel.language == language


def test_check_reaches_every_branch():
    [kernel] = explain(qkv, form_inputs(meta, 4096, 2048, 128), options=GLUON).kernels
    waits = [found.span() for found in re.finditer(r"tma\.store_wait\(\d+\)", kernel.source)][:-1]
    branches = [found.start() for found in re.finditer(r"if taken", kernel.source[: waits[-1][0]])]
    assert len(branches) == 3
    for start in branches:
        broken = kernel.source[:start] + kernel.source[start:].replace("fence_async_shared()", "pass", 1)
        with pytest.raises(inductor_ext.SyncError, match="fence"):
            inductor_ext.check(kernel, broken)


OBSTACLES = {
    "an operand is computed": lambda x, w: x.tanh() @ w,
    "an operand is not a box": lambda x, w: x[:, ::2] @ w[::2],
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_supports_names_what_it_cannot_take(obstacle):
    spec = trace(OBSTACLES[obstacle], (meta(32, 64), meta(64, 64)), {}, H100, GLUON).launches[0].spec
    assert obstacle in (RING.refusal(spec.region, False) or RING.refusal_on(spec.region, (), H100))
    assert spec.strategy == "pointers"
