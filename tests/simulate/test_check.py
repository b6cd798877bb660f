"""`check` passes what we emit, and catches each way of breaking its synchronisation."""

import functools
import re

import pytest
import torch.nn.functional as F

from inductor_ext import SyncError, check, explain
from tests.support.harness import meta

GLUON = {"claim": "all", "gluon": True}
SYNCHRONISES = r"mbarrier\.(wait|arrive|expect)|warpgroup_mma_wait\(|store_wait|fence_async_shared\("


def two_outputs(x, w, b):
    y = x @ w + b
    return y, y.relu()


@functools.cache
def matmul(m=2048, n=2048, k=1000, fn=two_outputs, **options):
    [kernel] = explain(fn, (meta(m, k), meta(k, n), meta(n)), options=GLUON | options).kernels
    assert kernel.language == "gluon"
    return kernel


def lines_matching(kernel, pattern):
    lines = kernel.source.splitlines()
    return [i for i, line in enumerate(lines) if line.startswith(" ") and re.search(pattern, line)]


def edited(kernel, position, edit):
    lines = kernel.source.splitlines()
    changed = edit(lines[position])
    assert changed != lines[position]
    return "\n".join([*lines[:position], changed, *lines[position + 1 :]])


def removed(line):
    return re.match(" *", line)[0] + "pass"


@pytest.mark.parametrize(
    "shape", [pytest.param((2048, 2048, 1000), marks=pytest.mark.core), (100, 72, 64)], ids=str
)
def test_every_wait_arrival_expectation_and_fence_is_needed(shape):
    kernel = matmul(*shape)
    check(kernel)
    positions = lines_matching(kernel, SYNCHRONISES)
    assert len(positions) >= 12
    for position in positions:
        with pytest.raises(SyncError, match=r"line \d+"):
            check(kernel, edited(kernel, position, removed))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"(?<=_wait\()\d+", lambda found: str(int(found[0]) + 1), "does not wait|without waiting|in flight"),
        (r"(mbarrier.wait\(.*phase)\)", r"\1 ^ 1)", "deadlock|before anything|does not wait|arrives on"),
        (r"(mbarrier.wait\(.*, )\w+\)", r"\g<1>0)", "deadlock|does not wait"),
        (r"(mbarrier.wait\(.*phase)\)", r"\1 + 2)", "a phase is 0 or 1"),
        (r"(expect\(.*, \d+)", r"\1 + 16", "16 bytes fewer than the byte count"),
        (r"(expect\(.*, \d+)", r"\1 - 16", "16 bytes more than the byte count"),
        (r"(expect\(.*, \d+)", r"\1 // 2", "byte count|does not wait"),
        (r"(mbarrier.arrive\(.*\))(, pred=\w+)?\)", r"\1, pred=False)", "deadlock"),
        (r", pred=\w+", "", "does not wait"),
        (r"count=1", "count=2", "deadlock"),
        (r"mbarrier.init.*", "pass", "no mbarrier.init"),
        (r"(for done in .*)", r"\1\n        phase = gl.full([], 0, gl.int32)", "deadlock|does not wait"),
    ],
)
def test_weakening_any_one_is_caught(pattern, replacement, message):
    kernel = matmul()
    positions = lines_matching(kernel, pattern)
    assert positions
    for position in positions:
        with pytest.raises(SyncError, match=message):
            check(kernel, edited(kernel, position, functools.partial(re.sub, pattern, replacement)))


@pytest.mark.parametrize("reset", ["phase = phase * 0", "slot, phase = slot * 0, phase * 0"])
@pytest.mark.parametrize("k", [64, 256, 512])
def test_both_sides_starting_over_at_each_tile_is_caught(k, reset):
    kernel = matmul(128, 128, k)
    source, count = re.subn(r"(for done in .*)", rf"\1\n        {reset}", kernel.source)
    assert count == 2
    with pytest.raises(SyncError):
        check(kernel, source)


@pytest.mark.core
def test_a_race_names_both_lines():
    kernel = matmul()
    [wait] = lines_matching(kernel, r"mbarrier.wait\(empty")
    load, mma = (
        lines_matching(kernel, pattern)[0] + 1 for pattern in (r"tma\.\w+\(a_desc", r"warpgroup_mma\(")
    )
    source = edited(
        kernel, lines_matching(kernel, r"warpgroup_mma_wait\(1")[0], lambda x: x.replace("(1", "(2")
    )
    with pytest.raises(SyncError, match=rf"TMA load at line {load} .* MMA at line {mma} .* line {wait + 1} "):
        check(kernel, source)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"(?<=_wait\()\d+", "0"),
        (r"( +)(mbarrier.wait.*|fence_async_shared\(\))", r"\1\2\n\1\2"),
        (r"( +)(tma.store_wait.*)", r"\1\2  # a comment\n\1fence_async_shared()"),
        (r"\bphase\b", "parity"),
        (r"(?s)( +mbarrier.expect[^\n]*\n)(.*b.index\(slot\)\)\n)", r"\2\1"),
    ],
)
def test_harmless_edits_pass(pattern, replacement):
    kernel = matmul()
    source = re.sub(pattern, replacement, kernel.source)
    assert source != kernel.source
    check(kernel, source)


@pytest.mark.parametrize(("k", "stages"), [(40, 2), (128, 2), (136, 3), (256, 4), (320, 5), (448, 6)])
def test_rings_of_every_depth_pass(k, stages):
    kernel = matmul(100, 72, k)
    assert kernel.schedule.tile.stages == stages
    check(kernel)


def test_a_pessimistic_kernel_passes():
    check(matmul(barriers="pessimistic"))


def residual_and_norm(x, skip):
    h = x + skip
    return h, F.rms_norm(h, h.shape[-1:])


@pytest.mark.parametrize("gluon", [pytest.param(False, marks=pytest.mark.core), True])
def test_reading_back_needs_the_derived_barrier(gluon):
    x = meta(1024, 100_000)
    [kernel] = explain(residual_and_norm, (x, x.clone()), options={"gluon": gluon}).kernels
    assert (kernel.language == "gluon", kernel.barriers[1]) == (gluon, 1)
    check(kernel)
    [barrier] = lines_matching(kernel, r"barrier\(\)")
    with pytest.raises(SyncError, match=r"no barrier lies between the store at line \d+ .* load at line \d+"):
        check(kernel, edited(kernel, barrier, removed))


def test_shared_memory_starts_poisoned():
    [kernel] = explain(lambda x: x.sum(-1), (meta(4096, 8192),), options=GLUON).kernels
    [store] = lines_matching(kernel, r"partials.*\.store")
    with pytest.raises(SyncError, match=r"reads partials\[0\] before anything has written it"):
        check(kernel, edited(kernel, store, removed))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"one of explain\(...\).kernels, not a str"):
        check(matmul().source)
    with pytest.raises(ValueError, match="does not define matmul"):
        check(matmul(), "")
