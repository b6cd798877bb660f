"""Steps of attention and of recurrent layers as models are served, for the forms and the benchmarks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Inputs = Callable[[], tuple[Tensor, ...]]
_BF16, _PAGE = torch.bfloat16, 16


def _normal(*shapes: tuple[int, ...], dtype: torch.dtype = _BF16) -> tuple[Tensor, ...]:
    return tuple(torch.randn(shape, dtype=dtype) for shape in shapes)


def on_pages(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    """The caches are [page, slot, head, width]."""
    k, v = (cache[table].flatten(1, 2).transpose(1, 2).to(q.dtype) for cache in (keys, values))
    kept = torch.arange(k.shape[2], device=q.device) < lengths[:, None]
    return F.scaled_dot_product_attention(q, k, v, kept[:, None, None], enable_gqa=True)


def pages_inputs(rows: int, keys: int, heads: int = 32, dtype: torch.dtype = _BF16) -> Inputs:
    def draw() -> tuple[Tensor, ...]:
        pages = rows * keys // _PAGE
        q, *caches = _normal((rows, heads, 1, 128), *[(pages, _PAGE, heads // 4, 128)] * 2)
        table, lengths = torch.randperm(pages).view(rows, -1), keys - torch.arange(rows)
        return q, *(cache.to(dtype) for cache in caches), table, lengths

    return draw


def with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    joined = torch.cat([q @ k.mT * 0.125, sinks.view(1, -1, 1, 1).expand(*q.shape[:3], 1)], -1)
    return (joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def sinks_inputs(rows: int, keys: int) -> Inputs:
    return lambda: _normal((rows, 64, 1, 64), (rows, 8, keys, 64), (rows, 8, keys, 64), (64,))


def on_a_latent(q: Tensor, latent: Tensor, rotary: Tensor, weight: Tensor) -> Tensor:
    """Each head's keys and values are expanded from the latent. All heads share the keys' rotary part."""
    keys, values = F.linear(latent, weight).unflatten(-1, (q.shape[1], -1)).transpose(1, 2).chunk(2, -1)
    keys = torch.cat([keys, rotary[:, None].expand(-1, q.shape[1], -1, -1)], -1)
    return F.scaled_dot_product_attention(q, keys, values)


def latent_inputs(
    rows: int, keys: int, heads: int, rank: int = 512, width: int = 128, rotary: int = 64
) -> Inputs:
    def draw() -> tuple[Tensor, ...]:
        shapes = (rows, heads, 1, width + rotary), (rows, keys, rank), (rows, keys, rotary)
        return *_normal(*shapes), torch.randn(2 * heads * width, rank, dtype=_BF16) * rank**-0.5

    return draw


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, state: Tensor) -> Tensor:
    """One step, which updates a state of [row, head, key, value] in place."""
    decayed = state * decay.sigmoid()[..., None, None]
    error = (v - (decayed * k[..., None]).sum(-2)) * rate.sigmoid()[..., None]
    state.copy_(decayed + k[..., None] * error[..., None, :])
    return (state * q[..., None]).sum(-2)


def delta_inputs(rows: int, heads: int = 32, width: int = 128) -> Inputs:
    def draw() -> tuple[Tensor, ...]:
        shapes = *[(rows, heads, width)] * 3, *[(rows, heads)] * 2, (rows, heads, width, width)
        q, k, *rest = _normal(*shapes, dtype=torch.float32)
        return q, F.normalize(k, dim=-1), *rest

    return draw


def short_convolution(x: Tensor, window: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    """One step, which shifts the window of each channel's last inputs in place."""
    joined = torch.cat([window, x[..., None]], -1)
    window.copy_(joined[..., 1:])
    return F.normalize(F.silu((joined * taps).sum(-1)), dim=-1), window


def convolution_inputs(rows: int, channels: int) -> Inputs:
    return lambda: _normal((rows, channels), (rows, channels, 3), (channels, 4))


def mxfp4_weights(x: Tensor, blocks: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    """Two codes of 4 bits to a byte, and a power of two for each 32, as transformers unpacks them."""
    values = x.new_empty(*blocks.shape[:2], 32)
    values[..., 0::2], values[..., 1::2] = table[(blocks & 15).int()], table[(blocks >> 4).int()]
    return F.linear(x, torch.ldexp(values, scales.int()[..., None] - 127).flatten(1).to(x.dtype))


def mxfp4_inputs(m: int, n: int, k: int) -> Inputs:
    def draw() -> tuple[Tensor, ...]:
        blocks = torch.randint(256, (n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 124, (n, k // 32), dtype=torch.uint8)
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=_BF16)
        return *_normal((m, k)), blocks, scales, torch.cat([magnitudes, -magnitudes])

    return draw
