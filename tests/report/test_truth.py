"""A report must not be silently wrong."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.cli.main import main
from inductor_ext.codegen import pipeline
from schedules.target import target_named
from tests.support.harness import BF16, meta

CONFIG = json.loads((Path(__file__).parents[1] / "cli" / "configs" / "llama" / "config.json").read_text())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "is quantised (quantization_config)"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, "is quantised (compression_config)"),
        ({"architectures": ["LLaMAForCausalLM"]}, "names the architecture 'LLaMAForCausalLM'"),
    ],
)
def test_a_configuration_that_cannot_be_built_as_it_runs_is_refused(tmp_path, capsys, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
    assert main(["explain", str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err


def experts():
    inputs = meta(8, 2048, dtype=BF16), meta(128, 1536, 2048, dtype=BF16), meta(128, dtype=torch.int32)
    return (lambda x, w, ends: torch._grouped_mm(x, w.mT, ends).relu()), inputs


def last_keys():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(
            q, k, v, torch.arange(32768) >= 32000 + torch.arange(4)[:, None]
        )

    return fn, (meta(66, 8, 4, 128), meta(66, 8, 32768, 128), meta(66, 8, 32768, 128))


@pytest.mark.parametrize("program", [experts, last_keys])
def test_no_launch_outruns_the_memory(program):
    report, bytes_per_us = explain(*program()), target_named("h100").rates.dram_gb_per_s * 1e3
    assert report.kernels
    assert all(x._work.moved_bytes <= x.predicted_us * bytes_per_us for x in report.kernels)
    assert report.inductors_totals.moved_bytes <= report.inductors_totals.predicted_us * bytes_per_us


def test_it_says_where_the_gain_comes_from_and_what_is_left():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1))

    report = explain(fn, (meta(16, 32, 1, 128), meta(16, 8, 4096, 128), meta(16, 8, 4096, 128)))
    ours, theirs = report.totals, report.inductors_totals
    assert report.differences[0].launches < 0 and "triton_poi_fused" in report.differences[0].name
    gain = ours.predicted_us + ours.overlap_us - theirs.predicted_us
    assert sum(each.predicted_us for each in report.differences) == pytest.approx(gain)
    assert ours.roofline_us == pytest.approx(2 * 16 * 8 * 4096 * 128 * 2 / 3.35e6, rel=0.05)
    above = ours.predicted_us + ours.overlap_us - ours.roofline_us
    assert sum(each.predicted_us for each in report.above_roofline) == pytest.approx(above)
    for text in (str(report), report.to_html(), report.to_json()):
        assert report.differences[0].name[:40] in text


def test_the_roofline_of_a_window_counts_only_the_keys_in_it():
    def fn(q, k, v):
        gaps = torch.arange(4096)[:, None] - torch.arange(4096)
        return (q @ k.mT).masked_fill((gaps < 0) | (gaps >= 128), -torch.inf).softmax(-1) @ v

    totals = explain(fn, [meta(1, 32, 4096, 128) for _ in "qkv"]).totals
    assert totals.roofline_us == pytest.approx(4 * 32 * 4096 * 128 * 2 / 3.35e6)


@pytest.mark.core
@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_on_the_meta_device(layer):
    with torch.device("meta"), torch.no_grad():
        model = layer(16, 16)
    report = explain(model, (meta(3, 2, 16, dtype=torch.float32),))
    assert any("to cuDNN" in note for note in report.notes)


def test_an_op_that_is_in_the_table_is_not_called_unsupported():
    inputs = meta(64, 64), meta(64, 64, dtype=torch.complex64)
    [kernel] = explain(lambda x, z: (x @ x).relu() + z, inputs, options={"claim": "all"}).kernels
    assert kernel.not_fused == ("aten.add.Tensor: complex64 is not supported",)


def test_the_reason_about_layouts_names_the_tensor():
    def fn(image, w):
        return F.layer_norm(F.conv2d(image, w, stride=4).flatten(2).mT, (64,))

    reasons = [each.reason for each in explain(fn, (meta(2, 3, 32, 32), meta(64, 3, 4, 4))).declined]
    assert any("would touch a tensor of 2x64x8x8" in reason for reason in reasons)


@pytest.mark.core
def test_truncated_ptx_in_the_cache_is_compiled_again(tmp_path, monkeypatch):
    def assembly():
        pipeline._resources.cache_clear()
        return explain(lambda x: x.sum(-1), (meta(64, 72),), options={"claim": "all"}).kernels[0].assembly

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    whole = assembly()
    [file] = tmp_path.rglob("*.ptx")
    file.write_text(whole[: len(whole) // 2])
    assert assembly() == whole == file.read_text()


def test_a_terminal_is_shown_progress(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    explain(torch.mm, (meta(8, 64), meta(64, 32)))
    assert "explain: planning a graph with our kernels" in capsys.readouterr().err
