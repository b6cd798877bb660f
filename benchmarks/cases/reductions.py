"""Reductions over the rows of a bfloat16 matrix."""

import functools

import torch
import torch.nn.functional as F

from benchmarks.case import Case

ROW_LENGTHS = (64, 256, 1024, 4096, 16384, 65536, 262144)
_ELEMENTS = 2**27  # 256 MiB, five times an H100's L2 cache
_LONGEST_ROW_ON_CHIP = 32768  # As float32, half of one multiprocessor's registers
_EPSILON = 1e-5

_randn = functools.partial(torch.randn, dtype=torch.bfloat16)


def softmax(x):
    return x.softmax(-1)


def row_sum(x):
    return x.sum(-1)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, _EPSILON)


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, _EPSILON)


def residual_norm(x, residual, weight):
    total = x + residual
    return total, rms_norm(total, weight)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


def layer_norm_backward(gradient, x, mean, rstd, weight, bias):
    """The op that autograd calls, on its own, so that no forward pass is timed."""
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(gradient, x, weight.shape, mean, rstd, weight, bias, [True, True, True])


def _backward_inputs(rows, length):
    x, weight, bias = _randn(rows, length), _randn(length), _randn(length)
    _, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, bias, _EPSILON)
    return _randn(rows, length), x, mean, rstd, weight, bias


INPUTS = {
    softmax: lambda rows, length: (_randn(rows, length),),
    row_sum: lambda rows, length: (_randn(rows, length),),
    layer_norm: lambda rows, length: (_randn(rows, length), _randn(length), _randn(length)),
    rms_norm: lambda rows, length: (_randn(rows, length), _randn(length)),
    residual_norm: lambda rows, length: (_randn(rows, length), _randn(rows, length), _randn(length)),
    cross_entropy: lambda rows, length: (_randn(rows, length), torch.randint(length, (rows,))),
    layer_norm_backward: _backward_inputs,
}


def reduction(fn, rows, length, *tags):
    inputs = functools.partial(INPUTS[fn], rows, length)
    return Case(f"{fn.__name__}-{rows}x{length}", lambda: fn, inputs, ("reduction", "memory-bound", *tags))


def sweep(*functions):
    return tuple(
        reduction(
            fn, _ELEMENTS // length, length, "on-chip" if length <= _LONGEST_ROW_ON_CHIP else "streamed"
        )
        for length in ROW_LENGTHS
        for fn in functions
    )


LONG_ROWS = tuple(
    reduction(fn, rows, length, "long-rows")
    for rows, length in ((4, 2**22), (32, 2**20))
    for fn in (softmax, row_sum, layer_norm, rms_norm, cross_entropy)
)
