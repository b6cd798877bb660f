"""The check of a binary's wgmmas, and the safe forms that it leads to."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import triton
from triton.backends.nvidia import compiler as nvidia

from inductor_ext import explain
from inductor_ext.codegen import pipeline
from inductor_ext.codegen.strategies import POINTERS
from inductor_ext.emit.source import Parameter, Source
from inductor_ext.runtime import hazards
from inductor_ext.runtime.resources import read_resources
from inductor_ext.runtime.toolchain import compile_source
from schedules.target import target_named
from tests.support.harness import BF16, DEVICE, OPTIONS, check, compiled, meta, pointers_with, randn, weight

pytestmark = pytest.mark.core

AWAIT = 'acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], tl.float32, True, 1)'
SQUARES = "squares += tl.sum(a.to(tl.float32) * a.to(tl.float32), 1)"


def fault_of(operand, *lines):
    text = f"""import triton
import triton.language as tl

@triton.jit
def probe(x, w, y):
    i, r = tl.arange(0, 128), tl.arange(0, 64)
    acc, squares = tl.zeros([128, 128], tl.float32), tl.full([128], 1, tl.float32)
    for k in range(0, 4096, 64):
        a = tl.load(x + i[:, None] * 4096 + k + r[None, :])
        acc = tl.dot({operand}, tl.load(w + i[None, :] * 4096 + k + r[:, None]), acc)
        {"; ".join(lines)}
    tl.store(y + i[:, None] * 128 + i[None, :], acc * squares[:, None])
"""
    parameters = tuple(Parameter(name, "*fp16", aligned=True) for name in "xwy")
    source = Source("probe", text, "triton", parameters, grid=1, warps=8, stages=3, contracts=True)
    return read_resources(compile_source(source, target_named("h100").chip)).fault


def test_a_tile_that_is_refilled_under_a_wgmma_is_found():
    assert fault_of("a", SQUARES) == hazards.REFILLS_A_STAGE


@pytest.mark.parametrize(("operand", "lines"), [("a", []), ("a * a", [AWAIT]), ("a", [SQUARES, AWAIT])])
def test_safe_forms_pass(operand, lines):
    assert fault_of(operand, *lines) is None


def test_a_computed_operand_without_a_wait_is_rejected():
    """ptxas 13.3 and later keep the registers apart by themselves, so there the binary is sound."""
    mended = tuple(map(int, nvidia.get_ptxas(90).version.split("."))) >= (13, 3)
    assert fault_of("a * a") == (None if mended else hazards.OVERWRITES_REGISTERS)


def listing(*lines):
    return "\n".join(x if x.endswith(":") else f"  /*{16 * i:04x}*/  {x} ;" for i, x in enumerate(lines))


WGMMA = "HGMMA.64x128x16.F32 R24, R88, gdesc[UR4], R24, gsb0"
TWO_IN_PTX = "wgmma.mma_async; wgmma.mma_async; wgmma.wait_group.sync.aligned 0;"


@pytest.mark.parametrize(
    ("write", "pending", "fault"),
    [
        ("HMUL2 R90, R4, R4", 1, hazards.OVERWRITES_REGISTERS),
        ("@P1 LDSM.16.M88.4 R88, [R3]", 1, hazards.OVERWRITES_REGISTERS),
        ("SHFL.BFLY PT, R91, R2, 0x1, 0x1f", 1, hazards.OVERWRITES_REGISTERS),
        ("HMUL2 R92, R88, R88", 1, None),
        ("STS [R3], R88", 1, None),
        ("HMUL2 R90, R4, R4", 0, None),
    ],
)
def test_a_write_is_followed_round_the_loop(write, pending, fault):
    wait = f"WARPGROUP.DEPBAR.LE gsb0, 0x{pending}"
    sass = listing(".L_x_0:", write, WGMMA, wait, "@!P0 BRA `(.L_x_0)", "EXIT")
    assert hazards.fault_in_sass(sass, "") == fault


def test_serialised_wgmmas_are_found():
    wait = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    assert hazards.fault_in_sass(listing(WGMMA, wait, WGMMA, wait, "EXIT"), TWO_IN_PTX) == hazards.SERIALISED
    assert hazards.fault_in_sass(listing(WGMMA, WGMMA, wait, "EXIT"), TWO_IN_PTX) is None


def activated(x, w):
    return F.linear(x.tanh(), w).relu()


@pytest.mark.parametrize("foreseen", [True, False])
def test_a_computed_operand_is_built_in_the_safe_form(foreseen):
    """If the planner does not foresee the fault, the binary shows it."""
    with pointers_with(describe=lambda *args: replace(POINTERS.describe(*args), awaited=foreseen)):
        [kernel] = explain(activated, (meta(1024, 768), meta(768, 768)), options=OPTIONS).kernels
    assert "wgmma.mma_async" in kernel.assembly
    assert read_resources(compile_source(kernel._launch[0], target_named("h100").chip)).fault is None
    assert kernel.schedule.awaited or not foreseen


@pytest.mark.numerical
@pytest.mark.usefixtures("uncached")
def test_the_safe_form_gives_the_same_values():
    with pointers_with(candidates=lambda *args: [x for x in POINTERS.candidates(*args) if x.awaited][:1]):
        [spec] = check(activated, randn(128, 256, dtype=BF16), weight(256, 128, BF16).t())
    assert "tanh" in spec.name


def written_at(cache, at, x, w):
    cache.index_copy_(0, at, (x @ w).tanh())


@pytest.mark.parametrize("gluon", [False, True])
def test_an_index_is_checked_without_the_call_that_would_serialise_wgmma(gluon):
    args = meta(2048, 1024), meta(1024, dtype=torch.int64), meta(1024, 1024), meta(1024, 1024)
    [kernel] = explain(written_at, args, options=OPTIONS | {"gluon": gluon}).kernels
    assert "wgmma.mma_async" in kernel.assembly
    assert "trap" in kernel.assembly
    assert not kernel.schedule.awaited


@pytest.mark.skipif(DEVICE != "cpu", reason="a trap on a GPU ends the process's use of it")
def test_such_a_kernel_stops_at_an_index_past_the_end():
    args = randn(70, 64), torch.arange(64) + 7, randn(64, 64), weight(64, 64)
    with pytest.raises(RuntimeError, match="index out of bounds"):
        compiled(written_at, gluon=True)(*args)


def test_the_sanitisers_calls_do_not_get_a_kernel_declined():
    pipeline._resources.cache_clear()
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.instrumentation_mode = "consan"
        report = explain(torch.mm, (meta(64, 136), meta(136, 72)), options={"gluon": True, "claim": "all"})
    pipeline._resources.cache_clear()
    [kernel] = report.kernels
    assert kernel.language == "gluon"
    assert "__assertfail" in kernel.assembly
