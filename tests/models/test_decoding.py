"""A step of decoding is one chain of our launches, and small models are wholly ours."""

import itertools
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from benchmarks.cases.models import prefill
from inductor_ext import explain
from inductor_ext.cli import llama
from inductor_ext.cli.models import Model
from inductor_ext.runtime.toolchain import compile_source, sass_of
from tests.support.by_hand import H100
from tests.support.harness import meta

SIZES = {
    "1b": (transformers.LlamaConfig, 512, {"hidden_size": 2048, "intermediate_size": 8192}),
    "4b": (transformers.Qwen3Config, 2048, {"hidden_size": 2560, "intermediate_size": 9728, "head_dim": 128}),
    "8b": (transformers.LlamaConfig, 4096, {"hidden_size": 4096, "intermediate_size": 14336}),
}


@torch.no_grad()
def decoding(size, rows, folder, options=None):
    kind, keys, shapes = SIZES[size]
    name = kind.__name__.replace("Config", "ForCausalLM")
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": keys}
    kind(num_hidden_layers=2, vocab_size=128256, architectures=[name], **heads, **shapes).save_pretrained(
        folder
    )
    step = Model(str(folder), "bfloat16", rows, keys, "decode").build("meta")
    return explain(step.fn, step.args, step.kwargs, options=options)


def one_layer(report):
    """From the first attention's launch to the second's."""
    first, second = (
        i for i, x in enumerate(report.kernels) if x.kind == "attention" and "merge" not in x.name
    )
    return report.kernels[first:second]


def assert_one_chain(report):
    """Only the head of many rows and the cache's counters, which come last, may be Inductor's."""
    assert {each.module for each in report.declined} <= {"lm_head"}
    assert report.totals.launches == len(report.kernels) + len(report.declined) + 1
    assert all(kernel._launch[0].dependent for kernel in one_layer(report) if kernel.predicted_us < 100)


@pytest.mark.parametrize(
    ("size", "rows", "count"),
    [
        ("1b", 16, 6),
        ("4b", 1, 7),
        ("4b", 16, 7),
        ("8b", 1, 6),
        pytest.param("1b", 1, 6, marks=pytest.mark.core),
    ],
)
@pytest.mark.sampled
def test_a_layer_is_a_few_launches_that_fit_on_a_multiprocessor_in_pairs(size, rows, count, tmp_path):
    report = decoding(size, rows, tmp_path)
    assert_one_chain(report)
    layer = one_layer(report)
    assert len(layer) <= count
    for pair in itertools.pairwise([*layer, layer[0]]):
        threads = [kernel._launch[0].warps * 32 for kernel in pair]
        registers = sum(x.registers * count for x, count in zip(pair, threads, strict=True))
        assert sum(x.shared_bytes + 1024 for x in pair) <= H100.chip.shared_bytes_per_multiprocessor
        assert registers <= H100.chip.registers_per_multiprocessor
        assert sum(threads) <= H100.chip.threads_per_multiprocessor
    for kernel in (each for each in layer if each.kind == "matmul"):
        sass = sass_of(compile_source(kernel._launch[0], H100.chip))
        order = list(dict.fromkeys(re.findall(r"PREEXIT|CCTL\.E\.PF2|ACQBULK|LDG", sass)))
        assert order == ["PREEXIT", "CCTL.E.PF2", "ACQBULK", "LDG"]
        assert not re.search(r"CCTL\.E\.PF2", sass.partition("ACQBULK")[2])
        assert (kernel.schedule.instruction == "gemv") == (rows == 1)


@pytest.mark.slow
def test_max_autotune_changes_inductors_side_alone(tmp_path):
    tuned, plain = (decoding("1b", 1, tmp_path, options) for options in ({"mode": "max-autotune"}, None))
    assert [each.name for each in tuned.kernels] == [each.name for each in plain.kernels]
    assert tuned.totals == plain.totals
    assert tuned.inductors_totals.launches < plain.inductors_totals.launches


@torch.no_grad()
def test_the_toy_prefill_is_wholly_ours():
    case = prefill("toy", 128, replace(llama.SIZES["toy"], layers=2))
    with torch.device("meta"):
        report = explain(case.function(), case.inputs())
    assert not report.declined
    assert report.totals.launches == len(report.kernels) == 2 * 5 + 2


@pytest.mark.parametrize("rows", [1, 64])
@torch.no_grad()
def test_a_policy_of_three_layers_is_three_launches(rows):
    with torch.device("meta"):
        policy = nn.Sequential(
            nn.Linear(17, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 6)
        )
        report = explain(policy, (torch.empty(rows, 17),))
    assert report.totals.launches == len(report.kernels) == 3
    assert report.totals.overlap_us > 0


@torch.no_grad()
def test_a_matmul_is_not_taken_for_a_neighbour_that_stays_with_the_library():
    def two_layers(x, first, second):
        return F.linear(F.linear(x, first), second)

    small, large = ((meta(64, k), meta(512, k), meta(512, 512)) for k in (512, 1 << 16))
    assert len(explain(two_layers, small).kernels) == 2
    assert not explain(two_layers, large).kernels


def test_a_pointwise_kernel_that_inductor_would_share_stays_with_it():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q.softmax(-1), k.cos() * 2, v), k.sin()

    report = explain(attend, (meta(1, 8, 1, 64), meta(1, 8, 128, 64), meta(1, 8, 128, 64)))
    assert report.kernels
    assert "copy" not in {kernel.kind for kernel in report.kernels}


@pytest.mark.parametrize("width", [256, 4096])
def test_one_row_is_no_slower_than_inductors_tuned_sum(width):
    args, options = (meta(1, width), meta(width, width)), {"coordinate_descent_tuning": True}
    report = explain(lambda x, weight: F.linear(x, weight).relu(), args, options=options)
    assert len(report.kernels) == 1
    assert report.totals.predicted_us <= 1.02 * report.inductors_totals.predicted_us
