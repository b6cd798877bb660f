"""The memory that a simulated kernel sees. It faults where a GPU would read rubbish without a word.

Each tensor gets an address range of its own, far from the others, so every pointer tells whose it is.
"""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch

from inductor_ext.emit.source import Parameter
from inductor_ext.errors import SimulationError, SyncError
from inductor_ext.simulate.interpreter import Line, current_line
from schedules.units import VECTOR_BYTES

_RANGE_BITS = 48


def _middle_of_range(slot: int) -> int:
    return 2 * slot + 1 << _RANGE_BITS - 1


class Buffer:
    def __init__(self, parameter: Parameter, tensor: torch.Tensor, slot: int, is_output: bool) -> None:
        misalignment = tensor.data_ptr() % VECTOR_BYTES
        if parameter.aligned and misalignment:
            raise SimulationError(
                f"{parameter.name} is promised to be aligned, but is off by {misalignment} bytes"
            )
        self.name, self.item_bytes = parameter.name, tensor.element_size()
        self.address = _middle_of_range(slot) + misalignment
        self._shape, self._strides = tuple(tensor.shape), tensor.stride()
        self._dims = sorted(
            (stride, size)
            for size, stride in zip(self._shape, self._strides, strict=True)
            if size > 1 and stride
        )
        span = 1 + sum(stride * (size - 1) for stride, size in self._dims) if tensor.numel() else 0
        # `Tensor.numpy` would forbid resizing the storage for good, and FSDP frees weights that way.
        buffer = (ctypes.c_uint8 * (span * self.item_bytes)).from_address(tensor.data_ptr())
        self.bytes = np.frombuffer(memoryview(buffer), np.uint8)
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
    """Global memory with no contents, which still sees races between the threads of a block.

    No thread can count on having stored the elements that it loads, so a barrier must come between.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._names = [parameter.name for parameter in parameters if parameter.type.startswith("*")]
        self.addresses = [_middle_of_range(slot) for slot in range(len(self._names))]
        self._since_barrier: dict[tuple[int, str], list[tuple[np.ndarray, Line]]] = {}
        self.must_wait = False
        """The kernel before this one may still be running."""

    def await_predecessor(self) -> None:
        self.must_wait = False

    def require_inside(self, addresses: np.ndarray, verb: str) -> None:
        """For what names memory without touching it."""

    def barrier(self) -> None:
        self._since_barrier.clear()

    def _slot(self, addresses: np.ndarray, verb: str) -> int:
        if self.must_wait:
            raise SyncError(f"the {verb} at {current_line()} does not wait for the kernel before this one")
        slot = int(addresses[0]) >> _RANGE_BITS
        if slot >= len(self._names):
            raise SimulationError(f"{verb} out of bounds: the address belongs to no argument")
        if self._names[slot].startswith("out"):
            line, other = current_line(), "store" if verb == "load" else "load"
            for earlier, its_line in self._since_barrier.get((slot, other), ()):
                if np.isin(addresses, earlier).any():
                    raise SyncError(
                        f"race on {self._names[slot]}: no barrier lies between the {other} at {its_line} "
                        f"and the {verb} at {line}"
                    )
            self._since_barrier.setdefault((slot, verb), []).append((addresses, line))
        return slot

    def load(self, pointers: np.ndarray, mask: np.ndarray, other: np.ndarray) -> np.ndarray:
        values, addresses = other.copy(), pointers[mask]
        if addresses.size:
            values[mask] = self._read(self._slot(addresses, "load"), addresses, values.dtype)
        return values

    def store(self, pointers: np.ndarray, mask: np.ndarray, values: np.ndarray) -> None:
        if (addresses := pointers[mask]).size:
            self._write(self._slot(addresses, "store"), addresses, values[mask])

    def _read(self, slot: int, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return np.zeros(addresses.shape, dtype)

    def _write(self, slot: int, addresses: np.ndarray, values: np.ndarray) -> None:
        """There is nowhere to keep them."""


class TensorMemory(Memory):
    def __init__(self, parameters: Sequence[Parameter], tensors: Sequence[torch.Tensor], inputs: int) -> None:
        super().__init__(parameters)
        self._parameters = parameters
        self._buffers = [
            Buffer(parameter, tensor, slot, is_output=slot >= inputs)
            for slot, (parameter, tensor) in enumerate(zip(parameters, tensors, strict=False))
        ]
        self.addresses = [buffer.address for buffer in self._buffers]

    def require_inside(self, addresses: np.ndarray, verb: str) -> None:
        if addresses.size:
            self._buffers[int(addresses[0]) >> _RANGE_BITS].offsets(addresses, verb)

    def _read(self, slot: int, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        buffer = self._buffers[slot]
        return buffer.bytes.view(dtype)[buffer.offsets(addresses, "load")]

    def _write(self, slot: int, addresses: np.ndarray, values: np.ndarray) -> None:
        buffer = self._buffers[slot]
        buffer.write(buffer.offsets(addresses, "store"), values)

    def check_written(self) -> None:
        for buffer, parameter in zip(self._buffers, self._parameters, strict=False):
            if not parameter.in_place:
                buffer.check_written()
