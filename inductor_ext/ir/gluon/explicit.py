"""Build the ops that are explicit about shared memory, asynchronous work and waiting.

Builders place waits. Block barriers and fences are left to `barriers.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from inductor_ext.ir.builder import Builder
from inductor_ext.ir.program import MBARRIER, PHASE, Barrier, Op, Shape, Type, Value
from inductor_ext.region.dtypes import INT32, DType

SLOT = Type(INT32)


@dataclass(frozen=True)
class Phase:
    """Even or odd: the one bit by which an mbarrier tells this lap of a ring from the last."""

    value: Value

    @staticmethod
    def of(builder: Builder, parity: Literal["even", "odd"]) -> "Phase":
        return Phase(builder.emit("phase", PHASE, "phase", attribute=parity))

    def flipped(self, builder: Builder) -> "Phase":
        return Phase(builder.emit("last_phase", PHASE, "flip", self.value))


@dataclass(frozen=True)
class Ring:
    """A position in a ring of `depth` slots."""

    slot: Value
    phase: Phase
    depth: int

    @staticmethod
    def start(builder: Builder, depth: int) -> "Ring":
        return Ring(builder.emit("slot", SLOT, "constant", attribute="0"), Phase.of(builder, "even"), depth)

    @property
    def values(self) -> tuple[Value, Value]:
        """What a loop has to carry."""
        return self.slot, self.phase.value

    def at(self, slot: Value, phase: Value) -> "Ring":
        return Ring(slot, Phase(phase), self.depth)

    def advanced(self, builder: Builder) -> "Ring":
        results = builder.value("slot", SLOT), builder.value("phase", PHASE)
        return self.at(*builder.append(Op("advance", self.values, results, self.depth)))


@dataclass(frozen=True)
class Partition:
    name: str
    warps: int | None = None
    """None for the partition that runs on the kernel's own warps."""
    registers: int | None = None

    def __str__(self) -> str:
        return self.name


def allocate(builder: Builder, name: str, dtype: DType, shape: Shape) -> Value:
    return builder.emit(name, Type(dtype, shape, storage="shared"), "allocate")


def mbarriers(builder: Builder, name: str, count: int) -> Value:
    buffer = allocate(builder, name, MBARRIER, (count, 1))
    builder.effect("init", buffer)
    return buffer


def barrier(builder: Builder, kind: Barrier, *guarded: Value) -> tuple[Value, ...]:
    return builder.append(Op("barrier", guarded, builder.aliases(guarded), kind))


def wait(builder: Builder, on: Value, slot: Value, phase: Phase, *guarded: Value) -> tuple[Value, ...]:
    """Wait until one of the mbarriers `on` has completed a phase."""
    operands = (*guarded, on, slot, phase.value)
    return builder.append(Op("barrier", operands, builder.aliases(guarded), Barrier("mbarrier_wait")))


def specialize(builder: Builder, *partitions: tuple[Partition, Callable[[], Sequence[Value]]]) -> None:
    """Each function builds a partition, and returns the buffers whose last waits must not be dropped."""

    def build_all() -> list[Value]:
        for partition, body in partitions:
            with builder.own_names():
                builder.append(Op("partition", (), (), partition, builder.nested((), body)))
        return []

    builder.append(Op("specialize", (), (), None, builder.nested((), build_all)))
