"""TMA's descriptors, for Triton and for Gluon. They refuse what the copy engine would."""

import functools
import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from inductor_ext.emit.source import Box
from inductor_ext.errors import SimulationError
from inductor_ext.simulate.interpreter import current_line, number, tile
from inductor_ext.simulate.memory import Memory
from schedules.units import VECTOR_BYTES


class TensorMap:
    layout = None

    def __init__(self, box: Box, memory: Memory) -> None:
        self._box, self._memory = box, memory
        self.dtype = tl.str_to_ty(box.parameter.type, None)
        self._item_bytes = self.dtype.primitive_bitwidth // 8
        self._address = memory.addresses[box.tensor] + box.offset * self._item_bytes
        self.block_type = SimpleNamespace(nbytes=math.prod(box.parameter.block) * self._item_bytes)
        steps = [self._address, *(stride * self._item_bytes for stride in box.strides[:-1])]
        if box.strides[-1] != 1 or any(step % VECTOR_BYTES for step in steps):
            raise SimulationError(f"{box.parameter.name} is not aligned as TMA requires")
        if box.parameter.block[-1] * self._item_bytes % VECTOR_BYTES or min(box.shape) < 1:
            raise SimulationError(
                f"{box.parameter.name} has an empty shape, or rows that are no whole vectors"
            )
        # The whole box has to lie in its tensor, whether or not this launch goes to every corner.
        corners = itertools.product(
            *({0, (extent - 1) * stride} for extent, stride in zip(box.shape, box.strides, strict=True))
        )
        memory.require_inside(self._address + np.array([*map(sum, corners)]) * self._item_bytes, "describe")

    def _block(self, start: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """The address of each element, and whether it is inside the tensor."""
        box = self._box
        if number(start[-1]) * self._item_bytes % VECTOR_BYTES:
            raise SimulationError(f"{current_line()} starts a TMA copy within a vector")
        index = np.ix_(*(number(at) + np.arange(n) for at, n in zip(start, box.parameter.block, strict=True)))
        offsets = sum(i * stride for i, stride in zip(index, box.strides, strict=True))
        inside = ((i >= 0) & (i < extent) for i, extent in zip(index, box.shape, strict=True))
        return self._address + np.asarray(offsets) * self._item_bytes, functools.reduce(
            np.logical_and, inside
        )

    def load(
        self,
        start: Sequence[Any],
    ) -> Any:
        zeros = np.zeros(self._box.parameter.block, interpreter._get_np_dtype(self.dtype))
        return tile(self._memory.load(*self._block(start), zeros), self.dtype)

    def store(self, start: Sequence[Any], values: Any) -> None:
        row_bytes = self._box.shape[-1] * self._item_bytes
        if row_bytes % VECTOR_BYTES:
            raise SimulationError(
                f"{current_line()} stores rows of {row_bytes} bytes by TMA, "
                f"which writes on to the next multiple of {VECTOR_BYTES}"
            )
        self._memory.store(*self._block(start), values.handle.data)
