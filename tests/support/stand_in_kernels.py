"""Run the Triton kernels that Inductor writes, in Triton's interpreter."""

import ctypes
import functools
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import GridExpr
from triton.runtime import interpreter

from inductor_ext.simulate.interpreter import interpreting
from inductor_ext.simulate.numerics import Libdevice


def interpret(autotuner, args):
    """Run the first of the configs that a GPU would have timed."""
    kernel, config, meta = autotuner.fn, autotuner.configs[0], autotuner.inductor_meta
    names = [parameter.name for parameter in kernel.params if not parameter.is_constexpr]
    given = dict(zip([*names, *meta.get("extra_launcher_args", ())], args, strict=True))
    signature = autotuner.triton_meta["signature"]
    arguments = {name: _argument(given[name], signature[name]) for name in names}
    constants = autotuner.triton_meta["constants"] | config.kwargs
    constants = {name: constants[name] for name in kernel.arg_names if name not in arguments}
    kernel.fn.__globals__["libdevice"] = triton_helpers.libdevice = Libdevice()
    with (
        interpreting({"create_atomic_rmw": _atomic}),
        mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce_in_pairs),
    ):
        _interpreted(kernel.fn)[_grid(meta, config, given)](**arguments, **constants)


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _atomic(op, pointers, values, mask, *ordering):
    """The interpreter cannot add bfloat16, as the gradient of an index does. Nothing reads the old values."""
    builder = interpreter.interpreter_builder
    if values.dtype.scalar != tl.bfloat16 or op.name != "FADD":
        for operand in (pointers, values, mask):  # It also reads a broadcast operand as if it were dense.
            operand.data = np.ascontiguousarray(operand.data)
        return type(builder).create_atomic_rmw(builder, op, pointers, values, mask, *ordering)
    active = mask.data.astype(bool)
    addends = torch.from_numpy(values.data[active].view(np.int16)).view(torch.bfloat16)
    for address, addend in zip(pointers.data[active].tolist(), addends, strict=True):
        torch.frombuffer(ctypes.c_uint16.from_address(address), dtype=torch.bfloat16).add_(addend)
    return values


def _reduce_in_pairs(reduction, tiles):
    """The interpreter calls a combiner once for each element, which takes a LayerNorm half a minute."""
    axis, to_tensor = reduction.axis, reduction.to_tensor
    parts = [tile.handle.data for tile in tiles]
    parts = [part.reshape(-1) if axis is None else np.moveaxis(part, axis, 0) for part in parts]
    while len(parts[0]) > 1:
        halves = (
            to_tensor(part[first::2], tile.dtype)
            for first in (0, 1)
            for part, tile in zip(parts, tiles, strict=True)
        )
        combined = reduction.combine_fn.fn(*halves)
        parts = [each.handle.data for each in (combined if isinstance(combined, tuple) else [combined])]
    shape = tiles[0].handle.data.sum(axis, keepdims=reduction.keep_dims).shape
    return [to_tensor(part.reshape(shape), tile.dtype) for part, tile in zip(parts, tiles, strict=True)]


def _grid(meta, config, arguments):
    grid, scope = GridExpr.from_meta(meta, config), dict(arguments)
    for line in grid.prefix:
        exec(line, scope)
    return tuple(eval(str(extent), scope) for extent in (grid.x_grid, grid.y_grid, grid.z_grid))


def _argument(value, signature):
    """Typed as Inductor declared it, since the interpreter would narrow a small int64 to 32 bits."""
    if signature == "constexpr":
        return value
    dtype = tl.str_to_ty(signature, None)
    data = [value.data_ptr() if isinstance(value, torch.Tensor) else value]
    return tl.tensor(interpreter.TensorHandle(np.array(data, interpreter._get_np_dtype(dtype)), dtype), dtype)
