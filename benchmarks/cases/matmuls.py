"""A matmul and the elementwise work after it."""

from dataclasses import replace

import torch

from inductor_ext.measure.case import Case
from inductor_ext.measure.programs import (
    bias_gelu,
    bias_gelu_residual,
    bias_relu,
    gated,
    int8_weights,
    matmul,
    plain,
    scale_silu,
)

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
SKINNY = (
    *(
        matmul(fn, m, n, k, dtype=torch.bfloat16, tags=("skinny", "memory-bound"))
        for fn, m in ((plain, 1), (plain, 16), (int8_weights, 4))
        for n, k in ((4096, 4096), (14336, 4096), (4096, 14336))
    ),
    matmul(plain, 256, 256, 65536, tags=("long-k",)),
    matmul(bias_relu, 64, 768, 16384, "nn", tags=("long-k",)),
)


def in_gluon(case, barriers="pruned"):
    options = {"gluon": True, "claim": "all", "barriers": barriers}
    return replace(case, name=f"gluon-{barriers}-{case.name}", options=options)


GLUON = (
    *(in_gluon(matmul(plain, 8192, 8192, k, tags=("gluon-plain",))) for k in (2048, 4096, 16384)),
    *(in_gluon(matmul(bias_gelu, 8192, 8192, k, tags=("gluon-fused",))) for k in (512, 1024)),
    *(
        in_gluon(matmul(bias_gelu_residual, 1000, 1000, 1000, tags=("barriers",)), barriers)
        for barriers in ("pruned", "pessimistic")
    ),
)


def gated_layer(m, n, k):
    def inputs():
        weights = (torch.randn(n, k, dtype=torch.bfloat16) * k**-0.5 for _ in range(2))
        return torch.randn(m, k, dtype=torch.bfloat16), *weights

    return Case(f"gated-{m}x{n}x{k}", lambda: gated, inputs, ("tma-gated",), {"claim": "all"})


TMA = (
    *(gated_layer(*shape) for shape in ((4096, 14336, 4096), (8192, 8192, 2048))),
    *(
        replace(case, name=f"tma-{case.name}", options={"claim": "all"})
        for case in (
            matmul(bias_gelu, *shape, tags=("tma-fused",))
            for shape in ((4096, 4096, 4096), (8192, 8192, 1024))
        )
    ),
)
