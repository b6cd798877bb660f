"""Borrow Triton's own interpreter, and leave Triton as it was."""

import contextlib
import dataclasses
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from inductor_ext.runtime.toolchain import FILE_PREFIX, LANGUAGE_LOCK
from inductor_ext.simulate.numerics import builder_repairs, tree_reduce


def tile(data: np.ndarray, dtype: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def scalar(value: int, signature: str) -> Any:
    type = tl.str_to_ty(signature, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(type)), type), type)


def number(value: Any) -> int:
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else value)


@dataclasses.dataclass(frozen=True)
class Line:
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"line {self.number} (`{self.text}`)"


def current_line() -> Line:
    """The line of the kernel that is running."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(FILE_PREFIX):
        frame = frame.f_back
    assert frame is not None
    return Line(frame.f_code.co_filename, frame.f_lineno)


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
