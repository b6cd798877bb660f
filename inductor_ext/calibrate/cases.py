"""What the calibration sweep times. Each group of shapes leans on other constants of the cost model."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_ext.measure.case import Case
from inductor_ext.measure.programs import (
    bias_gelu_residual,
    bias_relu,
    matmul,
    plain,
    reduction,
    row_sum,
    softmax,
    split_float32,
)


def converted(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.to(x.dtype).t()


def _converted(m: int, n: int, k: int, dtype: torch.dtype) -> Case:
    def inputs() -> tuple[Tensor, Tensor]:
        return torch.randn(m, k, dtype=torch.float16), (torch.randn(n, k) * 2).to(dtype)

    return Case(f"converted-{m}x{n}x{k}-{str(dtype).removeprefix('torch.')}", lambda: converted, inputs)


def _batched(batch: int, m: int, n: int, k: int) -> Case:
    def inputs() -> tuple[Tensor, Tensor]:
        return torch.randn(batch, m, k, dtype=torch.float16), torch.randn(batch, k, n, dtype=torch.float16)

    return Case(f"bmm-{batch}x{m}x{n}x{k}", lambda: torch.bmm, inputs)


def attention(batch: int, queries: int, keys: int, width: int) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        shapes = (batch, 32, queries, width), *[(batch, 8, keys, width)] * 2
        return tuple(torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return Case(f"attention-{batch}x{queries}x{keys}x{width}", lambda: attend, inputs)


_ATTENTION = [(1, 1, 4096, 128), (1, 2048, 2048, 128), (16, 1, 1024, 64), (1, 128, 128, 64)]
_CUBES = [(side, side, side) for side in (4096, 64, 1024, 256, 2048, 512, 8192)]
_SHORT_K = [(8192, 3072, 768), (16384, 1024, 256), (65536, 256, 64), (512, 1536, 576)]
_SKINNY = [(16, 4096, 4096), (1, 14336, 4096), (4, 1536, 576), (64, 4096, 14336), (256, 256, 16384)]
_UNALIGNED = [(2047, 3073, 4095), (4096, 1002, 1002), (2048, 50257, 768), (577, 3071, 769), (128, 23, 255)]
_ROWS = [(16384, 4096), (64, 256), (2**19, 128), (2048, 1024), (512, 65536), (4, 2**22)]

_GROUPS = (
    [matmul(plain, *shape) for shape in _CUBES],
    [matmul(plain, *shape) for shape in _SKINNY],
    [matmul(fn, *shape) for shape in _SHORT_K for fn in (plain, bias_gelu_residual)],
    [matmul(plain, *shape) for shape in _UNALIGNED],
    [
        matmul(bias_relu, 4096, 4096, 4096, "nn"),
        _converted(16, 14336, 4096, torch.int8),
        split_float32(4096, 4096, 4096),
        _batched(96, 512, 64, 512),
        _converted(2048, 4096, 1024, torch.float32),
        matmul(plain, 2048, 2048, 2048, "nn", torch.float32),
        _converted(256, 4096, 4096, torch.int8),
        split_float32(2048, 2048, 2048),
        _batched(8, 16, 4096, 512),
        matmul(plain, 512, 512, 512, dtype=torch.float32),
    ],
    [attention(*sizes) for sizes in _ATTENTION],
    [reduction(softmax, *shape) for shape in _ROWS],
    [reduction(row_sum, *shape) for shape in _ROWS],
)


def claimed(cases: Iterable[Case | None]) -> tuple[Case, ...]:
    """No target judges these, and the backend has to take them all."""
    return tuple(
        replace(case, name=f"calibrate-{case.name}", tags=(), options={**case.options, "claim": "all"})
        for case in cases
        if case
    )


CASES = claimed(itertools.chain.from_iterable(itertools.zip_longest(*_GROUPS)))
"""The groups take turns, so that a run that is cut short has some of each."""
SHORT = tuple(case.name for case in CASES[: 2 * len(_GROUPS)])
"""Two of each group."""
