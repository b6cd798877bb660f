"""A cast that loses something is kept where it was written, and what eager rounds alike is rounded alike."""

import pytest
import torch
import torch.nn.functional as F

from tests.conditions.running import heads, kinds, labels, run
from tests.support.harness import BF16, F32, randn
from tests.virtual_gpu import gpu

pytestmark = pytest.mark.virtual_gpu
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

LOSSY = {
    "int32": lambda x: x.int().to(x.dtype),
    "bool": lambda x: x.relu().bool().to(x.dtype),
    "e5m2": lambda x: x.float().to(E5M2).to(x.dtype),
    "floor": lambda x: x.div(2, rounding_mode="floor"),
}


def with_residual(y):
    return y + (y @ y.mT * 0.1).softmax(-1) @ y


def with_mask(y):
    return (y @ y.mT * 0.1).masked_fill(y[..., 0][..., None, :] > 1, -1e4).softmax(-1) @ y


@pytest.mark.parametrize(
    ("attend", "loss"),
    [*((with_residual, name) for name in LOSSY), (with_mask, "int32"), (with_mask, "e5m2")],
)
def test_a_lossy_operand_that_something_else_reads(attend, loss):
    def build():
        return (lambda x: attend(LOSSY[loss](x))), (randn(1, 2, 5, 16, dtype=F32, std=2),)

    assert "attention" in kinds(run(build))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_probabilities_are_divided_before_they_are_cast_to_fp8(dtype):
    def attend(q, k, v):
        return (q @ k.mT * 0.1).softmax(-1).to(dtype).to(v.dtype) @ v

    recorded = gpu.run(lambda: (attend, heads(5, 200)), options={"claim": "all"})
    assert kinds(recorded)
    # A probability at a tie may round the other way. Rounding before the division is off by 3% or more.
    assert (recorded.result - recorded.eager).norm() < 2e-3 * recorded.eager.norm()


def confident_head():
    """One logit of each row stands far above the rest, and most labels name it."""
    w, top = F.normalize(randn(600, 64, dtype=F32), dim=-1), labels(32, 600)
    chosen = torch.where(torch.arange(32).cuda() % 4 == 0, labels(32, 600), top)
    return (w[top] * (66 + 25 * torch.rand(32, 1).cuda())).to(BF16), w.to(BF16), chosen[:, None]


LOG_PROBABILITIES = {
    "picked": lambda z, y: z.gather(-1, y) - z.logsumexp(-1, keepdim=True),
    "widened": lambda z, y: z.gather(-1, y).float() - z.logsumexp(-1, keepdim=True).float(),
    "negated": lambda z, y: -z.logsumexp(-1, keepdim=True) + z.gather(-1, y),
    "whole": lambda z, y: z - z.logsumexp(-1, keepdim=True),
    "builtin": lambda z, y: z.log_softmax(-1).gather(-1, y),
}


@pytest.mark.parametrize("form", LOG_PROBABILITIES)
def test_no_log_probability_is_above_zero(form):
    recorded = run(lambda: (lambda h, w, y: LOG_PROBABILITIES[form](h @ w.t() / 0.7, y), confident_head()))
    assert "matmul" in kinds(recorded)
    assert recorded.result.max() == 0


def test_some_element_equals_the_maximum():
    def is_top(h, w, _):
        z = h @ w.t() / 0.7 + 0.3
        return (z == z.amax(-1, keepdim=True)).sum(-1)

    recorded = run(lambda: (is_top, confident_head()))
    assert "matmul" in kinds(recorded)
    assert recorded.result.tolist() == [1] * 32


@pytest.mark.parametrize(
    ("scale", "options"),
    [(1, {"chunk_loss": True, "claim": "faster"}), (1, {"chunk_loss": True}), (0.3, {})],
    ids=["split", "pieces", "fused multiply-add"],
)
def test_a_maximums_gradient_finds_its_logit(scale, options):
    def margin(h, w, y):
        z = h @ w.t() if scale == 1 else h @ w.t() * scale + 0.1
        return z.amax(-1) - z.gather(-1, y[:, None])[:, 0]

    def build():
        h, w = randn(128, 512, dtype=F32).requires_grad_(), randn(1024, 512, dtype=F32, std=512**-0.5)
        return margin, (h, w, labels(128, 1024))

    assert kinds(run(build, **options))
