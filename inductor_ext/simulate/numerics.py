"""The arithmetic that Triton's interpreter lacks or does otherwise than a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from inductor_ext.simulate.tensor_cores import truncating_dot

_TORCH_NAMES = {"nearbyint": "round"}
_TF32_BITS = np.uint32(0xFFFFE000)
_FLOAT8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_LOG2_E = np.float32(np.log2(np.e))


def _widened(handle: Any) -> np.ndarray:
    """The interpreter holds bfloat16 and FP8 as raw bits."""
    if name := _FLOAT8.get(handle.dtype.scalar.name):
        return torch.from_numpy(np.array(handle.data, np.uint8)).view(name).float().numpy()
    if handle.dtype.scalar != tl.bfloat16:
        return handle.data
    return (handle.data.astype(np.uint32) << 16).view(np.float32)


def _narrowed(data: np.ndarray, dtype: Any) -> Any:
    if name := _FLOAT8.get(dtype.name):  # The instruction saturates.
        limit = torch.finfo(name).max
        codes = torch.from_numpy(np.array(data, np.float32)).clamp(-limit, limit).to(name)
        return TensorHandle(codes.view(torch.uint8).numpy(), dtype)
    if dtype != tl.bfloat16:
        return TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)
    bits = data.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(data), 0x7FC0, nearest_even).astype(np.uint16), dtype)


def _approximate_sqrt(data: np.ndarray) -> np.ndarray:
    """Triton's `sqrt`, and libdevice's, take a denormal float32 for zero."""
    denormal = (data.dtype == np.float32) & (np.abs(data) < np.finfo(np.float32).tiny)
    return np.sqrt(np.where(denormal, data * 0, data))


def builder_repairs(builder: Any) -> dict[str, Callable[..., Any]]:
    """Replacements for methods of the interpreter's builder."""
    binary_op = builder.binary_op

    def cast(source: Any, type: Any, rounding: Any = None) -> Any:
        return _narrowed(_widened(source), type.scalar)

    def binary(left: Any, right: Any, op: Any) -> Any:
        if left.dtype.scalar == tl.bfloat16:
            data = op(_widened(left), _widened(right))
            return TensorHandle(data, tl.int1) if data.dtype == bool else _narrowed(data, tl.bfloat16)
        result = binary_op(left, right, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def dot(a: Any, b: Any, accumulator: Any, precision: Any, imprecise_steps: Any) -> Any:
        dtype = accumulator.data.dtype
        left, right = (_widened(operand).astype(dtype) for operand in (a, b))
        if imprecise_steps and a.dtype.scalar == tl.bfloat16:  # The kernel's accuracy rests on how they add.
            return TensorHandle(truncating_dot(left, right, accumulator.data), accumulator.dtype.scalar)
        if a.dtype.scalar == tl.float32 and precision.name == "TF32":
            left, right = ((operand.view(np.uint32) & _TF32_BITS).view(dtype) for operand in (left, right))
        return TensorHandle(left @ right + accumulator.data, accumulator.dtype.scalar)

    def fma(x: Any, y: Any, z: Any) -> Any:
        return _narrowed(x.data.astype(np.float64) * y.data + z.data, z.dtype.scalar)

    def to_unsigned(source: Any, type: Any) -> Any:
        """The conversion saturates."""
        return _narrowed(np.maximum(_widened(source), 0), type.scalar)

    def exp(x: Any) -> Any:
        """In float32 it is a power of two, whose exponent has been rounded."""
        data = np.exp2(x.data * _LOG2_E) if x.data.dtype == np.float32 else np.exp(x.data)
        return TensorHandle(data, x.dtype.scalar)

    def all_ones(type: Any) -> Any:
        return TensorHandle(~np.zeros(1, interpreter._get_np_dtype(type)), type.scalar)

    return {
        "create_fp_to_ui": to_unsigned,
        "create_exp": exp,
        "create_sqrt": lambda x: TensorHandle(_approximate_sqrt(x.data), x.dtype.scalar),
        "get_all_ones_value": all_ones,
        "cast_impl": cast,
        "create_fp_to_fp": cast,
        "binary_op": binary,
        "create_dot": dot,
        "create_fma": fma,
        "get_bf16": lambda value: _narrowed(np.array([value]), tl.bfloat16),
    }


def pick(items: Any, shift: int, mask: int, flips: int, type: Any) -> Any:
    """The bits above each item count as ones, so that a mask that is too wide gives a wrong number."""
    above = np.uint32(2**32 - 2 ** (8 * items.data.itemsize))
    bits = ((items.data.astype(np.uint32) | above) >> shift & mask ^ flips).astype(np.uint16)
    return TensorHandle(bits.view(interpreter._get_np_dtype(type.scalar)), type.scalar)


def tree_reduce(reduction: Any, tiles: tuple[Any, ...]) -> list[Any]:
    """Merge halves, as a GPU's shuffles do. The interpreter would call the combiner for every element."""
    tiles, axis = reduction.unravel(tiles, reduction.axis)
    data = [tile.handle.data for tile in tiles]
    while data[0].shape[axis] > 1:
        halves = [
            [reduction.to_tensor(half, tile.dtype) for half in np.split(each, 2, axis)]
            for each, tile in zip(data, tiles, strict=True)
        ]
        merged = reduction.combine_fn(*(pair[side] for side in (0, 1) for pair in halves))
        data = [each.handle.data for each in (merged if isinstance(merged, tuple) else (merged,))]
    if not reduction.keep_dims:
        data = [each.squeeze(axis) for each in data]
    return [reduction.to_tensor(each, tile.dtype) for each, tile in zip(data, tiles, strict=True)]


class Libdevice:
    """Stands in for `triton.language.extra.libdevice`, with torch's functions of the same names."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(torch, _TORCH_NAMES.get(name, name))

        def call(*arguments: Any) -> Any:
            operands = [np.array(each.handle.data) for each in arguments]
            if name == "sqrt":
                data = _approximate_sqrt(*operands)
            else:
                data = function(*map(torch.from_numpy, operands)).numpy()
            dtype = tl.int32 if data.dtype == bool else arguments[0].dtype
            is_tile = any(each.type.is_block() for each in arguments)
            return tl.tensor(
                _narrowed(data, dtype), tl.block_type(dtype, list(data.shape)) if is_tile else dtype
            )

        return call
