"""Launch a compiled kernel through torch's static launcher or Triton's, past the JIT's argument binding."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from inductor_ext.emit.source import Box, Call, Source
from inductor_ext.runtime.toolchain import LANGUAGE_LOCK, compile_source
from schedules.target import Chip
from schedules.units import VECTOR_BYTES

_REMEMBERED_PLACES = 512
"""Layers share a kernel, and each has weights of its own."""
_STATIC_TYPES, _SCRATCH_POINTERS = {"i32": "i", "i64": "l"}, 2
"""Triton gives every kernel two more parameters, for scratch memory."""

Launcher = Callable[[Sequence[Any], Sequence[int]], None]
"""Runs one kernel on some tensors, given with their addresses. It may have a `shortcut`."""
Shortcut = Callable[[Sequence[Any]], bool]
"""Does the same if the tensors are aligned, apart and on the launcher's device, and says whether it did."""
Apart = tuple[tuple[int, int, int, int], ...]
"""Pairs of tensors that must not overlap, each with the distances in bytes between which they would."""


@functools.cache
def _loaded(source: Source, chip: Chip, device: int) -> Any:
    """A binary belongs to one device. Inductor's wrapper has made `device` the current one."""
    with LANGUAGE_LOCK:
        compiled = compile_source(source, chip)
    compiled[1, 1, 1]  # Indexing loads the binary.
    return compiled


def device_launch(source: Source, chip: Chip, device: int, call: Call, apart: Apart = ()) -> Launcher:
    """Given a tensor, a launcher would ask the driver about its pointer. An address is taken as it is."""
    compiled = _loaded(source, chip, device)
    current_stream, grid, scalars = driver.active.get_current_stream, call.programs, call.scalars
    run, settings = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)

    def launch(tensors: Sequence[Any], addresses: Sequence[Any]) -> None:
        run(grid, 1, 1, current_stream(device), *settings, *addresses, *scalars)

    if not call.boxes:
        if static := _static_launcher(compiled, source):
            run, settings = static, ()  # type: ignore[assignment]
        bind = _shortcut(len(settings), len(source.parameters) - len(scalars), len(scalars), apart)
        launch.shortcut = bind(run, current_stream, device, grid, *settings, *scalars)  # type: ignore[attr-defined]
        return launch
    run, described = _encoded_launcher(compiled), operator.itemgetter(*(box.tensor for box in call.boxes))

    @functools.lru_cache(maxsize=_REMEMBERED_PLACES)
    def encoded(addresses: tuple[int, ...]) -> list[Any]:
        """A descriptor holds only an address, so it is right whenever that address comes again."""
        triples = zip(call.boxes, addresses, compiled.metadata.tensordesc_meta, strict=True)
        return [argument for triple in triples for argument in _encode(*triple)]

    def launch_with_descriptors(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        arguments = *addresses, *scalars, *encoded(described(addresses))
        run(grid, 1, 1, current_stream(device), *settings, *arguments)

    return launch_with_descriptors


@functools.lru_cache(maxsize=1024)
def _shortcut(
    setting_count: int, tensor_count: int, scalar_count: int, apart: Apart
) -> Callable[..., Shortcut]:
    """Written out for so many arguments, since lists of them would take longer than the launch itself."""
    settings, tensors, addresses, scalars = (
        [f"{name}{i}" for i in range(count)]
        for name, count in zip("ctps", (setting_count, tensor_count, tensor_count, scalar_count), strict=True)
    )
    overlaps = "".join(f" or {low} < p{y} - p{x} < {high}" for x, y, low, high in apart)
    text = f"""
def bind(run, current_stream, device, grid, {", ".join(settings + scalars)}):
    def shortcut(tensors):
        {", ".join(tensors)}, = tensors
        {"; ".join(map("{} = {}.data_ptr()".format, addresses, tensors))}
        if ({" | ".join(addresses)}) % {VECTOR_BYTES} or t0.get_device() != device{overlaps}:
            return False
        run(grid, 1, 1, current_stream(device), {", ".join(settings + addresses + scalars)})
        return True
    return shortcut
"""
    exec(text, namespace := dict[str, Any]())
    return namespace["bind"]


@functools.cache
def _static_launcher(compiled: Any, source: Source) -> Any:
    """Inductor's own, which is three times as fast. None where this torch's cannot launch the kernel.

    It came after torch 2.11, launches dependently from 2.16, and has no scratch memory to give.
    """
    metadata = compiled.metadata
    if torch.version.hip or metadata.global_scratch_size or metadata.profile_scratch_size:
        return None
    types = "".join(_STATIC_TYPES.get(parameter.type, "O") for parameter in source.parameters)
    arguments = compiled.function, metadata.num_warps, metadata.shared, types, _SCRATCH_POINTERS
    try:
        return torch._C._FastCudaLauncher(*arguments, *[True] * source.dependent)  # type: ignore[attr-defined]
    except (AttributeError, TypeError, ValueError):
        return None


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
