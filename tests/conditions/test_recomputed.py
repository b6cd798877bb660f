"""A matrix of all pairs that each of its readers computes again, in training and out of it."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from tests.conditions.running import kinds, run
from tests.support.harness import BF16, F16, F32, assert_accurate, compiled, launches, meta, randn
from tests.virtual_gpu import gpu

MB = 2**20


def gaps(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)


def windowed(q, k, v, window=40):
    scores = torch.tanh(q @ k.mT * 0.125 / 30) * 30
    return scores.masked_fill((gaps(q, k) < 0) | (gaps(q, k) >= window), -torch.inf).softmax(-1) @ v


def without_softmax(q, k, v):
    return (F.silu(q @ k.mT).tril() / k.shape[-2]) @ v


def with_slopes(q, k, v):
    """The first element of the values stands for a learnt slope."""
    scores = q @ k.mT * 0.25 - v[..., :1, :1].abs() * gaps(q, k).abs() / 64
    return (scores + torch.where(gaps(q, k) >= 0, 0, -torch.inf).to(q.dtype)).softmax(-1) @ v


def scaled_queries(q, k, v):
    """Its scores are large, so both passes have to round the queries alike."""
    return (q * 1.7 @ (k * 7).mT).masked_fill(gaps(q, k).abs() > 60, -torch.inf).softmax(-1) @ v


def with_sinks(q, k, v):
    scores = (q @ k.mT * 0.25).masked_fill(gaps(q, k) < 0, -torch.inf)
    return torch.cat([scores, v[:, :1, :1].expand(-1, q.shape[1], 1)], -1).softmax(-1)[..., :-1] @ v


def by_hand(q, k, v):
    scores = (q @ k.mT * 1.7).tanh() * 20
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def rows_with_no_key(q, k, v):
    scores = (q @ k.mT).tanh()
    return scores.masked_fill(gaps(q, k) < 9, torch.finfo(q.dtype).min).softmax(-1) @ v


def clip(a, b, scale):
    logits, labels = a @ b.T * scale.exp(), torch.arange(len(a), device=a.device)
    return F.cross_entropy(logits, labels, reduction="none") + F.cross_entropy(
        logits.T, labels, reduction="none"
    )


def info_nce(a, b, scale):
    logits = scale.exp() * a @ b.T
    return logits.logsumexp(0) + logits.logsumexp(1) - 2 * logits.diagonal()


def siglip(a, b, scale):
    signs = 2 * torch.eye(len(a), device=a.device, dtype=a.dtype) - 1
    return -F.logsigmoid(signs * (a @ b.T * scale.exp() - 2)).sum(-1)


def trained(fn):
    def step(*inputs):
        result = fn(*inputs)
        result.backward(result.detach())

    return step


def largest_output(specs):
    """In elements, of what our kernels stored."""
    sizes = ((spec, output) for spec in specs for output in spec.region.outputs)
    return max(torch.Size(x.subs(spec.region.bind(spec.hints)) for x in y.shape).numel() for spec, y in sizes)


def assert_stores_no_matrix(recorded, pairs):
    assert not [each for each in recorded.launches if each.kind == "extern" and "mm" in each.name]
    assert largest_output(each.spec for each in recorded.launches if each.kind == "ours") < pairs / 3


@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.slow)])
def test_by_default_windowed_capped_attention_trains_with_no_scores(dynamic):
    inputs = [meta(1, 16, 8192, 64, dtype=BF16).requires_grad_() for _ in "qkv"]
    report = explain(trained(lambda q, k, v: windowed(q, k, v, 512)), inputs, dynamic=dynamic)
    assert report.totals.peak_bytes < 6 * inputs[0].nbytes
    assert report.totals.predicted_us < report.inductors_totals.predicted_us / 5
    assert [kernel.spill_bytes for kernel in report.kernels] == [0] * 5


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(
    ("fn", "dtype", "value_width", "dynamic"),
    [
        (scaled_queries, BF16, 16, None),
        pytest.param(windowed, BF16, 16, None, marks=pytest.mark.slow),
        pytest.param(with_sinks, BF16, 16, None, marks=pytest.mark.slow),
        (without_softmax, F16, 24, True),
        pytest.param(windowed, F16, 24, True, marks=pytest.mark.slow),
        pytest.param(windowed, F32, 16, None, marks=pytest.mark.slow),
        pytest.param(with_slopes, BF16, 16, None, marks=pytest.mark.slow),
        pytest.param(by_hand, BF16, 16, None, marks=pytest.mark.slow),
        pytest.param(rows_with_no_key, F16, 16, None, marks=pytest.mark.slow),
    ],
)
def test_attention_and_its_gradients(fn, dtype, value_width, dynamic):
    def build():
        shapes = (2, 131, 16), (2, 150, 16), (2, 150, value_width)
        return fn, [randn(*shape, dtype=dtype).requires_grad_() for shape in shapes]

    assert_stores_no_matrix(run(build, dynamic=dynamic), 2 * 131 * 150)


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(
    ("fn", "dynamic"),
    [
        (clip, None),
        pytest.param(clip, True, marks=pytest.mark.slow),
        pytest.param(info_nce, None, marks=pytest.mark.slow),
        pytest.param(siglip, None, marks=pytest.mark.slow),
    ],
)
def test_a_contrastive_loss_that_has_nearly_learnt_its_pairs(fn, dynamic):
    """Each probability is then near 0 or 1, so the statistics have to be those of the very same logits."""

    def build():
        a = F.normalize(randn(301, 24, dtype=BF16), dim=-1)
        inputs = a, F.normalize(a + randn(301, 24, dtype=BF16, std=0.2), dim=-1), torch.tensor(2.5).cuda()
        return fn, [each.requires_grad_() for each in inputs]

    assert_stores_no_matrix(run(build, dynamic=dynamic), 301 * 301)


@pytest.mark.slow
def test_chunk_loss_spares_a_wide_contrastive_loss_its_similarities():
    inputs = [meta(*shape, dtype=BF16).requires_grad_() for shape in [(16384, 512), (16384, 512), ()]]
    report = explain(trained(clip), inputs, options={"chunk_loss": True})
    assert report.totals.peak_bytes - 2 * inputs[0].nbytes < 512 * MB / 10


@pytest.mark.virtual_gpu
def test_a_mask_that_is_written_before_the_backward_pass():
    """Eager saves the mask's negation, so the caller may change the mask itself."""

    def attend(q, k, v, kept):
        return F.silu(q @ k.mT).masked_fill(~kept, 0) @ v

    def gradients(fn):
        torch.manual_seed(0)
        inputs, kept = [randn(3, 70, 16).requires_grad_() for _ in "qkv"], randn(70, 70) > 0
        result = fn(*inputs, kept)
        kept.logical_not_()
        return torch.autograd.grad(result, inputs, torch.ones_like(result))

    with gpu.recording() as recorded:
        got = gradients(torch.compile(attend, backend="inductor_ext", options={"claim": "all"}))
    assert_stores_no_matrix(recorded, 3 * 70 * 70)
    assert_accurate(
        got,
        gradients(attend),
        gradients(lambda q, k, v, kept: attend(q.double(), k.double(), v.double(), kept)),
    )


@pytest.mark.virtual_gpu
def test_the_gradient_of_a_maximum_keeps_its_scores():
    def build():
        inputs = [randn(150, 16, dtype=F32).requires_grad_() for _ in "ab"]
        return lambda a, b: (z := a @ b.T).amax(0) + z.amax(1), inputs

    recorded = run(build)
    assert (
        largest_output(x.spec for x in recorded.launches if x.kind == "ours" and not x.backward) == 150 * 150
    )
    assert "matmul" in kinds(recorded, backward=True)


@pytest.mark.numerical
@pytest.mark.parametrize(
    "fn",
    [
        lambda z, v: (z.logsumexp(0), z.amax(1), z.square().mean()),
        lambda z, v: F.layer_norm(z, z.shape[-1:]).relu() @ v,
        lambda z, v: (w := z.relu().tril(-3)) / w.sum(-1, keepdim=True) @ v,
        lambda z, v: (z.softmax(0) * z.softmax(1)) @ v,
    ],
    ids=["rows, columns and whole", "a norm between products", "rows that sum to zero", "dual softmax"],
)
def test_statistics_of_any_kind_without_gradients(fn):
    def whole(a, b, v):
        return fn(a @ b.T, v)

    inputs = randn(131, 16), randn(150, 16), randn(150, 8)
    with launches() as seen:
        got = compiled(whole)(*inputs)
    assert largest_output(seen) < 131 * 150 / 3
    assert_accurate(got, whole(*inputs), whole(*(each.double() for each in inputs)))
