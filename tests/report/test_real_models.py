"""What a new user tries `explain` on."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers

from benchmarks.architectures import ARCHITECTURES, decoder
from inductor_ext import explain
from inductor_ext.cli import llama
from schedules.matmul import MatmulSchedule, Tile
from tests.support.harness import BF16, F32, meta, pointers_with, without_chains

ALL = {"claim": "all"}
TOKENS = meta(1, 16, dtype=torch.int64)


def on_meta(architecture, layers=1):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(architecture.config(layers), dtype=BF16)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
@pytest.mark.sampled
def test_a_mixture_of_experts_on_the_meta_device(name):
    sizes = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    with torch.no_grad():
        report = explain(on_meta(decoder(name, **sizes)).eval(), (TOKENS,), {"use_cache": False})
    assert any("self_attn" in kernel.module for kernel in report.kernels)
    assert any("experts" in each.module for each in report.declined)


def test_a_checkpointed_model_shows_its_layers():
    model = on_meta(ARCHITECTURES["LLaMA"]).train()
    model.gradient_checkpointing_enable()
    report = explain(lambda tokens: model(tokens, labels=tokens).loss.backward(), (TOKENS,))
    in_layers = [each for each in (*report.kernels, *report.declined) if "down_proj" in each.source_line]
    assert {each.backward for each in in_layers} == {False, True}
    assert any("layers.0.mlp" in each.module for each in in_layers)
    if any("outside any graph" in each.reason for each in report.declined):
        assert any("leaves part of this call to eager" in note for note in report.notes)


@without_chains()
def test_a_checkpointed_function_that_compiles_shows_what_it_recomputes():
    weight = meta(64, 64).requires_grad_()

    def step(x):
        y = torch.utils.checkpoint.checkpoint(lambda x: (x @ weight).sin(), x, use_reentrant=False)
        y.backward(y.detach())

    assert [kernel.backward for kernel in explain(step, (meta(32, 64),), options=ALL).kernels] == [
        False,
        True,
        True,
    ]


@pytest.mark.core
@without_chains()
def test_a_checkpointed_function_may_draw_random_numbers():
    weight = meta(64, 64).requires_grad_()

    def step(x):
        y = torch.utils.checkpoint.checkpoint(lambda x: F.dropout(x @ weight).sin(), x, use_reentrant=False)
        y.backward(y.detach())

    report = explain(step, (meta(32, 64),), options=ALL)
    assert [kernel.backward for kernel in report.kernels] == [False, True, True]


@pytest.mark.core
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("given", "expected"), [({"dtype": BF16}, "bfloat16"), ({}, "float16")])
def test_cuda_autocast_applies(device, given, expected):
    linear = torch.nn.Linear(64, 64, device=device)

    def fn(x):
        with torch.no_grad(), torch.autocast("cuda", **given):
            return linear(x).relu()

    report = explain(fn, (torch.empty(32, 64, device=device),), options=ALL)
    [kernel] = report.kernels
    assert expected in kernel._traits
    assert "the CPU's list of ops" in report.notes[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch turns it off only without a GPU")
@pytest.mark.filterwarnings("ignore:.*Disabling")
def test_autocast_that_torch_has_turned_off_is_not_passed_over_in_silence():
    with torch.autocast("cuda"), pytest.warns(UserWarning, match="put the block inside the function"):
        report = explain(torch.mm, (meta(8, 8, dtype=F32),) * 2)
    assert "autocast" in str(report)


def test_a_branch_on_data_is_named_with_its_line():
    def fn(x):
        if x.sum() > 0:
            x = -x
        return x

    with pytest.raises(ValueError, match=r"test_real_models.py:\d+: if x.sum\(\) > 0"):
        explain(fn, (meta(4),))


def test_what_runs_outside_a_graph_is_counted_and_named():
    @torch.compiler.disable
    def hidden(x):
        return x @ x

    report = explain(lambda x: hidden(x.sin()).cos(), (meta(64, 64),))
    [declined] = report.declined
    assert (declined.reason, declined.shapes) == ("it runs outside any graph", ((64, 64), (64, 64)))
    assert declined.source_line.endswith("return x @ x")
    assert report.totals.launches == 3
    assert "graph break at" in report.notes[0]


def test_dynamic_sizes_are_priced_as_they_are_given():
    args = meta(1100, 512), meta(512, 2048)
    static, dynamic = (
        explain(lambda x, w: (x @ w).relu(), args, options=ALL, dynamic=x) for x in (None, True)
    )
    assert "s0" in dynamic.kernels[0].source
    assert "s0" not in static.kernels[0].source
    assert dynamic.totals.moved_bytes == static.totals.moved_bytes
    assert dynamic.totals.predicted_us == pytest.approx(static.totals.predicted_us, rel=0.3)


def test_layers_are_grouped_by_path_and_declines_ranked():
    model = llama.build(replace(llama.SIZES["135m"], layers=3), "meta")
    report = explain(model, (meta(1, 128, dtype=torch.int64),), options={"dependent_launch": False})
    assert "layers.2.ffn.down" in [each.module for each in report.declined]
    text = str(report)
    assert text.index("128x576, 576x49152") < text.index("3 x aten.mm.default  float16 128x1536, 1536x576")
    assert "layers.*.ffn.down" in text
    assert "not fused with the matmul that reads it: that stays with the library" in text
    assert all(each.ours_us and each.inductors_us for each in report.declined)


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda y: torch.special.i0(y.relu()), "aten.i0.default: it is not supported"),
        (lambda y: y + y.t(), "aten.add.Tensor: it needs more than one tile"),
    ],
)
def test_a_consumer_that_is_left_out_has_its_reason(after, reason):
    [kernel] = explain(lambda x: after(x @ x), (meta(256, 256),), options=ALL).kernels
    [given] = kernel.not_fused
    assert given.startswith(reason)


def test_a_rejected_schedule_is_marked():
    huge, small = (MatmulSchedule(Tile(128, 128, 128, stages, 8), "wgmma") for stages in (5, 2))
    with pointers_with(candidates=lambda problem, target: [huge, small]):
        report = explain(F.linear, (meta(2048, 2048),) * 2, options=ALL)
    first, second = json.loads(report.to_json())["kernels"][0]["runners_up"]
    assert "shared memory" in first["rejected"]
    assert second["rejected"] is None
    assert "<td>rejected</td>" in report.to_html()


def training_step(make_optimizer):
    layer = torch.nn.Linear(256, 256)
    optimizer = make_optimizer(layer.parameters())

    def step(x):
        layer(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, layer


@pytest.mark.core
@pytest.mark.parametrize(
    ("make_optimizer", "copies"),
    [(lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9), 1), (torch.optim.AdamW, 2)],
    ids=["SGD", "AdamW"],
)
def test_an_optimizers_state_is_counted_and_left_as_it_was(make_optimizer, copies):
    x, weights = torch.ones(4, 256), []
    for is_explained in (False, True):
        torch.manual_seed(0)
        step, layer = training_step(make_optimizer)
        if is_explained:
            assert explain(step, (x,)).totals.peak_bytes >= (1 + copies) * layer.weight.nbytes
        step(x), step(x)
        weights.append(layer.weight.detach())
    assert torch.equal(*weights)


@pytest.mark.core
@torch.no_grad()
def test_a_module_that_dynamo_gives_up_on_does_not_spoil_the_next():
    explain(torch.nn.LSTM(8, 8), (torch.empty(2, 1, 8),))
    assert explain(torch.nn.Linear(64, 64).half(), (torch.empty(32, 64).half(),), options=ALL).kernels


def test_attention_with_dropout_may_learn_its_mask():
    def step(q, bias):
        F.scaled_dot_product_attention(q, q, q, bias, dropout_p=0.1).sum().backward()

    report = explain(step, (meta(2, 4, 32, 16).requires_grad_(), meta(1, 4, 32, 32).requires_grad_()))
    assert any(each.backward for each in (*report.kernels, *report.declined))


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch turns it off only without a GPU")
@pytest.mark.filterwarnings("ignore:.*Disabling")
def test_an_autocast_decorator_that_torch_has_turned_off_gets_a_note():
    report = explain(torch.autocast("cuda")(lambda x: x @ x), (meta(8, 8, dtype=F32),))
    assert "such as a decorator" in report.notes[0]
