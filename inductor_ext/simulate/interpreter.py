"""Run a Triton kernel in Triton's own interpreter, on guarded memory, and leave Triton as it was."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction

from inductor_ext.emit.source import Source
from inductor_ext.errors import SimulationError
from inductor_ext.runtime.toolchain import LANGUAGE_LOCK, load_module
from inductor_ext.simulate.memory import Memory
from inductor_ext.simulate.numerics import Libdevice, builder_repairs, tree_reduce


def simulate(
    source: Source, grid: int, tensors: Sequence[torch.Tensor], inputs: int, sizes: Sequence[int]
) -> None:
    """The first `inputs` tensors are read, and the rest must be written in full."""
    try:
        memory = Memory(source.parameters, tensors, inputs)
        values = [*(buffer.address for buffer in memory.buffers), *sizes]
        arguments = [_scalar(value, each.type) for value, each in zip(values, source.parameters, strict=True)]
        with interpreting(_memory_methods(memory)):
            _interpreted_kernel(source.text, source.name)[(grid,)](*arguments)
        memory.check_written()
    except (SimulationError, InterpreterError) as error:
        cause = error.__cause__ if isinstance(error, InterpreterError) else error
        raise SimulationError(f"{source.name}: {cause}") from cause


def _scalar(value: int, signature: str) -> Any:
    type = tl.str_to_ty(signature, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(type)), type), type)


@functools.lru_cache(maxsize=256)
def _interpreted_kernel(text: str, name: str) -> Any:
    module = load_module(text)
    module["libdevice"] = Libdevice()
    return interpreter.InterpretedFunction(module[name].fn)


def _memory_methods(memory: Memory) -> dict[str, Callable[..., Any]]:
    def spread(handle: Any, pointers: Any) -> np.ndarray:
        return np.broadcast_to(getattr(handle, "data", handle), pointers.data.shape)

    def load(pointers: Any, mask: Any, other: Any, *hints: Any, **named_hints: Any) -> Any:
        dtype = pointers.get_element_ty()
        fill = spread(np.zeros(1) if other is None else other, pointers).astype(
            interpreter._get_np_dtype(dtype)
        )
        return interpreter.TensorHandle(
            memory.load(pointers.data, spread(mask, pointers).astype(bool), fill), dtype
        )

    def store(pointers: Any, values: Any, mask: Any, *hints: Any) -> None:
        memory.store(pointers.data, spread(mask, pointers).astype(bool), spread(values, pointers))

    return {"create_masked_load": load, "create_masked_store": store}


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def interpreting(methods: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Make the interpreter usable without `TRITON_INTERPRET`, with some of its builder's methods replaced."""
    builder, patch_tensor = interpreter.interpreter_builder, interpreter._patch_lang_tensor

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _rewritten(function.fn)(*args, **kwargs)

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    with LANGUAGE_LOCK, contextlib.ExitStack() as stack:
        options = dataclasses.replace(builder.options, sanitize_overflow=False, debug=True)
        stack.enter_context(
            mock.patch.dict(vars(builder), builder_repairs(builder) | methods, options=options)
        )
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor_and_index))
        stack.enter_context(mock.patch.object(interpreter.ReduceOps, "generic_reduce", tree_reduce))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", call))
        stack.enter_context(np.errstate(all="ignore"))
        # Library functions such as tl.sum are written against tl.core, which the kernel does not import.
        stack.callback(interpreter._patch_lang(tl.standard.zeros.fn).restore)
        yield
