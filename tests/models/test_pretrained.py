"""Trained weights have outliers that random ones lack: this residual stream comes near float16's limit."""

import pytest
import torch
import transformers

from tests.support import stand_in
from tests.support.harness import BF16, F16, assert_accurate

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIBRARY_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv"}


@torch.no_grad()
def record_logits(dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)("The capital of France is").input_ids

    def logits(tokens):
        return model(tokens, use_cache=False).logits

    ours = torch.compile(logits, backend="inductor_ext", options={"claim": "all"}, fullgraph=True)
    with stand_in.recording() as recorded:
        recorded.result = ours(torch.tensor([tokens]))
    recorded.eager = logits(torch.tensor([tokens]))
    model.double()
    recorded.exact = logits(torch.tensor([tokens]))
    return recorded


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_smollm2_is_accurate_with_every_linear_layer_in_our_kernels(dtype):
    recorded = stand_in.call(record_logits, dtype)
    assert recorded.eager.isfinite().all()
    assert_accurate(recorded.result, recorded.eager, recorded.exact)
    assert not LIBRARY_MATMULS & {launch.name for launch in recorded.launches if launch.kind == "extern"}
    assert sum(len(launch.spec.region.dots) for launch in recorded.launches if launch.spec) >= 30 * 7 + 1


@torch.no_grad()
def generated(options):
    """Three tokens, of which a compiled step makes the last two."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=BF16)
    prompt = transformers.AutoTokenizer.from_pretrained(NAME)("The capital of France is", return_tensors="pt")
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)

    def next_token(tokens):
        return model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)

    tokens = [next_token(prompt.input_ids)]
    step = torch.compile(next_token, backend="inductor_ext", options=options) if options else next_token
    with stand_in.recording() as recorded:
        for _ in range(2):
            tokens.append(step(tokens[-1]))
    return [token.item() for token in tokens], [x.spec.region.kind for x in recorded.launches if x.spec]


@pytest.mark.slow
def test_smollm2_generates_eagers_tokens_with_our_attention():
    (ours, kinds), (eagers, _) = (stand_in.call(generated, each) for each in ({"claim": "all"}, None))
    assert ours == eagers
    assert kinds.count("attention") == 2 * 30
