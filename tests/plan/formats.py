"""Narrow weights, as people unpack them. Each format gives a function of its tensors, and draws those."""

import torch
import torch.nn.functional as F

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
GROUP = 32


def fp8(n, k, dtype=E4M3):
    return (torch.randn(n, k) * 4).to(dtype)


def nibbles(n, k):
    return torch.randint(256, (n, k // 2), dtype=torch.uint8)


def words(n, k):
    return nibbles(n, k).view(torch.int32)


def scales(*shape, dtype=torch.float32):
    return ((torch.rand(shape) + 0.5) / 32).to(dtype)


def of_groups(n, k):
    """Scales and zeros."""
    return scales(n, k // GROUP, dtype=torch.bfloat16), torch.randint(16, (n, k // GROUP)).bfloat16()


def in_groups(codes, scale, zero, dtype):
    grouped = codes.reshape(len(codes), -1, GROUP).to(dtype)
    return ((grouped - zero[..., None]) * scale[..., None]).flatten(1)


def shifts(like):
    return torch.arange(0, 32, 4, dtype=torch.int32, device=like.device)


def by_blocks(dtype, w, scale):
    """The blocks at the edges are not whole."""
    spread = scale.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
    return (w.to(scale.dtype) * spread[: len(w), : w.shape[1]]).to(dtype)


def assigned(dtype, w, scale, zero):
    codes = torch.empty(len(w), 2 * w.shape[1], dtype=torch.uint8, device=w.device)
    codes[:, ::2], codes[:, 1::2] = w & 15, w >> 4
    return in_groups(codes, scale, zero, dtype)


def assigned_from_words(dtype, w, scale):
    codes = torch.zeros(len(w), 8 * w.shape[1], dtype=torch.int32, device=w.device)
    for i in range(8):
        codes[:, i::8] = (w >> 4 * i) & 15
    return ((codes - 8).to(torch.int8).to(dtype).view(len(w), -1, GROUP) * scale[..., None]).flatten(1)


def down_the_columns(dtype, w, scale, zeros):
    """Eight along K in a word of a [K / 8, N] matrix, with zeros that are packed along N."""
    codes = ((w[:, None] >> shifts(w)[:, None]) & 15).reshape(-1, GROUP, w.shape[1])
    zero = ((zeros[..., None] >> shifts(w)) & 15).flatten(1) + 1
    return ((codes - zero[:, None]) * scale[:, None]).flatten(0, 1).t()


def across_the_columns(dtype, w, scale):
    codes = ((w[..., None] >> shifts(w)) & 15).flatten(1)
    return ((codes - 8) * scale.repeat_interleave(GROUP, 0)).t()


def reordered(dtype, w, scale):
    order = torch.arange(8 * w.shape[1], dtype=torch.int32, device=w.device).view(-1, 8)[
        :, [0, 4, 1, 5, 2, 6, 3, 7]
    ]
    codes = ((w[..., None] >> shifts(w)).to(torch.int8).flatten(1))[:, order.view(-1)] & 15
    return ((codes - 8) * scale.repeat_interleave(GROUP, 0)).t()


def from_a_table(dtype, w, scale, table):
    codes = torch.stack([w >> 4, w & 15], -1).long()
    return (table[codes].view(-1, GROUP) * scale.view(-1, 1)).view(len(w), -1).to(dtype)


def by_index(dtype, w, scale):
    k = torch.arange(2 * w.shape[1], device=w.device)
    return (((w[:, k // 2] >> (k % 2 * 4)) & 15) * scale[:, k // GROUP]).to(dtype)


def padded_and_cropped(dtype, w, scale):
    (n, k), (rows, columns) = w.shape, scale.shape
    whole = F.pad(w.to(scale.dtype), (0, columns * 48 - k, 0, rows * 48 - n)).view(rows, 48, columns, 48)
    return (whole * scale[:, None, :, None]).view(rows * 48, -1)[:n, :k].to(dtype)


def bf16_scales(*shape):
    return scales(*shape, dtype=torch.bfloat16)


FORMATS = {
    "e4m3 by tensor": (lambda dtype, w, s: w.to(dtype) * s.to(dtype), lambda n, k: (fp8(n, k), scales())),
    "e5m2 by channel": (
        lambda dtype, w, s: (w.to(s.dtype) * s).to(dtype),
        lambda n, k: (fp8(n, k, E5M2), scales(n, 1)),
    ),
    "e4m3 by block": (by_blocks, lambda n, k: (fp8(n, k), scales(-(-n // GROUP), -(-k // GROUP)))),
    "e4m3, padded": (padded_and_cropped, lambda n, k: (fp8(n, k), scales(-(-n // 48), -(-k // 48)))),
    "bytes, by index": (by_index, lambda n, k: (nibbles(n, k), scales(n, k // GROUP))),
    "bytes, low first": (
        lambda dtype, w, *rest: in_groups(torch.stack([w & 15, w >> 4], -1), *rest, dtype),
        lambda n, k: (nibbles(n, k), *of_groups(n, k)),
    ),
    "bytes, by division": (
        lambda dtype, w, *rest: in_groups(torch.stack([w // 16, w % 16], -1), *rest, dtype),
        lambda n, k: (nibbles(n, k), *of_groups(n, k)),
    ),
    "bytes, assigned": (assigned, lambda n, k: (nibbles(n, k), *of_groups(n, k))),
    "bytes, in halves": (
        lambda dtype, w, *rest: in_groups(torch.cat([w & 15, w >> 4], -1), *rest, dtype),
        lambda n, k: (nibbles(n, k), *of_groups(n, k)),
    ),
    "bytes, in halves of a group": (
        lambda dtype, w, *rest: in_groups(
            torch.cat([(b := w.view(len(w), -1, GROUP // 2)) & 15, (b & 0xF0) >> 4], -1), *rest, dtype
        ),
        lambda n, k: (nibbles(n, k), *of_groups(n, k)),
    ),
    "signed bytes by channel": (
        lambda dtype, w, s: torch.stack([(w << 4) >> 4, w >> 4], -1).flatten(1).to(dtype) * s,
        lambda n, k: (nibbles(n, k).view(torch.int8), bf16_scales(n, 1)),
    ),
    "words, high first": (
        lambda dtype, w, *rest: in_groups((w[..., None] >> shifts(w).flip(0)) & 15, *rest, dtype),
        lambda n, k: (words(n, k), *of_groups(n, k)),
    ),
    "words, stacked": (
        lambda dtype, w, *rest: in_groups(
            torch.stack([(w >> 4 * i) & 15 for i in range(8)], -1), *rest, dtype
        ),
        lambda n, k: (words(n, k), *of_groups(n, k)),
    ),
    "words, assigned": (assigned_from_words, lambda n, k: (words(n, k), bf16_scales(n, k // GROUP))),
    "words as bytes": (
        lambda dtype, w, *rest: in_groups(
            torch.stack([(b := w.view(torch.uint8)) & 15, b >> 4], -1), *rest, dtype
        ),
        lambda n, k: (words(n, k), *of_groups(n, k)),
    ),
    "words down the columns": (
        down_the_columns,
        lambda n, k: (words(n, k).t().contiguous(), bf16_scales(k // GROUP, n), words(k // GROUP, n)),
    ),
    "words across the columns": (across_the_columns, lambda n, k: (words(k, n), bf16_scales(k // GROUP, n))),
    "words, reordered": (reordered, lambda n, k: (words(k, n), bf16_scales(k // GROUP, n))),
    "a table": (from_a_table, lambda n, k: (nibbles(n, k), scales(n * k // GROUP), torch.randn(16))),
}


def layer_of(name):
    return lambda x, *stored: F.linear(x, FORMATS[name][0](x.dtype, *stored))
