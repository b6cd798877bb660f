"""Ops that the CPU lacks, or computes otherwise than CUDA does.

A substitute gives only values. Their dtypes and strides are those of the op on meta tensors, or in `LAYOUTS`.
"""

import functools

import torch
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

_SCALED_BLOCK = 128


def _widened(tensor):
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _in_float32(op):
    """CUDA keeps float32 until the result is stored. The CPU may round sooner, and is slow in 16 bits."""

    @functools.wraps(op)
    def widened(*args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        kwargs.pop("out_dtype", None)
        return op(*(each for each in args if not isinstance(each, torch.dtype)), **kwargs)

    return widened


def _scaled(operand, scale):
    """A scale is for the tensor, for each row or column, or for each block."""
    if scale.dtype != torch.float32:
        raise NotImplementedError(f"the virtual GPU has no product with scales in {scale.dtype}")
    for dim, count in enumerate(scale.shape):
        if count not in (1, operand.shape[dim]):
            scale = scale.repeat_interleave(_SCALED_BLOCK, dim).narrow(dim, 0, operand.shape[dim])
    return operand.float() * scale


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    if scale_result is not None:
        raise NotImplementedError("the virtual GPU does not scale a product's result")
    product = _scaled(a, scale_a) @ _scaled(b, scale_b)
    return product if bias is None else product + bias


def _scaled_mm_v2(a, b, scales_a, recipe_a, swizzle_a, scales_b, recipe_b, swizzle_b, bias, *rest):
    if not {*recipe_a, *recipe_b} <= {0, 1}:
        raise NotImplementedError("of scaled_mm's recipes, the virtual GPU has those for tensors and rows")
    return _scaled_mm(a, b, *scales_a, *scales_b, bias)


def _grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """Rows past the last group are left unwritten on a GPU, so here they are NaN."""
    a, b = a.float(), b.float()
    if bias is not None:
        raise RuntimeError("Bias not supported yet")
    if offs is None:
        return a @ b
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if a.ndim == b.ndim == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    result = a.new_full((a.shape[-2], b.shape[-1]), torch.nan)
    for index, group in enumerate(groups):
        if a.ndim == 2:
            result[group] = a[group] @ b[index]
        else:
            result[:, group] = a[index] @ b[:, group]
    return result


SUBSTITUTES = {
    aten._scaled_mm: _scaled_mm,
    aten._scaled_mm_v2: _scaled_mm_v2,
    aten._grouped_mm: _grouped_mm,
    aten.histc: lambda x, *bins, **limits: torch.histc(x.double(), *bins, **limits),
    aten.ldexp: lambda x, exponent: torch.ldexp(_widened(x), exponent),
    aten._softmax: lambda x, dim, half_to_float: _widened(x).softmax(dim),
    aten._log_softmax: lambda x, dim, half_to_float: _widened(x).log_softmax(dim),
    aten._softmax_backward_data: lambda grad, y, dim, dtype: _softmax_backward(
        aten._softmax_backward_data, grad, y, dim
    ),
    aten._log_softmax_backward_data: lambda grad, y, dim, dtype: _softmax_backward(
        aten._log_softmax_backward_data, grad, y, dim
    ),
    **{
        op: _in_float32(op)
        for op in (
            *(aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution, aten.convolution_backward),
            *(aten.native_layer_norm, aten.native_layer_norm_backward),
        )
    },
}


def _softmax_backward(op, grad, y, dim):
    y = _widened(y)
    return op(_widened(grad), y, dim, y.dtype)


def _cudnns_format(x, weight):
    formats = {suggest_memory_format(each) for each in (x, weight)} - {torch.contiguous_format}
    return next(iter(formats), torch.contiguous_format)


def _convolution_layout(x, weight, *rest):
    return aten.convolution(x, weight, *rest).contiguous(memory_format=_cudnns_format(x, weight))


def _convolution_backward_layout(grad, x, weight, bias_shape, *rest):
    *_, (for_x, for_weight, for_bias) = rest
    memory_format = _cudnns_format(x, weight)
    return (
        torch.empty_like(x, memory_format=memory_format) if for_x else None,
        torch.empty_like(weight, memory_format=memory_format) if for_weight else None,
        grad.new_empty(grad.shape[1]) if for_bias else None,
    )


LAYOUTS = {
    aten.convolution.default: _convolution_layout,
    aten.convolution_backward.default: _convolution_backward_layout,
}
