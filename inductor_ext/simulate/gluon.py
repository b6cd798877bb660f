"""The part of Gluon that we emit. Arithmetic on tiles is Triton's, since layouts do not change values."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.runtime import interpreter

from inductor_ext.errors import SyncError
from inductor_ext.simulate.block import Block, Timing
from inductor_ext.simulate.interpreter import current_line, number, tile
from inductor_ext.simulate.memory import Memory
from inductor_ext.simulate.shared import Event, Mbarrier, Slot
from inductor_ext.simulate.tensor_map import TensorMap


@dataclass(frozen=True)
class Shared:
    """A buffer in shared memory, or a view of one of its slots."""

    block: Block
    dtype: Any
    slots: Sequence[Slot]
    data: np.ndarray

    def index(self, slot: Any) -> "Shared":
        if not 0 <= (position := number(slot)) < len(self.slots):
            raise SyncError(f"{current_line()} takes slot {position} of a buffer that has {len(self.slots)}")
        return replace(self, slots=[self.slots[position]], data=self.data[position])

    def permute(self, order: Sequence[int]) -> "Shared":
        return replace(self, data=self.data.transpose(order))

    def reshape(self, shape: Sequence[int]) -> "Shared":
        return replace(self, data=self.data.reshape(shape))

    def read(self, event: Event) -> Any:
        for slot in self.slots:
            slot.read(event, self.block.current.known)
        return tile(self.data.copy(), self.dtype)

    def write(self, event: Event) -> None:
        for slot in self.slots:
            slot.write(event, self.block.current.known)

    def load(self, layout: object) -> Any:
        return self.read(self.block.event("load", asynchronous=False))

    def store(self, value: Any) -> None:
        self.write(self.block.event("store", asynchronous=False))
        self.data[...] = value.handle.data

    @property
    def mbarrier(self) -> Mbarrier:
        if self.slots[0].mbarrier is None:
            raise SyncError(f"{current_line()} uses {self.slots[0].name}, which no mbarrier.init has reached")
        return self.slots[0].mbarrier


@dataclass(frozen=True)
class Running:
    """An accumulator that an MMA may still be writing. Only another MMA or a wait may take it."""

    result: Any
    mma: Event

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("data_ptr", "handle"):
            raise AttributeError(name)
        raise SyncError(f"{current_line()} reads an accumulator without waiting for {self.mma}")


class Gluon:
    """Stands in for the names that a Gluon kernel imports."""

    def __init__(self, memory: Memory, timing: Timing) -> None:
        self._memory, self._timing, self._block = memory, timing, Block(timing)

    def next_block(self) -> None:
        self._block.finish()
        self._block = Block(self._timing)

    def names(self) -> dict[str, Any]:
        """Call it while the interpreter is in place. Both spellings of what Triton has renamed work."""
        language = _Language(
            arange=lambda start, end, layout=None: tl.arange(start, end),
            full=lambda shape, value, dtype, layout=None: tl.full(shape, value, dtype),
            zeros=lambda shape, dtype, layout=None: tl.full(shape, 0, dtype),
            convert_layout=lambda value, layout, **_: value.to(value.dtype),
            allocate_shared_memory=self._allocate,
            warp_specialize=self._specialize,
            barrier=self._memory.barrier,
            thread_barrier=self._memory.barrier,
        )
        mbarrier = SimpleNamespace(
            MBarrierLayout=lambda: None,
            init=self._init,
            expect=self._expect,
            arrive=self._arrive,
            wait=self._wait,
        )
        tma = SimpleNamespace(
            async_load=self._tma_load,
            async_copy_global_to_shared=self._tma_load,
            async_store=self._tma_store,
            async_copy_shared_to_global=self._tma_store,
            store_wait=self._store_wait,
        )
        hopper = {
            "fence_async_shared": self._fence,
            "warpgroup_mma": self._mma,
            "warpgroup_mma_wait": self._mma_wait,
        }
        return {"gl": language, "mbarrier": mbarrier, "tma": tma, **hopper}

    def _allocate(self, dtype: Any, shape: Sequence[int], layout: object) -> Shared:
        data = np.empty(shape, interpreter._get_np_dtype(dtype))
        data.view(np.uint8).fill(0xFF)  # Poison: a NaN in every float format.
        name = current_line().text.partition(" =")[0]
        return Shared(self._block, dtype, [Slot(f"{name}[{i}]") for i in range(len(data))], data)

    def _specialize(self, partitions: Sequence[tuple[Any, Sequence[Any]]], *_: Any, **__: Any) -> None:
        self._block.specialize([(fn.__name__, functools.partial(fn, *args)) for fn, args in partitions])

    def _init(self, memory: Shared, count: int) -> None:
        memory.slots[0].mbarrier = Mbarrier(memory.slots[0].name, number(count))

    def _expect(self, memory: Shared, expected_bytes: int, pred: Any = True) -> None:
        if number(pred):
            memory.mbarrier.arrive(1, self._block.current.known, current_line(), number(expected_bytes))

    def _arrive(self, memory: Shared, count: int = 1, pred: Any = True) -> None:
        if number(pred):
            memory.mbarrier.arrive(number(count), self._block.current.known, current_line())

    def _wait(self, memory: Shared, phase: Any, pred: Any = True, deps: object = ()) -> None:
        if number(pred):
            self._block.wait(memory.mbarrier, number(phase))

    def _fence(self) -> None:
        self._block.current.known |= self._block.current.unfenced

    def _tma_load(
        self, source: TensorMap, start: Sequence[Any], on: Shared, into: Shared, pred: Any = True
    ) -> None:
        if number(pred):
            event, mbarrier = self._block.event("TMA load", asynchronous=True), on.mbarrier
            into.write(event)
            into.data[...] = source.load(start).handle.data
            self._block.start_load(lambda: mbarrier.land(into.data.nbytes, event.bit))

    def _tma_store(self, destination: TensorMap, start: Sequence[Any], source: Shared) -> None:
        event = self._block.event("TMA store", asynchronous=True)
        destination.store(start, source.read(event))
        self._block.current.stores.append(event)

    def _store_wait(self, pendings: int) -> None:
        self._block.current.retire(self._block.current.stores, number(pendings))

    def _mma(self, a: Shared, b: Shared, accumulator: Any, is_async: bool = False) -> Any:
        event, partition = self._block.event("MMA", asynchronous=True), self._block.current
        total = accumulator.result if isinstance(accumulator, Running) else accumulator
        precision = {"input_precision": "tf32"} if a.dtype == tl.float32 else {}
        result = Running(
            tl.dot(a.read(event), b.read(event), total, out_dtype=total.dtype, **precision), event
        )
        partition.mmas.append(event)
        return result if is_async else self._mma_wait(0, [result])

    def _mma_wait(self, num_outstanding: int = 0, deps: Sequence[Any] = ()) -> Any:
        partition = self._block.current
        partition.retire(partition.mmas, number(num_outstanding))
        results = [x.result if isinstance(x, Running) and partition.known & x.mma.bit else x for x in deps]
        return results[0] if len(results) == 1 else tuple(results)


class _Language:
    """`gl`: the given functions, Gluon's own layouts, and Triton's language for the rest."""

    def __init__(self, **functions: Callable[..., Any]) -> None:
        vars(self).update(functions)

    def __getattr__(self, name: str) -> Any:
        return getattr(gl if name.endswith("Layout") else tl, name)
