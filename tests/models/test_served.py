"""torchao's quantised layers, and Hugging Face's mixtures of experts, all unmodified."""

import copy
from unittest import mock

import pytest
import torch
import transformers

from inductor_ext import explain
from tests.support.harness import (
    BF16,
    DEVICE,
    assert_accurate,
    compiled,
    has_row_scales,
    launches,
    meta,
    randn,
)

CONFIGS = {
    "int8 weights": lambda q: q.Int8WeightOnlyConfig(),
    "int8": lambda q: q.Int8DynamicActivationInt8WeightConfig(),
    "float8 weights": lambda q: q.Float8WeightOnlyConfig(),
    "float8 by tensor": lambda q: q.Float8DynamicActivationFloat8WeightConfig(),
    "float8 by row": lambda q: q.Float8DynamicActivationFloat8WeightConfig(granularity=q.PerRow()),
    "int4 weights": lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)),
}


def quantised(name, width, hidden, device):
    """Returns the model before and after. torchao asks for a GPU that has FP8 before it quantises to it."""
    q = pytest.importorskip("torchao.quantization")
    with torch.device(device):
        layers = torch.nn.Linear(width, hidden), torch.nn.SiLU(), torch.nn.Linear(hidden, width)
    model = copy.deepcopy(original := torch.nn.Sequential(*layers).bfloat16())
    with mock.patch("torchao.float8.inference.is_MI300", return_value=True):
        q.quantize_(model, CONFIGS[name](q))
    return original, model


@pytest.fixture
def signed_activations(uncached, monkeypatch):
    """On a CPU with VNNI, torchao shifts int8 activations to uint8. On a GPU it never does."""
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: False)


def assert_cheaper_than_inductor(report):
    assert report.totals.launches < report.inductors_totals.launches
    assert report.totals.moved_bytes <= report.inductors_totals.moved_bytes


@pytest.mark.numerical
@pytest.mark.parametrize("name", [pytest.param(x, marks=[has_row_scales] * ("by row" in x)) for x in CONFIGS])
@pytest.mark.usefixtures("signed_activations")
@torch.no_grad()
def test_torchao_loses_no_more_than_in_eager(name):
    (original, model), x = quantised(name, 64, 96, DEVICE), randn(32, 64, dtype=BF16)
    with launches() as seen:
        got = compiled(model)(x)
    assert sum(spec.region.kind == "matmul" for spec in seen) == 2
    assert_accurate(got, model(x), original.double()(x.double()))


SPLITS_K = pytest.mark.xfail(
    reason="the partial sums of a split K add 1.4% to the bytes; see docs/serving.md"
)


@pytest.mark.parametrize("name", [pytest.param(x, marks=[SPLITS_K] * (x == "int8 weights")) for x in CONFIGS])
@torch.no_grad()
@pytest.mark.sampled
def test_torchao_takes_fewer_launches_and_no_more_bytes(name):
    _, model = quantised(name, 4096, 14336, "meta")
    assert_cheaper_than_inductor(explain(model, (meta(32, 4096, dtype=BF16),)))


def mixture(config, implementation, width, expert_width, experts):
    sizes = {"hidden_size": width, "intermediate_size": expert_width, "moe_intermediate_size": expert_width}
    counts = {
        "num_local_experts": experts,
        "num_experts_per_tok": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = config(num_hidden_layers=1, vocab_size=100, use_cache=False, **sizes, **counts)
    return transformers.AutoModel.from_config(
        config, dtype=BF16, experts_implementation=implementation
    ).eval()


MIXTURES = [
    (transformers.MixtralConfig, "grouped_mm"),
    pytest.param(transformers.Qwen3MoeConfig, "grouped_mm", marks=pytest.mark.slow),
    (transformers.MixtralConfig, "batched_mm"),
]


@pytest.mark.numerical
@pytest.mark.parametrize(("config", "implementation"), MIXTURES)
@torch.no_grad()
def test_a_mixture_of_experts_matches_eager(config, implementation):
    model, tokens = (
        mixture(config, implementation, 64, 48, 5).to(DEVICE),
        torch.randint(100, (1, 7), device=DEVICE),
    )
    with launches() as seen:
        got = compiled(model)(tokens).last_hidden_state
    inputs = [tensor for spec in seen if spec.region.kind == "matmul" for tensor in spec.region.inputs]
    assert sum(len(tensor.shape) == 3 and tensor.shape[0] == 5 for tensor in inputs) == 2
    wide = copy.deepcopy(model).double()
    wide.set_experts_implementation("batched_mm")
    assert_accurate(got, model(tokens).last_hidden_state, wide(tokens).last_hidden_state)


@pytest.mark.parametrize(("config", "implementation"), MIXTURES)
@torch.no_grad()
@pytest.mark.sampled
def test_a_mixture_takes_fewer_launches_and_no_more_bytes(config, implementation):
    with torch.device("meta"):
        sizes = (4096, 14336, 8) if config is transformers.MixtralConfig else (2048, 768, 128)
        model, tokens = mixture(config, implementation, *sizes), torch.zeros(1, 16, dtype=torch.int64)
    report = explain(model, (tokens,))
    assert_cheaper_than_inductor(report)
    left = [each for each in report.declined if "mm" in each.op and "experts" in each.module]
    assert not left or (config, implementation) == (transformers.MixtralConfig, "grouped_mm")
    assert all(each.ours_us > 1.02 * each.inductors_us for each in left)
