"""Kernels that start before the one ahead of them has ended."""

import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch.nn.functional as F

import inductor_ext
from inductor_ext import explain
from inductor_ext.codegen import pipeline
from inductor_ext.runtime.hazards import RUNS_AHEAD
from inductor_ext.runtime.resources import read_resources
from inductor_ext.runtime.toolchain import compile_source, cubin_of, sass_of
from schedules.chain import gains_from_dependent_launch
from schedules.target import target_named
from tests.ir.test_tma import gated, projection, query_and_key
from tests.support.by_hand import H100
from tests.support.forms import form_inputs
from tests.support.harness import meta

ALL = {"claim": "all"}
WAIT = "    tl.extra.cuda.gdc_wait()\n"


def before_the_wait(kernel):
    return kernel.assembly[: kernel.assembly.index("griddepcontrol.wait")]


@pytest.mark.core
@pytest.mark.parametrize("target", ["h100", "b200"])
@pytest.mark.parametrize("fn", [gated, query_and_key, projection])
def test_at_two_rows_all_wait_and_the_matmul_prefetches(fn, target):
    matmul, *rest = explain(fn, form_inputs(meta, 2, 4096, 128), target=target, options=ALL).kernels
    assert (matmul.kind, [kernel.kind for kernel in rest]) in (("matmul", []), ("matmul", ["reduction"]))
    assert "prefetch.global.L2" in before_the_wait(matmul)
    for kernel in (matmul, *rest):
        assert not re.search(r"(ld|st)\.global|cp\.async", before_the_wait(kernel))
        assert "griddepcontrol.launch_dependents" in kernel.assembly


@pytest.mark.core
def test_the_gluon_reduction_waits_too():
    [kernel] = explain(lambda x: x.softmax(-1), (meta(256, 4096),), options={"gluon": True}).kernels
    assert kernel.language == "gluon"
    assert "ld.global" not in before_the_wait(kernel)


@pytest.mark.parametrize(
    ("rows", "target", "options"),
    [(16, "h100", {"dependent_launch": False}), (16, "a100", {}), (16, "mi300x", {}), (1 << 18, "h100", {})],
    ids=["turned off", "before sm_90", "AMD", "too long to gain"],
)
def test_others_are_launched_plainly(rows, target, options):
    [kernel] = explain(lambda x: x.softmax(-1), (meta(rows, 1024),), target=target, options=options).kernels
    assert "gdc_wait" not in kernel.source
    assert not kernel._launch[0].dependent


def without_its_wait(text):
    return text.replace(WAIT, "")


def waiting_in_the_loop(text):
    """Before Triton 3.9, its pipeliner starts the first loads above it."""
    return re.sub(r"(    for .*:\n)", rf"\1    {WAIT}", without_its_wait(text))


def waiting_after_the_loop(text):
    return re.sub(r"(.*tl\.store)", rf"{WAIT}\1", without_its_wait(text))


def waiting_in_one_block(text):
    return text.replace(WAIT, f"    if block == 1:\n    {WAIT}")


@pytest.mark.core
@pytest.mark.parametrize(
    "edit", [without_its_wait, waiting_in_the_loop, waiting_after_the_loop, waiting_in_one_block]
)
def test_the_check_rejects_a_load_above_the_wait(edit):
    [kernel] = explain(F.linear, (meta(4, 1024), meta(1024, 1024)), options=ALL).kernels
    source, _ = kernel._launch
    assert read_resources(compile_source(source, H100.chip)).fault is None
    edited = read_resources(compile_source(replace(source, text=edit(source.text)), H100.chip))
    if edit is waiting_in_the_loop:
        assert edited.fault == (RUNS_AHEAD if "cp.async" in before_the_wait(edited) else None)
    else:
        assert edited.fault == RUNS_AHEAD
        with pytest.raises(inductor_ext.SyncError, match="does not wait for the kernel before"):
            inductor_ext.check(kernel, edit(kernel.source))


@pytest.mark.core
def test_the_sass_is_cached_and_a_damaged_copy_is_replaced():
    [kernel] = explain(lambda x: x.sum(-1), (meta(24, 528),)).kernels
    compiled = compile_source(kernel._launch[0], H100.chip)
    with mock.patch("subprocess.run", side_effect=AssertionError):
        sass = sass_of(compiled)
    [saved] = Path(cubin_of(compiled)).parent.glob("*.sass.z")
    saved.write_bytes(b"")
    assert "ACQBULK" in sass
    assert sass_of(compiled) == sass


def test_a_binary_that_runs_ahead_is_built_again_as_a_plain_launch():
    pipeline._resources.cache_clear()
    with mock.patch("inductor_ext.runtime.hazards.runs_ahead", return_value=True):
        [kernel] = explain(lambda x: x.sum(-1), (meta(24, 520),)).kernels
    pipeline._resources.cache_clear()
    assert "gdc_wait" not in kernel.source


@pytest.mark.core
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (F.linear, [(512, 512), (1024, 512)]),
        (F.linear, [(4096, 512), (4096, 512)]),
        (lambda x, w, v: F.silu(F.linear(x, w)) * F.linear(x, v), [(512, 512), (1024, 512), (1024, 512)]),
    ],
    ids=["pointers", "tma", "gated"],
)
def test_no_kernel_takes_tensor_memory_ahead_of_its_wait(fn, shapes):
    [kernel] = explain(fn, [meta(*shape) for shape in shapes], target="b200", options=ALL).kernels
    assert gains_from_dependent_launch(kernel.predicted_us, target_named("b200"))
    assert "tcgen05.alloc" in kernel.assembly
    assert not kernel._launch[0].dependent
