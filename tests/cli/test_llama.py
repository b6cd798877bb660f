import pytest
import torch

from inductor_ext.cli import llama
from inductor_ext.measure import accuracy
from tests.support.harness import DEVICE, assert_accurate, compiled, languages, launches


def toy():
    config = llama.SIZES["toy"]
    return llama.build(config, DEVICE), torch.randint(config.vocabulary, (1, 128), device=DEVICE)


@pytest.mark.numerical
@pytest.mark.slow
def test_with_claim_all_every_linear_layer_and_attention_of_the_toy_runs_in_our_kernels():
    model, tokens = toy()
    with launches() as seen:
        logits = compiled(model)(tokens)
    linear_layers = sum(isinstance(module, torch.nn.Linear) for module in model.modules())
    assert sum(len(spec.region.dots) for spec in seen if spec.region.kind == "matmul") == linear_layers == 22
    # The first norm reads the embedding. The others are folded.
    layer = ["matmul", "attention", "matmul", "matmul", "matmul"]
    assert [spec.region.kind for spec in seen] == ["reduction", *layer * 3, "matmul"]
    assert_accurate(logits, model(tokens), accuracy.in_float64(model, (tokens,)))


@pytest.mark.numerical
def test_by_default_q_k_v_gate_and_up_of_each_of_the_toys_layers_run_in_our_kernels():
    model, tokens = toy()
    with launches() as seen:
        logits = compiled(model, claim="faster")(tokens)
    products = [len(spec.region.dots) for spec in seen if spec.region.kind == "matmul"]
    assert products.count(3) == products.count(2) == llama.SIZES["toy"].layers
    assert_accurate(logits, model(tokens), accuracy.in_float64(model, (tokens,)))


@pytest.mark.numerical
@pytest.mark.slow
def test_the_toy_in_gluon():
    model, tokens = toy()
    with languages() as seen:
        logits = compiled(model, gluon=True)(tokens)
    assert seen.count("gluon") == 10  # The head, and all of a layer's matmuls but its unaligned last.
    assert_accurate(logits, model(tokens), accuracy.in_float64(model, (tokens,)))


def test_logits_depend_on_earlier_tokens_only():
    model, tokens = toy()
    changed = tokens.clone()
    changed[0, 64] ^= 1
    differs = (model(tokens) != model(changed)).any(-1)[0]
    assert not differs[:64].any()
    assert differs[64:].all()


def test_rotary_embedding_turns_adjacent_columns_as_complex_numbers():
    table, x = llama.rotary_table(llama.SIZES["toy"]), torch.randn(1, 128, 4, 32)
    turned = torch.view_as_complex(x.view(1, 128, 4, 16, 2)) * torch.view_as_complex(table)[:, None]
    torch.testing.assert_close(llama.rotate(x, table), torch.view_as_real(turned).flatten(3))


@pytest.mark.parametrize(
    ("size", "parameters"), [("135m", 134_515_008), ("1b", 1_235_814_400), ("8b", 8_030_261_248)]
)
def test_sizes_have_the_published_parameter_counts(size, parameters):
    config = llama.SIZES[size]
    model = llama.build(config, "meta")
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    logits = model(torch.zeros(2, 16, dtype=torch.int64, device="meta"))
    assert (logits.shape, logits.dtype) == ((2, 16, config.vocabulary), torch.float16)
