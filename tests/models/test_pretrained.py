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
