"""A token that is drawn from a head's softmax, in the head's own kernel."""

import pytest
import scipy.stats
import torch

from inductor_ext import explain
from tests.support.harness import BF16, DEVICE, F16, F32, compiled, launches, meta, randn
from tests.virtual_gpu import gpu


def by_multinomial(logits):
    return torch.multinomial(logits.softmax(-1), 1)[:, 0]


def by_exponential_noise(logits):
    probabilities = logits.softmax(-1)
    return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1)


def by_gumbels_maximum(logits):
    return (logits - (-torch.rand_like(logits).log()).log()).argmax(-1)


def sampler(draw):
    return lambda x, weight, bias, temperature: draw((x @ weight.T + bias).float() / temperature)


def head(rows):
    """Every row is the same. Of 300 columns, 11 in different tiles can be drawn, the last among them."""
    bias = torch.full((300,), -torch.inf, dtype=F16)
    bias[::30], bias[-1] = 0, 0
    return (
        randn(1, 16).repeat(rows, 1),
        randn(300, 16, std=0.2),
        bias.to(DEVICE),
        torch.tensor(0.7).to(DEVICE),
    )


@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.slow)])
def test_by_default_the_logits_of_a_multinomial_are_not_stored(dynamic):
    inputs = (
        meta(64, 4096, dtype=BF16),
        meta(128256, 4096, dtype=BF16),
        meta(128256, dtype=BF16),
        meta(64, 1, dtype=F32),
    )
    report = explain(sampler(by_multinomial), inputs, dynamic=dynamic)
    assert report.totals.peak_bytes < 2**20
    assert report.totals.moved_bytes < 1.01 * inputs[1].nbytes


@pytest.mark.numerical
@pytest.mark.parametrize("draw", [by_multinomial, by_exponential_noise, by_gumbels_maximum])
@pytest.mark.sampled
def test_the_distribution_is_the_softmax(draw):
    x, weight, bias, temperature = inputs = head(1500)
    with launches() as seen:
        tokens = compiled(sampler(draw))(*inputs)
    assert seen[0].region.dots and seen[0].region.draws
    expected = ((x[0].double() @ weight.double().T + bias) / temperature.double()).softmax(-1).cpu() * len(x)
    counts, possible = tokens.cpu().bincount(minlength=300), expected > 0
    assert not counts[~possible].any()
    assert scipy.stats.chisquare(counts[possible], expected[possible]).pvalue > 1e-3


@pytest.mark.virtual_gpu
def test_a_seed_repeats_the_tokens_and_a_graph_replays_with_new_ones():
    inputs, options = head(64), {"claim": "all", "mode": "reduce-overhead"}
    sample = torch.compile(sampler(by_multinomial), backend="inductor_ext", options=options)

    def tokens(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return sample(*inputs).tolist()

    with gpu.recording() as recorded:
        first = tokens(1)
    assert any(each.spec.region.draws for each in recorded.launches if each.kind == "ours")
    assert tokens(1) == first != tokens()
    assert set(first) <= {*range(0, 300, 30), 299}


@pytest.mark.numerical
def test_a_row_of_nan_fails_multinomial_and_gives_the_first_column_to_an_argmax():
    if DEVICE == "cuda":
        pytest.skip("a failed assertion would end the process")
    inputs = head(20)
    inputs[0][3, 0] = torch.nan
    assert compiled(sampler(by_exponential_noise))(*inputs)[3] == 0
    with pytest.raises(RuntimeError, match="probability tensor"):
        compiled(sampler(by_multinomial))(*inputs)


@pytest.mark.numerical
def test_noise_that_is_also_returned_stays_with_inductor():
    def fn(x, weight, bias, temperature):
        noise = torch.rand(len(x), len(weight), device=x.device)
        return (x.float() @ weight.float().T + noise * 100).argmax(-1), noise

    x, weight, *_ = inputs = head(20)
    with launches() as seen:
        tokens, noise = compiled(fn)(*inputs)
    assert seen and not any(spec.region.draws for spec in seen)
    assert torch.equal(tokens, (x.float() @ weight.float().T + noise * 100).argmax(-1))


@pytest.mark.numerical
def test_with_eagers_random_numbers_the_tokens_are_eagers():
    inputs, fn = head(20), sampler(by_multinomial)
    with launches() as seen:
        torch.manual_seed(1)
        tokens = compiled(fn, fallback_random=True)(*inputs)
    torch.manual_seed(1)
    assert seen and torch.equal(tokens, fn(*inputs))


@pytest.mark.numerical
@pytest.mark.parametrize("has_a_head", [False, True])
def test_logits_that_are_equal_and_huge_are_drawn_alike(has_a_head):
    x, weight = randn(400, 16) * 0, randn(300, 16)
    fill = torch.full((400, 300), torch.finfo(F32).min, device=DEVICE)

    def fn(x, weight, fill):
        return by_multinomial(x @ weight.T + fill if has_a_head else fill)

    with launches() as seen:
        tokens = compiled(fn)(x, weight, fill)
    assert seen[0].region.draws
    assert scipy.stats.chisquare((tokens.cpu() // 30).bincount(minlength=10)).pvalue > 1e-3
