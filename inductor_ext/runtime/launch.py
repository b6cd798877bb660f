"""Launch a compiled kernel through Triton's C launcher, past the JIT's argument binding."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from inductor_ext.emit.source import Box, Call, Source
from inductor_ext.runtime.toolchain import LANGUAGE_LOCK, compile_source
from schedules.target import Chip

_REMEMBERED_PLACES = 512
"""Layers share a kernel, and each has weights of its own."""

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

    if not call.boxes:
        return launch
    run, described = _encoded_launcher(compiled), operator.itemgetter(*(box.tensor for box in call.boxes))

    @functools.lru_cache(maxsize=_REMEMBERED_PLACES)
    def encoded(addresses: tuple[int, ...]) -> list[Any]:
        """A descriptor holds only an address, so it is right whenever that address comes again."""
        triples = zip(call.boxes, addresses, compiled.metadata.tensordesc_meta, strict=True)
        return [argument for triple in triples for argument in _encode(*triple)]

    def launch_with_descriptors(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        arguments = *addresses, *scalars, *encoded(described(addresses))
        run(grid, 1, 1, current_stream(device), function, metadata, None, None, None, *arguments)

    return launch_with_descriptors


@functools.cache
def _encoded_launcher(compiled: Any) -> Any:
    """Triton's own encodes every descriptor at every launch. This one is given them encoded.

    They are passed by value, so a CUDA graph keeps its own copy.
    """
    types = []
    for type in compiled.src.signature.values():
        rank = type.partition("]")[0].count(",") + 1
        types += ["nvTmaDesc", *["i32"] * rank, *["i64"] * rank] if type.startswith("tensordesc") else [type]
    signature = SimpleNamespace(signature=dict(enumerate(types)))
    return driver.active.launcher_cls(signature, compiled.metadata._replace(tensordesc_meta=None))


def _encode(box: Box, address: int, layout: Any) -> list[Any]:
    item_bytes = layout["elem_size"]
    base = SimpleNamespace(
        data_ptr=lambda: address + box.offset * item_bytes, dtype=SimpleNamespace(itemsize=item_bytes)
    )
    descriptor = TensorDescriptor(base, *map(list, (box.shape, box.strides, box.parameter.block)))
    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)  # Triton 3.8 has added one.
    return make_tensordesc_arg(descriptor, layout, *unused)
