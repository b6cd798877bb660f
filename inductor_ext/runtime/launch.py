"""Launch a compiled kernel through Triton's C launcher, past the JIT's argument binding."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime import driver

from inductor_ext.emit.source import Box, Call, Source
from inductor_ext.runtime.toolchain import LANGUAGE_LOCK, compile_source, shared_layout
from schedules.target import Chip

Launch = Callable[[Sequence[Any], Sequence[int]], None]
"""Runs one kernel on some tensors, given with their addresses."""


@functools.cache
def _loaded(source: Source, chip: Chip, device: int) -> Any:
    """A binary belongs to one device. Inductor's wrapper has made `device` the current one."""
    with LANGUAGE_LOCK:
        compiled = compile_source(source, chip)
    compiled[1, 1, 1]  # Indexing loads the binary.
    return compiled


def device_launch(source: Source, chip: Chip, device: int, call: Call) -> Launch:
    compiled = _loaded(source, chip, device)
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    current_stream, grid, scalars = driver.active.get_current_stream, call.programs, call.scalars

    def launch(tensors: Sequence[Any], addresses: Sequence[Any]) -> None:
        # Given a tensor, the launcher would ask the driver about its pointer. An address is taken as it is.
        run(grid, 1, 1, current_stream(device), function, metadata, None, None, None, *addresses, *scalars)

    def launch_with_descriptors(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        descriptors = (
            _descriptor(box, addresses[box.tensor], tensors[box.tensor].dtype) for box in call.boxes
        )
        arguments = *addresses, *scalars, *descriptors
        run(grid, 1, 1, current_stream(device), function, metadata, None, None, None, *arguments)

    return launch_with_descriptors if call.boxes else launch


@functools.lru_cache(maxsize=4096)
def _descriptor(box: Box, address: int, dtype: torch.dtype) -> TensorDescriptor:
    """It holds an address and not the tensor, which must stay free to die."""
    base = SimpleNamespace(data_ptr=lambda: address + box.offset * dtype.itemsize, dtype=dtype)
    shape, strides, block = map(list, (box.shape, box.strides, box.parameter.block))
    return TensorDescriptor(base, shape, strides, block, shared_layout(box.parameter))
