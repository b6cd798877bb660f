"""What one more layer costs at SmolLM2-135M's sizes, on the virtual H100."""

import functools

import pytest
import torch
import transformers

from benchmarks.architectures import randomised
from inductor_ext import explain
from inductor_ext.cli.models import Model
from tests.support.harness import BF16, F16, assert_accurate
from tests.virtual_gpu import gpu

SIZES = {"vocab_size": 64, "hidden_size": 576, "num_attention_heads": 9, "bos_token_id": 1, "eos_token_id": 2}
CACHE_SHAPE = (1, 3, 256, 64)
PROMPT = 5


def model_of(config, dtype):
    return (
        randomised(transformers.AutoModel.from_config(config)).to("cuda", dtype).eval().requires_grad_(False)
    )


def llama(layers, dtype):
    sizes = SIZES | {"intermediate_size": 1536, "num_key_value_heads": 3}
    return model_of(transformers.LlamaConfig(num_hidden_layers=layers, **sizes), dtype)


def gpt2(layers, dtype):
    return model_of(transformers.GPT2Config(num_hidden_layers=layers, **SIZES), dtype)


def tokens(count):
    return torch.randint(64, (1, count)).cuda()


def prefill(build, layers, dtype):
    model = build(layers, dtype)
    return lambda ids: model(ids, use_cache=False).last_hidden_state, tokens(128)


def decode(layers, dtype=BF16):
    """The step, its token, and the keys and values that it writes to."""
    torch.manual_seed(0)
    model = llama(layers, BF16).to(dtype)
    cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE_SHAPE[2])
    model(tokens(PROMPT), past_key_values=cache)
    stored = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    return lambda token: model(token, past_key_values=cache).last_hidden_state, tokens(1), stored


def count_launches(build, layers, claim):
    fn, ids, *_ = build(layers)
    with gpu.recording() as recorded, gpu.counting_only(), torch.no_grad():
        torch.compile(fn, backend="inductor_ext", options={"claim": claim}, fullgraph=True)(ids)
    return len(recorded.launches)


def launches_of_a_layer(build, claim):
    """`build(layers)` gives the function and its tokens."""
    two, three = (gpu.call(count_launches, build, layers, claim) for layers in (2, 3))
    return three - two


@pytest.mark.parametrize(
    ("claim", "dtype", "launches"),
    [("all", BF16, 5), pytest.param("all", F16, 5, marks=pytest.mark.slow), ("faster", BF16, 5)],
)
@pytest.mark.sampled
def test_the_launches_of_a_llama_layer(claim, dtype, launches):
    assert launches_of_a_layer(functools.partial(prefill, llama, dtype=dtype), claim) == launches


def test_a_layer_with_layer_norm_and_a_plain_mlp_takes_at_most_seven():
    assert 0 < launches_of_a_layer(functools.partial(prefill, gpt2, dtype=BF16), "faster") <= 7


@pytest.mark.parametrize(("claim", "most"), [pytest.param("all", 6, marks=pytest.mark.slow), ("faster", 6)])
def test_the_launches_of_a_layer_that_decodes_a_token(claim, most):
    assert 0 < launches_of_a_layer(decode, claim) <= most


def heads(queries, keys):
    return {"num_attention_heads": queries, "num_key_value_heads": keys}


LARGE = {
    "1B": (transformers.LlamaConfig, {"hidden_size": 2048, "intermediate_size": 8192}),
    "4B": (transformers.Qwen3Config, {"hidden_size": 2560, "intermediate_size": 9728, "head_dim": 128}),
    "7B": (transformers.Qwen2Config, {"hidden_size": 3584, "intermediate_size": 18944, **heads(28, 4)}),
    "8B": (transformers.LlamaConfig, {"hidden_size": 4096, "intermediate_size": 14336}),
}


@pytest.mark.parametrize(
    "size", [*(pytest.param(x, marks=pytest.mark.slow) for x in ("1B", "4B", "8B")), "7B"]
)
@pytest.mark.slow
def test_a_large_layer_decodes_in_seven_launches_and_copies_no_keys(size, tmp_path):
    def report(layers):
        kind, sizes = LARGE[size]
        config = kind(num_hidden_layers=layers, vocab_size=64, **heads(32, 8) | sizes)
        config.architectures, config.max_position_embeddings = (
            [kind.__name__.replace("Config", "ForCausalLM")],
            4096,
        )
        config.save_pretrained(tmp_path)
        step = Model(str(tmp_path), "bfloat16", tokens=4096, step="decode").build("meta")
        with torch.no_grad():
            return explain(step.fn, step.args, step.kwargs)

    two, three = report(2), report(3)
    assert three.totals.launches - two.totals.launches <= 7
    assert [kernel.kind for kernel in three.kernels].count("attention") == 2 * 3
    assert three.totals.peak_bytes < 4096 * 8 * 64


@torch.no_grad()
def record_decoding(layers):
    def stepped(dtype, compiler=lambda fn: fn):
        fn, token, stored = decode(layers, dtype)
        before = [tensor.clone() for tensor in stored]
        hidden = compiler(fn)(token)
        for old, new in zip(before, stored, strict=True):
            assert (old != new).any(3).nonzero()[:, 2].unique().tolist() == [PROMPT]
        return hidden, [tensor[:, :, PROMPT] for tensor in stored]

    with gpu.recording() as recorded:
        recorded.result = stepped(BF16, torch.compile(backend="inductor_ext", fullgraph=True))
    recorded.eager, recorded.exact = stepped(BF16), stepped(torch.float64)
    return recorded


@pytest.mark.virtual_gpu
def test_a_static_cache_is_written_in_place_and_never_copied():
    recorded = record_decoding(3)
    assert_accurate(recorded.result, recorded.eager, recorded.exact)
    outputs = [tensor for each in recorded.launches if each.spec for tensor in each.spec.region.outputs]
    assert [tensor.shape for tensor in outputs if tensor.in_place] == [CACHE_SHAPE] * 6
    assert CACHE_SHAPE not in [shape for shape, _ in recorded.allocations]
