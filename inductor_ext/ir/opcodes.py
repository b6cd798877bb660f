"""Every op of the IR, with its effects. An op that is not in `OPCODES` cannot be made.

Expressions call their operands `_0`, `_1` and so on. A loop's body receives its counter, which starts at
zero, and then the carried values. The body of a `reduce` sees nothing outside itself.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effects:
    """What an op does apart from its results. One that has a body also has the effects of the ops in it."""

    lasting: bool = False
    """It is kept even if nothing uses its results."""
    ordered: bool = False
    """It may be dropped if nothing uses its results, but not moved or merged with its like."""
    reads: int = 0
    """How many of its leading operands are memory that it reads."""
    writes: int = 0
    by_threads: bool = True
    """Otherwise the copy engine or the tensor cores make those accesses, through the asynchronous proxy."""


PURE, ORDERED, LASTING = Effects(), Effects(ordered=True), Effects(lasting=True)
_READS, _WRITES = Effects(ordered=True, reads=1), Effects(lasting=True, writes=1)

OPCODES: dict[str, Effects] = {
    # Each comment is: (operands; attribute) -> result.
    "program_id": PURE,  # () -> this block's number
    "arange": PURE,  # (; [longest vector]) -> 0, 1, ... along the one dimension that is longer than 1
    "constant": PURE,  # (; literal) -> that literal, filling the result's shape
    "index": PURE,  # (integers; expression) -> its value
    "inside": PURE,  # (integers; bounds) -> whether all of them hold
    "offset": PURE,  # (pointer, integers; expression) -> the pointer moved by that many elements
    "cast": PURE,  # (value) -> it in the result's dtype
    "from_code": PURE,  # (integers that fit 16 bits) -> them in float32, without a conversion instruction
    "field": PURE,  # (integers; Field) -> those bits of each as a number, in the result's 16-bit dtype
    "broadcast": PURE,  # (value, [a tile to lie like]) -> it in the result's shape
    "apply": PURE,  # (values; row of the op table) -> that op
    "reshape": PURE,  # (tile) -> the same elements in the result's shape
    "squeeze": PURE,  # (tile) -> it without its last dimension, which is of one element
    "halves": PURE,  # (tile) -> its left and its right columns
    "alternate": PURE,  # (tile) -> its even and its odd columns
    "swap": PURE,  # (tile; distance) -> at each column, the element of `column ^ distance`
    "repeat": PURE,  # (tile; dimension) -> each element several times in a row along that, to fill the result
    "running_sum": ORDERED,  # (row) -> at each column, the sum up to and with it
    "dot": PURE,  # (a, b, accumulator; precision) -> accumulator + a @ b
    "finished": PURE,  # (accumulator) -> the same, once every `dot` so far has ended
    "reduce": ORDERED,  # (tiles; dimension) -> them merged along it by the body, which takes scalars
    "assert": LASTING,  # (condition; message)
    "load": _READS,  # (pointer, [mask]; eviction policy) -> the elements, zero where masked
    "store": _WRITES,  # (pointer, value, [mask])
    "transpose": PURE,  # (tile) -> it with rows and columns exchanged
    # Triton synchronises these two, and no kernel loads through a descriptor what it has stored.
    "box_load": ORDERED,  # (descriptor, at) -> its block there, zero past the edges
    "box_store": LASTING,  # (descriptor, tile, at)
    "prefetch": LASTING,  # (pointer, mask): each line is on its way to L2
    "signal_successor": LASTING,  # (flag): if it is set, the kernel after may start
    "await_predecessor": LASTING,  # (): the kernel before has ended, and the one after may start
    "await_loads": LASTING,  # (): every warp has loaded what the next store may overwrite
    "when": ORDERED,  # (condition, initial values) -> what the body yields if it runs, and else those
    "loop": ORDERED,  # (stop, initial values; Range) -> what the body yielded last
    # The rest are explicit about shared memory, asynchronous work and waiting.
    "barrier": ORDERED,  # (what it guards, [mbarriers, slot, phase]; Barrier) -> the same, with no copy
    "allocate": ORDERED,  # () -> a buffer in shared memory
    "shared_store": _WRITES,  # (buffer, slot, tile)
    "shared_load": _READS,  # (buffer, slot) -> its elements, as one row that every warp holds
    "tma_load": Effects(
        lasting=True, writes=1, by_threads=False
    ),  # (buffer, slot, mbarriers, descriptor, at)
    "tma_store": Effects(lasting=True, reads=1, by_threads=False),  # (buffer, slot, descriptor, at)
    "init": _WRITES,  # (mbarriers): each now waits for one arrival
    "expect": LASTING,  # (mbarriers, slot; bytes): an arrival, and so many bytes still to land
    "arrive": _WRITES,  # (mbarriers, slot, [condition])
    "phase": PURE,  # (; even or odd) -> that phase
    "flip": PURE,  # (phase) -> the other one
    "advance": PURE,  # (slot, phase; depth) -> the ring's next slot, and its phase
    "accumulator": PURE,  # (; MmaLayout) -> zeros
    "mma": Effects(
        ordered=True, reads=2, by_threads=False
    ),  # (a, b, slot, accumulator; transposed) -> it, running
    "relayout": PURE,  # (tile) -> it in the program's layout
    "specialize": ORDERED,  # (): its body's partitions run side by side
    "partition": ORDERED,  # (; Partition)
}
