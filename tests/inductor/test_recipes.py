"""The recipes of `docs/recipes.md`, run as they are printed there, in processes that they may change."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.harness import assert_accurate, in_float64, randn, weight
from tests.virtual_gpu import gpu

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
WAYS = [
    "aot_compile",
    "standalone_compile",
    "Cache artefacts",
    *["precompile"] * (torch.__version__ >= "2.16"),
]


def recipes(heading):
    section = re.split(r"\n##+ ", PAGE.partition(f"## {heading}\n")[2])[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def follow(recipe, folder, **names):
    """Our launches, and the names that the recipe has set."""
    os.chdir(folder)
    torch._dynamo.reset()
    with gpu.recording() as recorded:
        exec(recipe, names)
    return [each for each in recorded.launches if each.kind == "ours"], names


def llama(dtype):
    import transformers

    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, eos_token_id=None, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).cuda()


def with_transformers(folder):
    model, prompt = llama(torch.float32).eval(), torch.randint(96, (1, 5)).cuda()
    wanted = model.generate(prompt, max_new_tokens=4)
    for recipe in recipes("Generate text"):
        ours, names = follow(recipe, folder, model=model, prompt=prompt)
        assert ours and torch.equal(names["tokens"], wanted)

    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(96, (8, 8))]
    [recipe] = recipes("Fine-tune with Trainer")
    with mock.patch.object(torch.cuda, "device_count", lambda: 1):  # Or it would replicate the model.
        ours, names = follow(recipe, folder, model=llama(torch.float32), dataset=dataset)
    assert {each.backward for each in ours if each.spec.region.thin_dots} == {False, True}
    assert all(
        x.isfinite().all() and x.any() for name, x in names["adapted"].named_parameters() if "lora" in name
    )


def test_generate_and_trainer(tmp_path):
    pytest.importorskip("peft")
    with gpu.fresh_process() as process:
        process.call(with_transformers, tmp_path)


def step(x, w):
    return (x @ w).relu()


def ahead_of_time(folder, loads):
    x, w = randn(24, 64), weight(64, 40)
    for way in WAYS:
        with (
            torch._inductor.config.patch(fx_graph_cache=True),
            torch._functorch.config.patch(enable_autograd_cache=True),
        ):
            ours, names = follow(recipes(way)[loads], folder, step=step, x=x, w=w)
        if loads:
            assert [each.spec.name.rpartition("_")[0] for each in ours] == ["matmul_relu"], way
            assert_accurate(names["result"], step(x, w), in_float64(step, (x, w)))
    assert not (loads and torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"])


@pytest.mark.core
def test_what_is_compiled_ahead_of_time_runs_in_a_new_process(tmp_path):
    for loads in (False, True):
        with gpu.fresh_process(TORCHINDUCTOR_CACHE_DIR=str(tmp_path / f"cache-{loads}")) as process:
            process.call(ahead_of_time, tmp_path, loads)
