"""CUDA's three fused attentions and their backward passes, written out in float32.

As in those kernels, the probabilities are rounded to the inputs' dtype on their way into the second product.
A result that only a kernel's own backward pass reads, and that ours does not, is `None`.
"""

import torch
import torch.nn.functional as F

aten = torch.ops.aten

_EFFICIENT_ROWS = 32
"""Efficient attention pads its log-sum-exp to a multiple of this."""


class _Attention:
    def __init__(self, q, k, v, bias, dropout_p, is_causal, scale, from_the_end=False):
        """With `from_the_end`, a causal mask aligns the last query with the last key, as flash's does."""
        self.dtype, self.dropout_p = q.dtype, dropout_p
        self.scale = q.shape[-1] ** -0.5 if scale is None else scale
        self.key_heads = k.shape[1]
        self.q = q.float()
        self.k, self.v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = self.q @ self.k.mT * self.scale
        if bias is not None:
            scores += bias
        if is_causal:
            queries, keys = scores.shape[-2:]
            seen = torch.ones(queries, keys, dtype=torch.bool).tril((keys - queries) * from_the_end)
            scores.masked_fill_(~seen, -torch.inf)
        self.scores = scores
        sees_nothing = scores.isneginf().all(-1, keepdim=True)
        self.probabilities = scores.softmax(-1).masked_fill_(sees_nothing, 0)

    def _dropped(self, tensor, seed):
        if not self.dropout_p:
            return tensor
        draws = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed))
        return tensor * (draws >= self.dropout_p) / (1 - self.dropout_p)

    def forward(self):
        """The output, each row's log-sum-exp, and the seed of the dropout."""
        seed = torch.randint(2**62, ()) if self.dropout_p else torch.tensor(0)
        weights = self._dropped(self.probabilities, int(seed)).to(self.dtype).float()
        return weights @ self.v, self.scores.logsumexp(-1), seed

    def backward(self, grad, out, seed):
        """The gradients of the queries, keys, values and scores."""
        grad, seed = grad.float(), int(seed.view(torch.int64).flatten()[0])
        weights = self._dropped(self.probabilities, seed).to(self.dtype).float()
        centred = self._dropped(grad @ self.v.mT, seed) - (grad * out).sum(-1, keepdim=True)
        of_scores = (self.probabilities * centred).to(self.dtype).float()
        of_keys, of_values = (
            each.unflatten(1, (self.key_heads, -1)).sum(2)
            for each in (of_scores.mT @ self.q * self.scale, weights.mT @ grad)
        )
        return of_scores @ self.k * self.scale, of_keys, of_values, of_scores


def _flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    out, log_sum, seed = _Attention(q, k, v, None, dropout_p, is_causal, scale, True).forward()
    return out, log_sum, None, None, None, None, seed, None, None


def _flash_backward(grad, q, k, v, out, log_sum, *rest, scale=None):
    *_, dropout_p, is_causal, seed, _ = rest
    return _Attention(q, k, v, None, dropout_p, is_causal, scale, True).backward(grad, out, seed)[:3]


def _efficient(q, k, v, bias, with_log_sum, dropout_p=0.0, is_causal=False, *, scale=None):
    out, log_sum, seed = _Attention(q, k, v, bias, dropout_p, is_causal, scale).forward()
    padded = F.pad(log_sum, (0, -q.shape[2] % _EFFICIENT_ROWS), value=torch.inf)
    return out, padded if with_log_sum else None, seed, None


def _efficient_backward(
    grad, q, k, v, bias, out, log_sum, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None
):
    *gradients, of_scores = _Attention(q, k, v, bias, dropout_p, is_causal, scale).backward(grad, out, seed)
    return *gradients, of_scores.sum_to_size(bias.shape) if bias is not None and wanted[3] else None


def _cudnn(
    q, k, v, bias, with_log_sum, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None
):
    out, log_sum, seed = _Attention(q, k, v, bias, dropout_p, is_causal, scale).forward()
    return out, log_sum.unsqueeze(-1) if with_log_sum else None, None, None, None, None, seed, None, None


def _cudnn_backward(grad, q, k, v, out, log_sum, seed, offset, bias, *rest, scale=None):
    *_, dropout_p, is_causal = rest
    return _Attention(q, k, v, bias, dropout_p, is_causal, scale).backward(grad, out, seed)[:3]


ATTENTION = {
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
}
