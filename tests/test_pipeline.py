"""Kernels compile within each target's limits, and the binary has the last word."""

import contextlib
import itertools
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.codegen import pipeline
from inductor_ext.errors import BuildError
from schedules.matmul import MatmulSchedule, Tile
from schedules.target import target_named
from tests.support.forms import TARGETS_WITHOUT_FORM_TESTS
from tests.support.harness import F32, meta, pointers_with

ALL = {"claim": "all"}
SHAPES = [(4096, 4096, 4096), (2048, 50257, 768), (1000, 1000, 1000), (2047, 3073, 4095), (16, 4096, 4096)]


def layer(x, w, b, residual):
    return F.gelu(F.linear(x, w, b)) + residual


def explain_layer(m, n, k, target="h100", dtype=torch.float16):
    args = [meta(*shape, dtype=dtype) for shape in ((m, k), (n, k), (n,), (m, n))]
    return explain(layer, args, target=target, options=ALL)


@pytest.mark.parametrize(
    ("target", "shape"),
    [
        *(pytest.param("h100", shape, marks=pytest.mark.core) for shape in SHAPES),
        *itertools.product(TARGETS_WITHOUT_FORM_TESTS, SHAPES),
        *itertools.product(("a100", "b200"), [(2048, 50257, 768)]),  # No form has an odd weight like this.
    ],
    ids=str,
)
@pytest.mark.sampled
def test_a_fused_layer_fits(target, shape):
    report = explain_layer(*shape, target)
    # A product that is split along K has its epilogue in a second launch.
    [kernel], last = (each for each in report.kernels if each.kind == "matmul"), report.kernels[-1]
    assert not report.declined
    assert all(
        each.shared_bytes <= target_named(target).chip.shared_bytes_per_block for each in report.kernels
    )
    assert all(each.spill_bytes == 0 for each in report.kernels)
    assert "erf" in last.source
    assert ("in3" if last is kernel else "in2") in last.source
    assert re.search("mma|v_mfma", kernel.assembly)
    if target == "h100" and shape != SHAPES[-1]:
        assert "wgmma.mma_async" in kernel.assembly
        assert re.search(r"cp\.async\.cg.*0x10|cp\.async\.bulk\.tensor", kernel.assembly)
    if target == "h100" and shape == SHAPES[0]:
        assert min(kernel.schedule.tile.block_m, kernel.schedule.tile.block_n) >= 128


def test_float32_without_tf32_compiles_to_fma():
    [kernel] = explain_layer(2048, 2048, 1024, dtype=F32).kernels
    assert "fma.rn.f32" in kernel.assembly
    assert "mma" not in kernel.assembly.replace("matmul", "")
    assert kernel.spill_bytes == 0


@pytest.fixture
def deducing():
    """Replaces the planner's choice, as if its estimate had been wrong."""

    def use(tile):
        stack.enter_context(pointers_with(candidates=lambda problem, target: [MatmulSchedule(tile, "wgmma")]))

    pipeline._resources.cache_clear()
    with contextlib.ExitStack() as stack:
        yield use
    pipeline._resources.cache_clear()


@pytest.mark.core
def test_a_binary_over_the_shared_limit_is_shrunk(deducing):
    deducing(Tile(128, 128, 128, 5, 8))
    [kernel] = explain_layer(2048, 2048, 2048).kernels
    assert kernel.schedule.tile == Tile(128, 128, 128, 3, 8)
    assert kernel.shared_bytes <= target_named("h100").chip.shared_bytes_per_block


def test_a_binary_that_spills_is_shrunk(deducing):
    deducing(Tile(128, 256, 32, 3, 4))
    [kernel] = explain_layer(2048, 2048, 2048).kernels
    assert kernel.schedule.tile.warps == 8
    assert kernel.spill_bytes == 0


def test_a_library_functions_stack_is_not_a_spill():
    [kernel] = explain(lambda x, w: (x @ w).sin(), (meta(1024, 1024), meta(1024, 1024)), options=ALL).kernels
    assert kernel.spill_bytes == 0
    assert kernel.schedule.tile.block_m >= 64


def test_when_no_binary_fits_the_error_says_why(deducing):
    deducing(Tile(16, 16, 16, 1, 4))
    read = pipeline.read_resources
    with (
        mock.patch.object(
            pipeline, "read_resources", lambda binary: replace(read(binary), shared_bytes=1 << 20)
        ),
        pytest.raises(
            Exception, match="needs 1048576 bytes of shared memory, and h100 allows 232448"
        ) as caught,
    ):
        explain_layer(64, 64, 64)
    assert isinstance(caught.value.inner_exception, BuildError)
