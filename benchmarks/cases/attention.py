"""Attention alone, with 32 heads of queries on 8 of keys and values."""

import torch
import torch.nn.functional as F

from inductor_ext.measure import served_attention
from inductor_ext.measure.case import Case

_WINDOW, _CAP = 512, 30


def _gaps(q, k):
    return torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)


def _repeated(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def on_a_cache(q, k, v, filled):
    """As Hugging Face writes it."""
    kept = torch.arange(k.shape[2], device=k.device)[None] < filled
    return F.scaled_dot_product_attention(q, _repeated(k, q), _repeated(v, q), kept)


def window(q, k, v):
    kept = (_gaps(q, k) >= 0) & (_gaps(q, k) < _WINDOW)
    return F.scaled_dot_product_attention(q, _repeated(k, q), _repeated(v, q), kept)


def capped(q, k, v):
    scores = torch.tanh(q @ _repeated(k, q).mT * q.shape[-1] ** -0.5 / _CAP) * _CAP
    return scores.masked_fill(_gaps(q, k) < 0, -torch.inf).softmax(-1) @ _repeated(v, q)


def windowed_and_capped(q, k, v):
    scores = torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / _CAP) * _CAP
    return scores.masked_fill((_gaps(q, k) < 0) | (_gaps(q, k) >= _WINDOW), -torch.inf).softmax(-1) @ v


def attention(fn, queries, keys, width=128, heads=32):
    def inputs():
        shapes = (heads, queries), (heads // 4, keys), (heads // 4, keys)
        tensors = tuple(torch.randn(1, *shape, width, dtype=torch.bfloat16) for shape in shapes)
        return (*tensors, torch.tensor(keys)) if fn is on_a_cache else tensors

    tags = ("decoding-attention", "memory-bound") if fn is on_a_cache else ()
    return Case(f"attention-{fn.__name__}-{queries}x{keys}x{width}", lambda: fn, inputs, tags)


def served(fn, inputs, sizes, *tags):
    return Case(f"attention-{fn.__name__}-{sizes}", lambda: fn, inputs, tags)


def half_padding():
    q, k, v = torch.randn(3, 8, 12, 2048, 64, dtype=torch.bfloat16)
    return q.clone(), k.clone(), v.clone(), (torch.arange(2048) < 1024).repeat(8, 1, 2048, 1)


CASES = (
    *(attention(on_a_cache, 1, keys) for keys in (4096, 32768)),
    *(attention(fn, 4096, 4096) for fn in (window, capped)),
    served(served_attention.on_pages, served_attention.pages_inputs(16, 4096), "16x4096", "paged"),
    served(served_attention.with_sinks, served_attention.sinks_inputs(16, 4096), "16x4096"),
    served(served_attention.on_a_latent, served_attention.latent_inputs(1, 4096, 128), "1x4096", "latent"),
    Case(
        "attention-padded-8x2048",
        lambda: F.scaled_dot_product_attention,
        half_padding,
        options={"claim": "all"},
    ),
)
