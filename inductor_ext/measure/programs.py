"""Plain PyTorch functions, and the cases that give them inputs."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_ext.measure.case import Case

_EPSILON = 1e-5
_randn = functools.partial(torch.randn, dtype=torch.bfloat16)


def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight)


def bias_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.relu(F.linear(x, weight, bias))


def bias_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


def bias_gelu_residual(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias)) + residual


def scale_silu(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return F.silu(F.linear(x, weight) * scale)


def int8_weights(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype)) * scale


def gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def matmul(
    fn: Callable[..., Tensor],
    m: int,
    n: int,
    k: int,
    layout: str = "nt",
    dtype: torch.dtype = torch.float16,
    tags: tuple[str, ...] = (),
) -> Case:
    """The weight is stored [N, K] in the layout "nt", as `nn.Linear` has it, and [K, N] in "nn"."""

    def inputs() -> tuple[Tensor, ...]:
        weight = torch.randn(n, k, dtype=dtype) if layout == "nt" else torch.randn(k, n, dtype=dtype).t()
        residual = [torch.randn(m, n, dtype=dtype)] if fn is bias_gelu_residual else []
        weight = (weight * 20).to(torch.int8) if fn is int8_weights else weight * k**-0.5
        return torch.randn(m, k, dtype=dtype), weight, torch.randn(n, dtype=dtype), *residual

    name = f"{fn.__name__}-{m}x{n}x{k}-{layout}-{str(dtype).removeprefix('torch.')}"
    return Case(name, lambda: fn, inputs, tags or ("unaligned" if n % 16 or k % 16 else "aligned",))


def split_float32(m: int, n: int, k: int) -> Case:
    case = matmul(plain, m, n, k, dtype=torch.float32, tags=("split-float32",))
    return replace(case, name=f"split-{case.name}", options={"split_float32": True})


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def row_sum(x: Tensor) -> Tensor:
    return x.sum(-1)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, _EPSILON)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, list(weight.shape), weight, _EPSILON)


def residual_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return total, rms_norm(total, weight)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def token_losses(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    logits = F.linear(x, weight)
    return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), labels, reduction="none")


def head_inputs(tokens: int, width: int, vocabulary: int) -> Callable[[], tuple[Tensor, ...]]:
    def inputs() -> tuple[Tensor, ...]:
        x, weight = (torch.randn(rows, width, dtype=torch.bfloat16) for rows in (tokens, vocabulary))
        return x, weight * width**-0.5, torch.randint(vocabulary, (tokens,))

    return inputs


def layer_norm_backward(
    gradient: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, ...]:
    """The op that autograd calls, on its own, so that no forward pass is timed."""
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(gradient, x, weight.shape, mean, rstd, weight, bias, [True, True, True])


def _backward_inputs(rows: int, length: int) -> tuple[Tensor, ...]:
    x, weight, bias = _randn(rows, length), _randn(length), _randn(length)
    _, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, bias, _EPSILON)
    return _randn(rows, length), x, mean, rstd, weight, bias


INPUTS: dict[Callable[..., Any], Callable[[int, int], tuple[Tensor, ...]]] = {
    softmax: lambda rows, length: (_randn(rows, length),),
    row_sum: lambda rows, length: (_randn(rows, length),),
    layer_norm: lambda rows, length: (_randn(rows, length), _randn(length), _randn(length)),
    rms_norm: lambda rows, length: (_randn(rows, length), _randn(length)),
    residual_norm: lambda rows, length: (_randn(rows, length), _randn(rows, length), _randn(length)),
    cross_entropy: lambda rows, length: (_randn(rows, length), torch.randint(length, (rows,))),
    layer_norm_backward: _backward_inputs,
}


def reduction(fn: Callable[..., Any], rows: int, length: int, *tags: str) -> Case:
    """Over the rows of a bfloat16 matrix."""
    inputs = functools.partial(INPUTS[fn], rows, length)
    return Case(f"{fn.__name__}-{rows}x{length}", lambda: fn, inputs, ("reduction", "memory-bound", *tags))
