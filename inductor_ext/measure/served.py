"""Layers as they are served: FP8 and 4-bit weights, FP8 products and experts, with inputs for each."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Inputs = Callable[[], tuple[Tensor, ...]]
GROUP = 128
"""How many weights along K share a scale. A block of FP8 weights has as many rows."""
_FP8 = torch.float8_e4m3fn


def _randn(*shape: int, std: float = 1) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16) * std


def fp8_weights(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    blocks = weight.to(scales.dtype).view(len(scales), GROUP, -1, GROUP) * scales[:, None, :, None]
    return F.linear(x, blocks.view(weight.shape).to(x.dtype))


def fp8_weights_inputs(m: int, n: int, k: int) -> Inputs:
    return lambda: (_randn(m, k), _randn(n, k).to(_FP8), (torch.rand(n // GROUP, k // GROUP) + 0.5) * k**-0.5)


def _codes(packed: Tensor) -> Tensor:
    """Four bits each, the lowest first, in groups along K."""
    if packed.dtype == torch.uint8:
        codes = torch.stack([packed & 15, packed >> 4], -1)
    else:
        codes = (packed[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)) & 15
    return codes.view(len(packed), -1, GROUP)


def four_bit_weights(x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return F.linear(x, ((_codes(packed).to(x.dtype) - zeros) * scales).flatten(1))


def four_bit_inputs(m: int, n: int, k: int, dtype: torch.dtype = torch.uint8) -> Inputs:
    def inputs() -> tuple[Tensor, ...]:
        packed = torch.randint(256, (n, k // 2), dtype=torch.uint8).view(dtype)
        zeros = torch.randint(6, 10, (n, k // GROUP, 1)).bfloat16()
        return _randn(m, k), packed, _randn(n, k // GROUP, 1, std=k**-0.5 / 4), zeros

    return inputs


def column_packed_weights(x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """As AWQ stores them: a word holds eight neighbours along N, the even ones first, and so do the zeros."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)[[0, 4, 1, 5, 2, 6, 3, 7]]
    codes, zero = (((words[..., None] >> shifts) & 15).flatten(1) for words in (packed, zeros))
    return x @ ((codes - zero.repeat_interleave(GROUP, 0)) * scales.repeat_interleave(GROUP, 0))


def column_packed_inputs(m: int, n: int, k: int) -> Inputs:
    def words(rows: int) -> Tensor:
        return torch.randint(256, (rows, n // 2), dtype=torch.uint8).view(torch.int32)

    return lambda: (_randn(m, k), words(k), _randn(k // GROUP, n, std=k**-0.5 / 4), words(k // GROUP))


def table_weights(x: Tensor, packed: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    return F.linear(x, (table[_codes(packed).long()] * scales).flatten(1).to(x.dtype))


def table_inputs(m: int, n: int, k: int) -> Inputs:
    return lambda: (*four_bit_inputs(m, n, k)()[:3], torch.randn(16))


def fp8_product(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor) -> Tensor:
    return F.silu(torch._scaled_mm(x, weight.t(), x_scales, weight_scales, out_dtype=torch.bfloat16))


def fp8_product_inputs(m: int, n: int, k: int) -> Inputs:
    return lambda: (
        _randn(m, k).to(_FP8),
        _randn(n, k).to(_FP8),
        torch.rand(m, 1),
        torch.rand(1, n) * k**-0.5,
    )


def fast_fp8_product(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor) -> Tensor:
    scales = x_scales, weight_scales
    return F.silu(torch._scaled_mm(x, weight.t(), *scales, out_dtype=torch.bfloat16, use_fast_accum=True))


def block_scaled_inputs(m: int, n: int, k: int) -> Inputs:
    """In the layouts that cuBLAS asks for."""

    def inputs() -> tuple[Tensor, ...]:
        scales = torch.rand(k // GROUP, m).t(), torch.rand(n // GROUP, k // GROUP).t() * k**-0.5
        return *fp8_product_inputs(m, n, k)()[:2], *scales

    return inputs


def _gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def gathered_experts(x: Tensor, experts: Tensor, chosen: Tensor) -> Tensor:
    return _gated(torch.bmm(experts[chosen], x[..., None]).squeeze(-1))


def gathered_inputs(m: int, n: int, k: int, experts: int) -> Inputs:
    return lambda: (_randn(m, k), _randn(experts, n, k, std=k**-0.5), torch.randint(experts, (m,)))


def grouped_product(x: Tensor, experts: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(x, experts.mT, offsets)


def layer_of_experts(
    x: Tensor, up: Tensor, down: Tensor, order: Tensor, offsets: Tensor, shares: Tensor
) -> Tensor:
    """After the router: `order` sorts the pairs of a token and one of its experts by expert."""
    hidden = _gated(grouped_product(x[order // shares.shape[1]], up, offsets))
    rows = grouped_product(hidden, down, offsets) * shares.flatten()[order, None]
    return torch.empty_like(rows).index_copy_(0, order, rows).view(*shares.shape, -1).sum(1)


def experts_inputs(tokens: int, width: int, expert_width: int, experts: int, top_k: int) -> Inputs:
    def inputs() -> tuple[Tensor, ...]:
        """Every expert gets as many tokens, give or take one."""
        shares, chosen = (
            torch.rand(tokens, top_k),
            torch.randperm(experts)[torch.arange(tokens * top_k) % experts],
        )
        chosen, order = chosen.sort()
        offsets = (chosen[:, None] <= torch.arange(experts)).sum(0).int()
        up = _randn(experts, 2 * expert_width, width, std=width**-0.5)
        down = _randn(experts, width, expert_width, std=expert_width**-0.5)
        return _randn(tokens, width), up, down, order, offsets, shares.bfloat16()

    return inputs
