"""Written-out attention that Inductor's patterns would take for another, in training too."""

import pytest
import torch

from tests.support.harness import F32, compiled, launches, randn

pytestmark = [pytest.mark.core, pytest.mark.numerical]
USUAL = (0, 2, 1, 3)


def attention(order=USUAL, dim=-1, fill=None, hidden=0, transposed=(-2, -1)):
    def fn(q, k, v, mask):
        q, k, v = (x.permute(order) for x in (q, k, v))
        scores = (q @ k.transpose(*transposed)).div(8**0.5)
        if fill is not None:
            is_hidden = (mask == hidden).view(8, 1, 1, 8).expand_as(scores)
            scores = scores.masked_fill(is_hidden, torch.full((), fill, device=q.device))
        return scores.softmax(dim) @ v

    return fn


def with_a_bias_and_another_scale(q, k, v, mask):
    return (q @ k.mT / 1.5 + mask.expand(8, 8, 8, 8).float()).softmax(-1) @ v


@pytest.mark.parametrize(
    "fn",
    [
        attention(dim=-2),
        attention(order=(2, 1, 0, 3)),
        attention(transposed=(1, 3)),
        attention(fill=-1.0),
        attention(fill=-torch.inf, hidden=1),
        with_a_bias_and_another_scale,
        lambda q, k, v, mask: (q @ k.mT / (mask[0] + 1).view(8, 1, 1) + mask).softmax(-1) @ v,
        lambda q, k, v, mask: torch.add(q @ k.mT / 8**0.5, mask, alpha=3).softmax(-1) @ v,
    ],
    ids=[
        "dimension",
        "permutation",
        "transposition",
        "fill",
        "comparison",
        "scale",
        "a tensor as scale",
        "alpha",
    ],
)
def test_results_and_gradients_are_eagers(fn, uncached):
    """From torch 2.16 a pattern carries a scale beside a bias, and so may rightly match."""
    torch._dynamo.utils.counters.clear()
    *tensors, grad = (randn(8, 8, 8, 8, dtype=F32).requires_grad_() for _ in range(4))
    mask = torch.eye(8, device=grad.device).flip(0) + torch.eye(8, device=grad.device)
    with launches() as seen:
        results = [each(*tensors, mask) for each in (compiled(fn), fn)]
        got, wanted = ((x, *torch.autograd.grad(x, tensors, grad)) for x in results)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    is_fused = torch._dynamo.utils.counters["inductor"]["fuse_attention"]
    assert seen or (is_fused and fn is with_a_bias_and_another_scale)


def test_a_cast_of_the_probabilities_sets_the_results_dtype():
    def fn(*tensors):
        q, k, v = (x.permute(USUAL) for x in tensors)
        return (q @ k.mT / 8**0.5).float().softmax(-1).half() @ v.half()

    tensors = [randn(8, 8, 8, 8, dtype=F32) for _ in range(3)]
    assert compiled(fn, claim="faster")(*tensors).dtype == torch.float16


@pytest.mark.parametrize(
    "fn",
    [attention(), lambda q, k, v, _: (q @ k.mT / 16).softmax(-1) @ v],
    ids=["heads split", "a scale of its own"],
)
def test_plain_attention_in_training_still_gets_torchs_kernel(fn, uncached):
    torch._dynamo.utils.counters.clear()
    compiled(fn, claim="faster")(*(randn(8, 8, 8, 8, dtype=F32).requires_grad_() for _ in range(3)), None)
    assert torch._dynamo.utils.counters["inductor"]["fuse_attention"]
