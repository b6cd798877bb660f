"""Unmodified models with sinks, a latent, a recurrent layer, experts and many norms."""

import copy

import pytest
import torch
import transformers

from benchmarks.served_models import CONFIGS, config_of, decoding
from tests.support.harness import BF16, assert_accurate
from tests.virtual_gpu import gpu

SMALL = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 200, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.08}
SIZES = {
    "gpt-oss": {"num_local_experts": 4, "sliding_window": 8},
    "DeepSeek-V3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 48,
        "kv_lora_rank": 64,
        "head_dim": 16,
        "v_head_dim": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 32,
        "moe_intermediate_size": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "n_group": 2,
        "topk_group": 2,
    },
    "Qwen3.5": {
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "Qwen3-MoE": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
    "Gemma 3": {"sliding_window": 8, "query_pre_attn_scalar": 32},
}
"""Every expert is chosen, in an order that the router sets, so that no rounding can change the set."""
ROWS, PROMPT, STEPS = 16, 20, 3


def logits_of_each_step(model, step, tokens, mask):
    """The tokens are given, so that all three runs see the same ones."""
    cache, positions = (
        transformers.StaticCache(config=model.config, max_cache_len=40),
        (mask.cumsum(1) - 1).clamp(0),
    )
    model(tokens[:, :PROMPT], mask[:, :PROMPT], positions[:, :PROMPT], cache)
    for at in range(PROMPT, PROMPT + STEPS):
        seen = mask * (torch.arange(mask.shape[1], device=mask.device) <= at)
        yield step(tokens[:, at : at + 1].clone(), seen, positions[:, at : at + 1].clone(), cache).logits


@pytest.mark.slow
@pytest.mark.virtual_gpu
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_a_small_one_generates_for_a_batch_with_left_padding(name):
    config = config_of(name, **SMALL | SIZES[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).cuda().eval()
    tokens = torch.randint(1, 200, (ROWS, 40)).cuda()
    mask = (torch.arange(40) >= torch.arange(ROWS)[:, None]).long().cuda()
    with gpu.recording() as recorded:
        got = torch.cat(
            [*logits_of_each_step(model, torch.compile(model, backend="inductor_ext"), tokens, mask)]
        )
    exact = copy.deepcopy(model).double()
    if "experts" in str(exact).lower():
        exact.set_experts_implementation("batched_mm")
    assert_accurate(got, *(torch.cat([*logits_of_each_step(x, x, tokens, mask)]) for x in (model, exact)))
    assert any(each.kind == "ours" and each.spec.region.kind == "attention" for each in recorded.launches)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("name", CONFIGS)
def test_decoding_takes_fewer_launches_and_calls_no_library_for_attention(name, rows):
    report = decoding(name, rows)
    assert report.totals.launches < report.inductors_totals.launches
    assert not [x for x in report.declined if "attention" in x.op or x.op.startswith("aten.bmm")]
