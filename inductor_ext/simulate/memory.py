"""The memory that a simulated kernel sees. It faults where a GPU would read rubbish without a word.

Each tensor gets an address range of its own, far from the others, so every pointer tells whose it is.
"""

from collections.abc import Sequence

import numpy as np
import torch

from inductor_ext.emit.source import Parameter
from inductor_ext.errors import SimulationError
from schedules.units import VECTOR_BYTES

_RANGE_BITS = 48


class Buffer:
    def __init__(self, parameter: Parameter, tensor: torch.Tensor, slot: int, is_output: bool) -> None:
        misalignment = tensor.data_ptr() % VECTOR_BYTES
        if parameter.aligned and misalignment:
            raise SimulationError(
                f"{parameter.name} is promised to be aligned, but is off by {misalignment} bytes"
            )
        self.name, self.item_bytes = parameter.name, tensor.element_size()
        self.address = (2 * slot + 1 << _RANGE_BITS - 1) + misalignment
        self._shape, self._strides = tuple(tensor.shape), tensor.stride()
        self._dims = sorted(
            (stride, size)
            for size, stride in zip(self._shape, self._strides, strict=True)
            if size > 1 and stride
        )
        span = 1 + sum(stride * (size - 1) for stride, size in self._dims) if tensor.numel() else 0
        self.bytes = tensor.detach().as_strided((span,), (1,)).view(torch.uint8).numpy()
        self._span, self._written = span, np.zeros(span, bool) if is_output else None
        reach, self._gaps = 1, False
        for stride, size in self._dims:
            if stride < reach:  # Elements overlap, so an offset no longer names one index.
                self._gaps = False
                break
            self._gaps |= stride > reach
            reach += stride * (size - 1)

    def offsets(self, addresses: np.ndarray, verb: str) -> np.ndarray:
        offsets = (addresses.astype(np.int64) - self.address) // self.item_bytes
        stray = (offsets < 0) | (offsets >= self._span)
        if self._gaps:
            rest = offsets
            for stride, size in reversed(self._dims):
                index, rest = np.divmod(rest, stride)
                stray |= index >= size
            stray |= rest != 0
        if stray.any():
            raise SimulationError(
                f"{verb} out of bounds: offset {offsets[stray][0]} of {self.name}, "
                f"which has shape {self._shape} and strides {self._strides}"
            )
        return offsets

    def write(self, offsets: np.ndarray, values: np.ndarray) -> None:
        if self._written is None:
            raise SimulationError(f"store to {self.name}, which is an input")
        self.bytes.view(values.dtype)[offsets] = values
        self._written[offsets] = True

    def check_written(self) -> None:
        if self._written is not None and self._span:
            written = np.lib.stride_tricks.as_strided(self._written, self._shape, self._strides)
            if not written.all():
                first = tuple(int(i) for i in np.argwhere(~written)[0])
                raise SimulationError(
                    f"{(~written).sum()} elements of {self.name} were never written, such as {first}"
                )


class Memory:
    def __init__(self, parameters: Sequence[Parameter], tensors: Sequence[torch.Tensor], inputs: int) -> None:
        self.buffers = [
            Buffer(parameter, tensor, slot, is_output=slot >= inputs)
            for slot, (parameter, tensor) in enumerate(zip(parameters, tensors, strict=False))
        ]

    def _owner(self, addresses: np.ndarray, verb: str) -> Buffer:
        slot = int(addresses[0]) >> _RANGE_BITS
        if slot >= len(self.buffers):
            raise SimulationError(f"{verb} out of bounds: the address belongs to no argument")
        return self.buffers[slot]

    def load(self, pointers: np.ndarray, mask: np.ndarray, other: np.ndarray) -> np.ndarray:
        values, addresses = other.copy(), pointers[mask]
        if addresses.size:
            buffer = self._owner(addresses, "load")
            values[mask] = buffer.bytes.view(values.dtype)[buffer.offsets(addresses, "load")]
        return values

    def store(self, pointers: np.ndarray, mask: np.ndarray, values: np.ndarray) -> None:
        if (addresses := pointers[mask]).size:
            buffer = self._owner(addresses, "store")
            buffer.write(buffer.offsets(addresses, "store"), values[mask])

    def check_written(self) -> None:
        for buffer in self.buffers:
            buffer.check_written()
