"""Trained weights have outliers that random ones lack: this residual stream comes near float16's limit."""

import collections
from unittest import mock

import pytest
import torch
import transformers

from benchmarks.architectures import randomised
from examples import generate as example
from tests.support.harness import BF16, F16, assert_accurate
from tests.virtual_gpu import gpu

pytestmark = pytest.mark.virtual_gpu

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIBRARY_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv"}


def print_errors(ours, eager, exact):
    errors = (float((each - exact).norm() / exact.norm()) for each in (ours, eager))
    print("Error against float64: ours {:.2%}, eager's {:.2%}".format(*errors))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@torch.no_grad()
def test_smollm2_is_accurate_with_every_linear_layer_in_our_kernels(dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).cuda()
    prompt = transformers.AutoTokenizer.from_pretrained(NAME)("The capital of France is", return_tensors="pt")
    tokens = prompt.input_ids.cuda()

    def logits(tokens):
        return model(tokens, use_cache=False).logits

    with gpu.recording() as recorded:
        ours = torch.compile(logits, backend="inductor_ext", options={"claim": "all"}, fullgraph=True)(tokens)
    eager = logits(tokens)
    model.double()
    assert eager.isfinite().all()
    assert_accurate(ours, eager, exact := logits(tokens))
    print_errors(ours, eager, exact)
    assert not LIBRARY_MATMULS & {launch.name for launch in recorded.launches if launch.kind == "extern"}
    assert sum(len(launch.spec.region.dots) for launch in recorded.launches if launch.spec) >= 30 * 7 + 1


@torch.no_grad()
def logits_in_eager(model, prompt, tokens):
    """Those that each of the tokens would be chosen from, after the ones before it."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=prompt.shape[1] + len(tokens))
    model(prompt[:, :-1], past_key_values=cache)
    inputs = prompt.new_tensor([int(prompt[0, -1]), *tokens[:-1]]).view(-1, 1, 1)
    return torch.cat([model(each, past_key_values=cache).logits for each in inputs])


def checked_steps(model, prompt, count, mode, generate=example.generate):
    """The example's steps. Each runs our kernels in every layer, and its logits are accurate."""
    steps, running = [], generate(model, prompt, count, mode)
    for number in range(count):
        with gpu.recording() as recorded:
            token, logits = next(running)
        steps.append((token, logits.clone()))
        ours = [launch for launch in recorded.launches if launch.kind == "ours"]
        kinds = collections.Counter(launch.spec.region.kind for launch in ours)
        assert kinds["matmul"] >= 2 * model.config.num_hidden_layers  # Q, K and V; gate and up.
        assert kinds["attention"] == model.config.num_hidden_layers
        is_replayed = mode == "reduce-overhead" and number > 0  # The first step warms up.
        assert {launch.cuda_graph is not None for launch in ours} == {is_replayed}

    tokens, logits = zip(*steps, strict=True)
    eager, exact = logits_in_eager(model, prompt, tokens), logits_in_eager(model.double(), prompt, tokens)
    # All steps are one result. Of a single step, even eager's own error varies threefold with its kernels.
    assert_accurate(torch.cat(logits), eager, exact)
    print(f"\n{len(ours)} of a step's {len(recorded.launches)} launches are ours: {dict(kinds)}")
    print_errors(torch.cat(logits), eager, exact)
    return steps


def test_the_example_replays_the_steps_of_one_layer_with_random_weights():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=1, num_key_value_heads=3, **sizes)
    model = randomised(transformers.LlamaForCausalLM(config)).to("cuda", BF16).eval()
    checked_steps(model, torch.tensor([[5, 9, 2]], device="cuda"), 4, "reduce-overhead")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_example_writes_twenty_tokens_of_smollm2(mode, capsys):
    with mock.patch.object(example, "generate", checked_steps):
        example.main(["Once upon a time", "--tokens", "20", "--mode", mode])
    print(written := capsys.readouterr().out)
    text = written.splitlines()[-1]
    assert len(transformers.AutoTokenizer.from_pretrained(NAME)(text).input_ids) == 20
