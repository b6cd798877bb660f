"""Launch a compiled kernel through Triton's C launcher, past the JIT's argument binding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from triton.runtime import driver

from inductor_ext.emit.source import Source
from inductor_ext.runtime.toolchain import LANGUAGE_LOCK, compile_source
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


def device_launch(source: Source, chip: Chip, device: int, grid: int, sizes: tuple[int, ...]) -> Launch:
    compiled = _loaded(source, chip, device)
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    current_stream = driver.active.get_current_stream

    def launch(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        # Given a tensor, the launcher would ask the driver about its pointer. An address is taken as it is.
        run(grid, 1, 1, current_stream(device), function, metadata, None, None, None, *addresses, *sizes)

    return launch
