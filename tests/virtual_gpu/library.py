"""Python's end of the preloaded library: what `native/device.h` exports, and the functions that it calls."""

import ctypes
import functools
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p

import torch

_LIBRARY = ctypes.PyDLL("libcuda.so.1")
_GRID, _PARAMETERS = POINTER(c_uint), POINTER(c_void_p)
_CALLBACK_TYPES = (
    CFUNCTYPE(c_int, c_void_p, c_char_p, POINTER(c_uint64)),
    CFUNCTYPE(c_int, c_uint64, c_char_p, _GRID, c_uint, c_uint, c_bool, c_uint64, _PARAMETERS),
    CFUNCTYPE(c_int, c_uint64, c_uint64),
)
_KEPT_ALIVE = []


def _function(name, result, *arguments):
    function = getattr(_LIBRARY, f"virtual_gpu_{name}")
    function.restype, function.argtypes = result, arguments
    return function


capture = _function("capture", c_uint64, c_uint64)
"""The number of the graph that a stream is being captured into, or zero."""
count_launch = _function("count_launch", c_uint32, c_uint64)
"""Counts one more launch on a stream, and gives its number."""
awaited = _function("awaited", c_uint32, c_uint64, c_uint64)
"""How many of the second stream's launches the first has waited for."""
_fail = _function("fail", c_int, c_char_p)


def device_memory():
    return range(*(c_uint64.in_dll(_LIBRARY, f"virtual_gpu_memory_{end}").value for end in ("begin", "end")))


def set_callbacks(load, launch, replay):
    table = (c_void_p * len(_CALLBACK_TYPES)).in_dll(_LIBRARY, "virtual_gpu_callbacks")
    for position, function in enumerate((load, launch, replay)):
        _KEPT_ALIVE.append(callback := _CALLBACK_TYPES[position](_as_cuda_call(function)))
        table[position] = ctypes.cast(callback, c_void_p)


def _as_cuda_call(function):
    """An exception cannot pass through C, so it becomes the text of a CUDA error."""

    @torch.compiler.disable
    @functools.wraps(function)
    def call(*args):
        try:
            function(*args)
        except BaseException as error:
            return _fail(f"{type(error).__name__}: {error}".encode("ascii", "replace"))
        return 0

    return call
