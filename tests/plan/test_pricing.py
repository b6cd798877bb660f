"""What the planner charges a fusion for."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

from inductor_ext import explain
from inductor_ext.codegen import pipeline
from inductor_ext.region.values import Swap
from tests.support.harness import (
    BF16,
    F16,
    F32,
    compiled,
    declining_everything,
    launches,
    meta,
    randn,
    weight,
)
from tests.virtual_gpu import gpu


def test_two_tables_from_one_launch_do_not_outweigh_a_rotation():
    def fn(x, query, key, angles):
        cos, sin = angles.cos().to(F16), angles.sin().to(F16)
        heads = [(x @ w).view(32, -1, 64) for w in (query, key)]
        return [y * cos + torch.cat([-y[..., 32:], y[..., :32]], -1) * sin for y in heads]

    args = randn(32, 256), weight(256, 256), weight(256, 128), randn(32, 1, 64, dtype=F32)
    with launches() as seen:
        compiled(fn, claim="faster")(*args)
    [spec] = seen
    assert sum(isinstance(value, Swap) for value in spec.region.values) == 2


@pytest.mark.parametrize("claim", ["faster", "all"])
def test_no_kernel_reads_a_wide_copy_that_inductor_would_not_have_made(claim):
    args = (
        meta(16, 4096, dtype=BF16),
        meta(14336, 4096, dtype=torch.float8_e4m3fnuz),
        meta(14336, 1, dtype=F32),
    )
    report = explain(lambda x, w, s: F.linear(x, (w.float() * s).bfloat16()), args, options={"claim": claim})
    [decided] = report.kernels if claim == "all" else report.declined
    assert decided.inductors_us < 50  # The product alone: both sides read the same bfloat16 copy.
    assert not any("float32[14336, 4096]" in kernel.source for kernel in report.kernels)


def test_random_numbers_stay_inside_inductors_kernel():
    def fn(x, w):
        return F.dropout((x @ w).relu(), 0.5) * 3

    args = meta(64, 256), meta(256, 512)
    for claim, reads_them in (("faster", False), ("all", True)):
        kernels = explain(fn, args, options={"claim": claim}).kernels
        assert any("float32[64, 512]" in kernel.source for kernel in kernels) == reads_them


def test_a_claim_is_weighed_again_on_the_kernel_that_was_built():
    def spilling(binary):
        """Only the smallest tile fits."""
        used = read(binary)
        return replace(used, spill_bytes=64 * (used.shared_bytes > 4096))

    def plan():
        pipeline._resources.cache_clear()
        return explain(lambda x, w: F.gelu(x @ w), (meta(256, 512), meta(512, 2048)))

    read = pipeline.read_resources
    with mock.patch.object(pipeline, "read_resources", spilling):
        shrunk = plan()
    [planned], [declined] = plan().kernels, shrunk.declined
    assert not shrunk.kernels
    assert planned.predicted_us < declined.inductors_us < declined.ours_us


def test_no_projection_of_llama_7b_is_taken_at_a_loss():
    with torch.device("meta"):
        config = transformers.LlamaConfig(num_hidden_layers=1, hidden_size=4096, intermediate_size=11008)
        model = transformers.AutoModel.from_config(config, dtype=F16).requires_grad_(False)
    report = explain(model, (meta(1, 2048, dtype=torch.int64),), {"use_cache": False})
    assert report.totals.predicted_us <= report.inductors_totals.predicted_us
    for name in ("q_proj", "k_proj", "v_proj"):
        [declined] = (each for each in report.declined if name in each.source_line)
        assert declined.ours_us > 0.9 * declined.inductors_us


def cast_siblings():
    def fn(x, u, v):
        return x.to(u.dtype) @ u, x.to(v.dtype) @ v

    return fn, (randn(24, 32, dtype=torch.float32), *(randn(32, 16, dtype=BF16) for _ in range(2)))


def declined_launches(backend):
    with declining_everything():
        run = gpu.run(cast_siblings, backend=backend)
    return [(launch.kind, launch.name) for launch in run.launches], run.allocations


@pytest.mark.virtual_gpu
def test_a_graph_of_declined_matmuls_is_left_as_inductor_would_have_had_it():
    assert declined_launches("inductor_ext") == declined_launches("inductor")


def test_a_reduction_of_what_is_computed_from_indices_fills_the_chip():
    def fn(limit):
        index = torch.arange(8192, device=limit.device)
        return ((index[:, None] - index).abs() < limit).sum()

    first, _ = explain(fn, (meta(1, dtype=torch.int64),), options={"claim": "all"}).kernels
    assert first.grid[0] >= 132
