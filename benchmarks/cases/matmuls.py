"""A matmul and the elementwise work after it."""

import torch
import torch.nn.functional as F

from benchmarks.case import Case


def bias_relu(x, weight, bias):
    return F.relu(F.linear(x, weight, bias))


def bias_gelu_residual(x, weight, bias, residual):
    return F.gelu(F.linear(x, weight, bias)) + residual


def scale_silu(x, weight, scale):
    return F.silu(F.linear(x, weight) * scale)


def matmul(fn, m, n, k, layout="nt", dtype=torch.float16):
    """The weight is stored [N, K] in the layout "nt", as `nn.Linear` has it, and [K, N] in "nn"."""

    def inputs():
        weight = torch.randn(n, k, dtype=dtype) if layout == "nt" else torch.randn(k, n, dtype=dtype).t()
        residual = [torch.randn(m, n, dtype=dtype)] if fn is bias_gelu_residual else []
        return torch.randn(m, k, dtype=dtype), weight * k**-0.5, torch.randn(n, dtype=dtype), *residual

    name = f"{fn.__name__}-{m}x{n}x{k}-{layout}-{str(dtype).removeprefix('torch.')}"
    return Case(name, lambda: fn, inputs, ("unaligned" if n % 16 or k % 16 else "aligned",))


UNALIGNED = (
    matmul(bias_gelu_residual, 1000, 1000, 1000),
    matmul(bias_gelu_residual, 2047, 3073, 4095),
    matmul(bias_gelu_residual, 2048, 50257, 768),
    matmul(bias_relu, 2048, 50257, 768, "nn"),
    matmul(bias_relu, 4096, 1002, 1002),
    matmul(bias_relu, 577, 3071, 769, "nn", torch.bfloat16),
    matmul(scale_silu, 8192, 1365, 512, dtype=torch.bfloat16),
    matmul(scale_silu, 16384, 250, 123),
    matmul(bias_gelu_residual, 128, 23, 256),
)
ALIGNED = (
    matmul(bias_gelu_residual, 4096, 4096, 4096),
    matmul(bias_gelu_residual, 16, 4096, 4096),
    matmul(bias_gelu_residual, 8192, 3072, 768, dtype=torch.bfloat16),
    matmul(bias_relu, 1024, 1024, 1024),
    matmul(bias_relu, 16384, 1024, 256, "nn"),
    matmul(scale_silu, 2048, 8192, 2048, dtype=torch.bfloat16),
    matmul(scale_silu, 512, 1536, 576),
    matmul(bias_gelu_residual, 256, 256, 256),
)
