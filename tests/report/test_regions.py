"""What the report reads off a region: its name, its operations and its bytes."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from inductor_ext.dry_run.tracing import trace
from inductor_ext.region.printer import print_region
from inductor_ext.report.work import Work, work_of
from inductor_ext.transforms.nest import print_nest
from schedules.target import target_named
from tests.support.harness import meta

X, W, ROW = meta(32, 64), meta(64, 128), meta(128)


def specs(fn, *args):
    with mock.patch("inductor_ext.codegen.pipeline.build_all", return_value={}):
        return [each.spec for each in trace(fn, args, {}, target_named("h100"), {"claim": "all"}).launches]


def halves_rotated(x, w, cos, sin):
    y = (x @ w).view(32, 2, 64)
    return y * cos + torch.cat([-y[..., 32:], y[..., :32]], -1) * sin


def pairs_rotated_into_a_cache(x, w, cos, sin, cache, positions):
    pairs = (x @ w).view(32, 2, 32, 2)
    even, odd = pairs[..., 0], pairs[..., 1]
    cache.index_copy_(
        0, positions, torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(2)
    )


def looked_up(table, tokens):
    return F.rms_norm(F.embedding(tokens, table), (128,))


@pytest.mark.parametrize(
    ("name", "fn", "args"),
    [
        ("matmul", torch.mm, (X, W)),
        ("matmul_mul", lambda x, w: x @ w * 2, (X, W)),
        ("matmul_bias_gelu", lambda x, w, b: F.gelu(x @ w + b), (X, W, ROW)),
        ("matmul_gelu", lambda x, w: F.gelu(x @ w, approximate="tanh"), (X, W)),
        ("matmul_residual", lambda x, w, y: x @ w + y, (X, W, meta(32, 128))),
        ("matmul_silu_gated", lambda x, a, b: F.silu(x @ a) * (x @ b), (X, W, meta(64, 128))),
        ("matmul_rotary", halves_rotated, (X, W, meta(32, 1, 64), meta(32, 1, 64))),
        (
            "matmul_rotary_scatter",
            pairs_rotated_into_a_cache,
            (X, W, meta(32, 1, 32), meta(32, 1, 32), meta(99, 2, 64), meta(32, dtype=torch.long)),
        ),
        ("reduction_softmax", lambda x: x.softmax(-1), (X,)),
        ("reduction_norm", lambda x: F.layer_norm(x, (64,)), (X,)),
        ("reduction_gather_norm", looked_up, (W, meta(8, dtype=torch.long))),
        ("reduction_abs_max", lambda x: x.abs().amax(-1), (X,)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_name_says_what_the_kernel_does(name, fn, args):
    assert [spec.name.rpartition("_")[0] for spec in specs(fn, *args)] == [name]


def test_a_split_is_named():
    assert specs(torch.sum, meta(2**22))[0].name.startswith("reduction_split_sum_")


def test_three_accumulators_count_as_three_products():
    [spec] = specs(lambda x, a, b, c: (x @ a) * (x @ b) * (x @ c), X, W, meta(64, 128), meta(64, 128))
    elements = 32 * 64 + 3 * 64 * 128 + 32 * 128
    assert work_of(spec.region, ()) == Work(3 * 2 * 32 * 64 * 128, 2 * elements, "float16")


def test_only_the_rows_that_are_looked_up_count():
    [spec] = specs(looked_up, meta(50000, 128), meta(8, dtype=torch.long))
    assert work_of(spec.region, ()).moved_bytes == 8 * 8 + 2 * 2 * 8 * 128


def test_a_reduction_counts_each_op_where_it_runs():
    [spec] = specs(lambda x: x.exp().sum(-1).sqrt(), X)
    assert work_of(spec.region, ()) == Work(2 * 32 * 64 + 32, 2 * (32 * 64 + 32), "float32")


def test_the_architecture_page_prints_what_the_code_does():
    [spec] = specs(lambda x, w, b: (x @ w + b).relu(), meta(100, 256), meta(256, 128), meta(128))
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text("utf-8")
    values = [line for line in print_region(spec.region).splitlines() if not re.match(r"(in|out)\d:", line)]
    assert "\n".join(values) in page
    assert print_nest(spec.region) in page
