"""Seeded builders of awkward tensors.

Values are drawn and rounded on the CPU, so they are the same on any device. Layouts are made after the move,
which would lose them.
"""

import torch

from tests.support.harness import DEVICE, F32

GENERATOR = torch.Generator()


def rnd(*shape, dtype=F32, std=1.0, mean=0.0):
    return (torch.randn(shape, generator=GENERATOR) * std + mean).to(dtype).to(DEVICE)


def uni(lo, hi, *shape, dtype=F32):
    return (torch.rand(shape, generator=GENERATOR) * (hi - lo) + lo).to(dtype).to(DEVICE)


def ints(lo, hi, *shape, dtype=torch.int64):
    """Whole numbers from lo to hi, both included."""
    return torch.randint(lo, hi + 1, shape, generator=GENERATOR).to(dtype).to(DEVICE)


def weight(k, n, dtype=F32):
    return rnd(k, n, dtype=dtype, std=max(k, 1) ** -0.5)


def leaf(t):
    return t.requires_grad_()


def shifted(t, by):
    """The same values, shape and strides, starting `by` elements into their storage."""
    return t.new_full((t.numel() + by,), torch.nan)[by:].view(t.shape).copy_(t)


def framed(t):
    """A matrix with NaN all round it in memory, so that reading past an edge shows."""
    rows, cols = t.shape
    return t.new_full((rows + 20, cols + 24), torch.nan)[4 : 4 + rows, 8 : 8 + cols].copy_(t)


def far_apart(t, dim):
    """t with its last index along `dim` just over 2**31 elements from its first.

    Each stride fits in int32; only index * stride does not. The view starts 2**31 elements into
    its storage, so an offset that wraps reads wrong values from that storage instead of faulting.
    """
    strides = list(t.select(dim, 0).contiguous().stride())
    strides.insert(dim, (2**31 // (t.size(dim) - 1) // 16 + 1) * 16)
    span = 1 + sum((n - 1) * s for n, s in zip(t.shape, strides, strict=True))
    return t.new_empty(2**31 + span).as_strided(t.shape, strides, 2**31).copy_(t)
