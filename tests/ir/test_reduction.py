"""The instructions that reductions compile to."""

import re

import pytest
import torch
import torch.nn.functional as F
import triton

from inductor_ext import explain
from inductor_ext.transforms.nest import nest_of
from inductor_ext.transforms.rows import rows_of
from schedules.target import target_named
from tests.support.forms import TARGETS_WITHOUT_FORM_TESTS
from tests.support.harness import assert_accurate, check, compiled, in_float64, launches, meta, randn


def softmax(x):
    return x.softmax(-1)


def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


def kernel_of(fn, rows, columns, dtype=torch.float16, target="h100"):
    vectors = [meta(columns), meta(columns)] if fn is layer_norm else []
    [kernel] = explain(fn, (meta(rows, columns, dtype=dtype), *vectors), target=target).kernels
    return kernel


def barriers(kernel):
    return len(re.findall(r"\bbar(?:rier)?(?:\.cta)?\.sync", kernel.assembly))


def all_loads_are_128_bit(kernel):
    loads = re.findall(r"ld\.global\S*", kernel.assembly)
    return bool(loads) and all(re.search(r"v4\.b32|v2\.b64", load) for load in loads)


def exponentials_per_element(kernel):
    schedule = kernel.schedule
    elements = schedule.rows_per_block * schedule.block_columns * schedule.slices
    return kernel.assembly.count("ex2.approx") / (elements / (32 * schedule.warps))


@pytest.mark.core
@pytest.mark.parametrize("fn", [softmax, layer_norm])
def test_a_row_on_chip(fn):
    kernel = kernel_of(fn, 4096, 8192)
    before, _, after = kernel.assembly.partition("ld.shared")
    assert not kernel.schedule.streamed
    assert all_loads_are_128_bit(kernel)
    assert "shfl.sync" in before.partition("st.shared")[0]
    assert "shfl.sync" in after.partition("st.shared")[0]
    assert barriers(kernel) <= 5
    assert exponentials_per_element(kernel) <= 1.5
    assert kernel.spill_bytes == 0


@pytest.mark.core
@pytest.mark.parametrize(
    ("fn", "columns"),
    [(softmax, 64), (layer_norm, 768), (lambda x: x.sum(-1), 64), (lambda x: x.argmax(-1), 1024)],
)
def test_short_rows_need_no_barrier(fn, columns):
    kernel = kernel_of(fn, 65536, columns)
    assert (kernel.schedule.warps_per_row, barriers(kernel), kernel.shared_bytes) == (1, 0, 0)
    assert all_loads_are_128_bit(kernel)


@pytest.mark.core
@pytest.mark.parametrize("fn", [softmax, layer_norm, lambda x: (x / 0.7).softmax(-1)])
def test_a_long_row_is_read_twice_and_its_threads_meet_once(fn):
    kernel = kernel_of(fn, 2048, 262144)
    assert kernel.source.count("    for ") == 2
    assert all_loads_are_128_bit(kernel)
    assert barriers(kernel) <= (2 if fn is not layer_norm else 4)
    assert kernel.spill_bytes == 0


def test_a_costly_combiner_merges_partial_results_only():
    kernel = kernel_of(lambda x: x.logsumexp(-1), 2048, 262144)
    in_loop = re.search(r"(?s)(\$L__BB\d+_\d+):.*bra(?:\.uni)? \s*\1;", kernel.assembly)[0]
    schedule = kernel.schedule
    assert "shfl" not in in_loop
    assert 1 <= in_loop.count("ex2.approx") / (schedule.block_columns / (32 * schedule.warps)) <= 1.2


def test_independent_statistics_share_a_trip_through_shared_memory():
    together = kernel_of(lambda x: (x.sum(-1), x.amax(-1), (x * x).sum(-1)), 4096, 8192)
    assert together.source.count("tl.reduce(") == 1
    assert barriers(together) <= 3  # Apart they take five or more.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool], ids=str)
def test_narrow_types_load_packed(dtype):
    assert all_loads_are_128_bit(kernel_of(lambda x: x.sum(-1), 4096, 8192, dtype))


def norm_step(x, w, b):
    y = layer_norm(x, w, b)
    return torch.autograd.grad(y, (x, w, b), y.detach())


@pytest.mark.parametrize("target", TARGETS_WITHOUT_FORM_TESTS)
@pytest.mark.sampled
def test_the_other_targets_compile(target):
    def fn(short, on_chip, long, few, *norm):
        return [softmax(x) for x in (short, on_chip, long, few)], on_chip.t().argmax(-1), norm_step(*norm)

    rows = [meta(*shape) for shape in ((9000, 100), (4096, 8192), (2048, 100_000), (2, 1 << 20))]
    norm = [meta(*shape).requires_grad_() for shape in ((4096, 4096), (4096,), (4096,))]
    report = explain(fn, (*rows, *norm), target=target)
    assert not report.declined
    assert len(report.kernels) >= 9
    for kernel in report.kernels:
        assert kernel.shared_bytes <= target_named(target).chip.shared_bytes_per_block
        assert kernel.spill_bytes == 0


ODD_ROWS = {
    "softmax": lambda x: x.softmax(-1),
    "variance": lambda x: torch.var_mean(x + 3, -1),
    "argmax": lambda x: x.argmax(-1),
    "two tensors, stored and read back": lambda x: (
        h := x + x.flip(0),
        h / h.float().abs().sum(-1, keepdim=True).to(h.dtype),
    ),
    "a slice": lambda x: x[:, 3:].amax(-1),
}


@pytest.mark.numerical
@pytest.mark.parametrize("columns", [2049, 4099, 50_257])
@pytest.mark.parametrize("name", ODD_ROWS)
def test_rows_of_odd_length(name, columns):
    """Nine rows start at every place within a vector. Their extremes lie in the head or in the tail."""
    x = randn(9, columns)
    x[::2, 0], x[1::2, -1] = 7, 6
    with launches() as seen:
        got = compiled(ODD_ROWS[name])(x)
    assert seen
    assert_accurate(got, ODD_ROWS[name](x), in_float64(ODD_ROWS[name], (x,)))


@pytest.mark.core
@pytest.mark.parametrize("shape", [(4096, 50_257), (4096, 4097), (4, 50_257)], ids=str)
def test_rows_of_odd_length_are_moved_in_vectors_between_a_head_and_a_tail(shape):
    kernel = explain(lambda x: x.softmax(-1), (meta(*shape),)).kernels[-1]
    for verb in ("ld", "st"):
        assert re.search(rf"{verb}\.global\S*\.v4\.b32", kernel.assembly)
        # Triton 3.6 loads the head and the tail once for each of two layouts.
        twice = verb == "ld" and triton.__version__.startswith("3.6")
        assert len(re.findall(rf"{verb}\.global\S*\.b16", kernel.assembly)) in (1, 1 + twice)


def test_a_row_that_is_read_twice_stays_in_the_cache_until_the_second_time():
    [kernel] = explain(lambda x: x.softmax(-1), (meta(4096, 393_216, dtype=torch.float32),)).kernels
    assert re.findall(r"tl\.load.*evict_(\w+)", kernel.source) == ["last", "first"]


def test_a_regions_rows_follow_its_nest_when_that_leaves_the_cache():
    [spec] = check(lambda x: x.sum(-1), randn(5, 40), kinds=["reduction"])
    rows_of(spec.region)
    nest_of.cache_clear()
    assert rows_of(spec.region).passes == list(nest_of(spec.region)[0].loops)
