"""The fused forms of a transformer's matmuls, which every main loop has to take."""

import torch
import torch.nn.functional as F

from schedules.target import targets
from tests.support.harness import BF16

TARGETS_WITHOUT_FORM_TESTS = [name for name in targets() if name not in ("h100", "a100", "b200")]
"""For the other three, `tests/virtual_gpu/test_forms.py` compiles and runs every form at a real size."""


def rotated(y, cos, sin, interleaved=False):
    y = y.unflatten(-1, (-1, cos.shape[-1]))
    if interleaved:
        turned = torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-y[..., cos.shape[-1] // 2 :], y[..., : cos.shape[-1] // 2]], -1)
    return y * cos[:, None] + turned * sin[:, None]


def normed(h, gain):
    wide = h if h.dtype == torch.float64 else h.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(h.dtype) * gain


def qkv(x, w, v, cos, sin, skip):
    return rotated(F.linear(x, w), cos, sin), rotated(F.linear(x, v[:128]), cos, sin), F.linear(x, v[128:])


def residual_norm_gated(x, w, v, cos, sin, skip):
    h = F.linear(x, w) + skip
    y = normed(h, skip[0])
    return h, F.silu(F.linear(y, w)) * F.linear(y, v)


FORMS = {
    "gated": lambda x, w, v, *_: F.silu(F.linear(x, w)) * F.linear(x, v),
    "gated, one weight": lambda x, w, *_: F.silu((y := F.linear(x, w)).chunk(2, -1)[0]) * y.chunk(2, -1)[1],
    "siblings": lambda x, w, v, *_: (F.linear(x, w).tanh(), F.linear(x, v[:72]) * 2),
    "siblings that lie differently": lambda x, w, v, *_: (y := F.linear(x, w), y.relu(), x @ v),
    "rotary": lambda x, w, v, cos, sin, _: rotated(F.linear(x, w), cos, sin),
    "rotary, interleaved": lambda x, w, v, cos, sin, _: rotated(F.linear(x, w), cos, sin, interleaved=True),
    "siblings with rotary": qkv,
    "residual": lambda x, w, v, cos, sin, skip: F.linear(x, w) + skip,
    "summed products": lambda x, w, v, cos, sin, skip: F.linear(x, w) + skip[:, :72] @ v[:72],
    "a norm of each head": lambda x, w, v, cos, *_: normed(
        F.linear(x, w).unflatten(-1, (-1, 64)), cos[0, :64]
    ),
    "a norm between two": residual_norm_gated,
}


def form_inputs(make, rows, width, head):
    shapes = [(rows, width), (width, width), (width, width), (rows, head), (rows, head), (rows, width)]
    return [make(*shape, dtype=BF16) for shape in shapes]
