"""Keep a kernel that writes in place right when its tensors share memory.

A graph is traced for tensors that do not overlap, and nothing guards on that. In a later call the rows that
one block writes may be those that another has yet to read.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from inductor_ext.region.notation import evaluate
from inductor_ext.region.region import Region
from inductor_ext.runtime.launch import Apart, Launcher


def flat_memory(tensor: Tensor) -> Tensor:
    """Everything from a tensor's first element to its last, as one dimension."""
    return tensor.detach().as_strided((_span(tensor.shape, tensor.stride()),), (1,))


def must_lie_apart(region: Region, sizes: Sequence[int]) -> Apart:
    """Each tensor that is written in place, from each other one but the input that it updates."""
    written = [position for position, tensor in enumerate(region.tensors) if tensor.in_place]
    if not written:
        return ()
    values = region.bind(sizes)
    span_bytes = [
        tensor.dtype.bytes(
            _span(*([evaluate(size, values) for size in dims] for dims in (tensor.shape, tensor.strides)))
        )
        for tensor in region.tensors
    ]
    pairs = ((x, y) for y in written for x in (*range(len(region.inputs)), *written) if x < y)
    updates = _updates(region)
    return tuple((x, y, -span_bytes[y], span_bytes[x]) for x, y in pairs if (x, y) not in updates)


def _updates(region: Region) -> list[tuple[int, int]]:
    """The positions, among all tensors, of each input that is updated and of its output."""
    updated = ((x, tensor.updated_by) for x, tensor in enumerate(region.inputs))
    return [(x, len(region.inputs) + output) for x, output in updated if output is not None]


def kept_apart(launch: Launcher, region: Region, apart: Apart) -> Launcher:
    """A launch that first looks for overlaps. A shortcut has that test in it already."""
    written, updates = {y for _, y, _, _ in apart}, _updates(region)

    @functools.wraps(launch)
    def checked(tensors: Sequence[Tensor], addresses: Sequence[int]) -> None:
        clashes = [(x, y) for x, y, low, high in apart if low < addresses[y] - addresses[x] < high]
        if not clashes:
            launch(tensors, addresses)
            return
        clashing = {position for pair in (*clashes, *updates) for position in pair}
        copies = [_copy(each) if position in clashing else each for position, each in enumerate(tensors)]
        # Destinations that overlap each other are written by one launch each, while the rest go to copies.
        for turn in sorted(clashing.intersection(written)):
            given = [*copies[:turn], tensors[turn], *copies[turn + 1 :]]
            launch(given, [tensor.data_ptr() for tensor in given])

    return checked if apart else launch


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return last + 1 if all(shape) else 0


def _copy(tensor: Tensor) -> Tensor:
    return torch.as_strided(flat_memory(tensor).clone(), tensor.shape, tensor.stride())
