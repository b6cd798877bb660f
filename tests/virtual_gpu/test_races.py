"""Faults that only compiled code has, since they come from how Triton places tiles in threads and memory.

The virtual GPU raises on any race in a kernel of ours, whether or not it changed the result.
"""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.test_operators import realize

from inductor_ext.codegen import pipeline
from tests.support.harness import F16, F32, assert_accurate, randn
from tests.virtual_gpu import gpu

pytestmark = pytest.mark.virtual_gpu


def our_launches(fn, *shapes, dtype=F32, dynamic=False, **options):
    def build():
        return fn, [randn(*shape, dtype=dtype) for shape in shapes]

    ran = gpu.run(build, options={"claim": "all", **options}, dynamic=dynamic)
    assert_accurate(ran.result, ran.eager, ran.exact)
    ours = [launch for launch in ran.launches if launch.kind == "ours"]
    assert ours
    return ours


def residual(x, w, skip):
    return x @ w + realize(skip * 2)


OVERWRITING = {
    "one column": (residual, (700, 64), (64, 1), (700, 1)),
    "one row": (residual, (1, 64), (64, 24), (1, 24)),
    "the second stage of a split K": (residual, (5, 512), (512, 3), (5, 3)),
    "the peeled ends of odd rows": (lambda x: realize(x * 2).softmax(-1), (140, 4099)),
    "after attention": (
        lambda q, k, skip: F.scaled_dot_product_attention(q, k, k) + realize(skip * 2),
        *((1, 2, 1, 16), (1, 2, 40, 16), (1, 2, 1, 16)),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.core] * (name == "one column")) for name in OVERWRITING]
)
def test_no_warp_loads_what_another_has_overwritten(name):
    *_, launch = our_launches(*OVERWRITING[name], dtype=F16)
    assert set(launch.reads) & set(launch.writes), "no output took the buffer of an input"


def test_nor_where_a_dynamic_size_leaves_most_of_a_tile_empty():
    [launch] = our_launches(residual, (7, 16), (16, 1), (7, 1), dtype=F16, dynamic=True)
    assert set(launch.reads) & set(launch.writes)


def test_a_large_tile_is_overwritten_with_no_barrier():
    [launch] = our_launches(residual, (256, 64), (64, 256), (256, 256), dtype=F16)
    assert set(launch.reads) & set(launch.writes)
    spec = launch.spec
    assert pipeline.build(spec, pipeline.traced_variant(spec), spec.hints).barriers == (0, 0)


MERGED_ACROSS_WARPS = {
    "a streamed softmax": (lambda x: x.softmax(-1), (140, 70_000)),
    "a split logsumexp": (lambda x: x.logsumexp(-1), (1, 2**21)),
    "a split variance": (lambda x: torch.var_mean(x + 3, -1), (1, 2**21 + 8)),
    "a sum of products down the columns": (lambda x, y: (x * y).sum(0), (64, 16), (64, 16)),
    "a norm in an epilogue": (lambda x, w: F.normalize(x @ w), (2, 64), (64, 64)),
}


@pytest.mark.parametrize("name", MERGED_ACROSS_WARPS)
def test_lanes_agree_on_a_partial_result(name):
    our_launches(*MERGED_ACROSS_WARPS[name])


@pytest.mark.parametrize("fn", [lambda x: x.softmax(-1), lambda x: F.layer_norm(x, x.shape[1:])])
def test_lanes_agree_in_gluon(fn):
    [launch] = our_launches(fn, (140, 8000), gluon=True)
    assert launch.spec.strategy == "warps"


def adapted(x, w, low, up):
    return F.linear(x, w) + F.linear(low, up) * 2


@pytest.mark.virtual_gpu("b200")
@pytest.mark.parametrize(
    "fn",
    [adapted, lambda x, w, low, up: adapted(x, w, low, up).relu() + F.linear(low.flip(0), up)],
    ids=["one adapter", "two"],
)
def test_an_adapters_product_spares_the_accumulator_in_tensor_memory(fn):
    [launch] = our_launches(fn, (2048, 512), (4096, 512), (2048, 16), (4096, 16), dtype=F16)
    assert launch.spec.region.thin_dots
