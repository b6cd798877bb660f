"""Hugging Face's LLaMA with peft's adapters, both unmodified."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import transformers

from inductor_ext import explain
from tests.support.harness import BF16, DEVICE, assert_accurate, compiled, launches

peft = pytest.importorskip("peft")

SMALL = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
ONE_BILLION = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def adapted(sizes, layers, **settings):
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).train()


def loss_of(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def gradients(model, loss_of, tokens):
    torch.manual_seed(1)
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss_of(model, tokens), trained)])


@pytest.mark.numerical
@pytest.mark.slow
def test_twenty_steps_follow_eager(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["finetune.py"])
    with launches() as seen:
        runpy.run_path(str(Path(__file__).parents[2] / "examples/finetune.py"), run_name="__main__")
    rows = [line.split()[1:] for line in capsys.readouterr().out.splitlines()[-20:]]
    eagers, ours = ([float(row[column]) for row in rows] for column in (0, 1))
    assert eagers[-1] < eagers[0] - 1
    assert ours == pytest.approx(eagers, rel=0.01)
    assert sum(len(spec.region.thin_dots) for spec in seen) >= 2 * 20


@pytest.mark.numerical
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
@pytest.mark.slow
def test_gradients_with_dropout_and_checkpointing_on_every_layer():
    """Under `fallback_random`, Inductor draws eager's random numbers."""
    model = adapted(SMALL, 1, target_modules="all-linear", lora_dropout=0.25, init_lora_weights=False)
    model.to(DEVICE).gradient_checkpointing_enable({"use_reentrant": False})
    tokens = torch.randint(300, (2, 9), device=DEVICE)
    with launches() as seen:
        got = gradients(model, compiled(loss_of, fallback_random=True), tokens)
    assert sum(len(spec.region.thin_dots) for spec in seen) >= 7
    exact = gradients(copy.deepcopy(model).double(), loss_of, tokens)
    assert_accurate(got, gradients(model, loss_of, tokens), exact)


@pytest.mark.slow
def test_a_step_at_the_1b_size_takes_30_percent_fewer_launches():
    with torch.device("meta"):
        model, tokens = adapted(ONE_BILLION, 16), torch.zeros(1, 2048, dtype=torch.int64)
    report = explain(lambda tokens: loss_of(model, tokens).backward(), (tokens,))
    ours, inductors = report.totals, report.inductors_totals
    assert ours.launches <= 0.7 * inductors.launches
    assert ours.moved_bytes <= inductors.moved_bytes
    assert ours.peak_bytes <= inductors.peak_bytes
