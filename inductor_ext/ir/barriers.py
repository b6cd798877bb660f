"""Derive block barriers and proxy fences: insert them everywhere, then keep those that guard a hazard.

A barrier returns what it guards, and whatever has to wait uses its results. So no other pass can move
work across one, and `remove_dead` drops one that nothing waits for.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from inductor_ext.ir.program import MBARRIER, Barrier, Block, Op, Value

BLOCK, FENCE = Barrier("block"), Barrier("fence")


@dataclass(frozen=True)
class Access:
    buffer: Value
    """The allocation or the kernel argument."""
    writes: bool
    by_threads: bool


class _Memory:
    """Which buffer each pointer or alias in a program belongs to."""

    def __init__(self, block: Block) -> None:
        self.buffers = {value: value for value in block.arguments if value.type.pointer}
        for op in block.walk():
            if op.opcode == "allocate":
                self.buffers[op.results[0]] = op.results[0]
            elif op.opcode in ("barrier", "offset", "broadcast"):
                pairs = zip(op.results, op.operands, strict=False)
                self.buffers.update((new, self.buffers[old]) for new, old in pairs if old in self.buffers)

    def accesses(self, op: Op) -> list[Access]:
        effects = op.effects
        operands = op.operands[: effects.writes or effects.reads]
        return [Access(self.buffers[value], effects.writes > 0, effects.by_threads) for value in operands]

    def all_accesses(self, block: Block) -> list[Access]:
        return [access for op in block.walk() for access in self.accesses(op)]


def _is_derived(op: Op) -> bool:
    return op.opcode == "barrier" and op.attribute in (BLOCK, FENCE)


def count_barriers(block: Block) -> int:
    """Block barriers and fences."""
    return sum(_is_derived(op) or op.opcode == "await_loads" for op in block.walk())


def _renamed(op: Op, names: Mapping[Value, Value]) -> Op:
    op = replace(op, operands=tuple(names.get(value, value) for value in op.operands))
    if op.body is None:
        return op
    ops, yields = (_renamed(inner, names) for inner in op.body.ops), op.body.yields
    return replace(op, body=Block(op.body.arguments, tuple(ops), tuple(names.get(x, x) for x in yields)))


def insert_barriers(block: Block) -> Block:
    """Put barriers before and after every phase that spreads shared data over threads.

    loop: store(out + i, x); loop: load(out + j)
      ->  a = barrier(out); loop: store(a + i, x); b = barrier(a); c = barrier(b); loop: load(c + j); ...

    Data is shared if it is in shared memory, or in global memory that the kernel both writes and reads.
    """
    memory = _Memory(block)
    accesses = memory.all_accesses(block)
    written, read = ({each.buffer for each in accesses if each.writes == flag} for flag in (True, False))
    shared = {each.buffer for each in accesses if each.buffer.type.storage == "shared"} | (written & read)
    return _Inserter(memory).block(block, shared) if shared else block


class _Inserter:
    def __init__(self, memory: _Memory) -> None:
        self._memory, self._made = memory, 0

    def block(self, block: Block, shared: set[Value]) -> Block:
        ops: list[Op] = []
        latest: dict[Value, Value] = {}
        for op in block.ops:
            phases = self._phases(op, shared)
            if op.body:
                op = replace(op, body=self.block(op.body, shared - phases))
            inner = {result for each in (op.body.walk() if op.body else ()) for result in each.results}
            used = (x for x in dict.fromkeys(op.uses) if x not in inner)
            guarded = [value for value in used if self._memory.buffers.get(value) in phases]
            ops += self._barriers(guarded, latest)
            ops.append(_renamed(op, latest))
            ops += self._barriers(guarded, latest)
        return Block(block.arguments, tuple(ops), tuple(latest.get(value, value) for value in block.yields))

    def _phases(self, op: Op, shared: set[Value]) -> set[Value]:
        """The buffers for which an op is one phase. All threads arrive before and after it.

        A loop is one if its turns cannot collide: they only read, or each stores its own piece of an output.
        """
        if op.opcode != "loop" or op.body is None:
            return {each.buffer for each in self._memory.accesses(op) if each.by_threads} & shared
        inside = self._memory.all_accesses(op.body)
        phases = set()
        for buffer in {each.buffer for each in inside if each.by_threads} & shared:
            writes = [each.writes for each in inside if each.buffer is buffer]
            if not any(writes) or (writes == [True] and buffer.type.pointer):
                phases.add(buffer)
        return phases

    def _barriers(self, guarded: list[Value], latest: dict[Value, Value]) -> Iterator[Op]:
        """Each thread fences its own accesses, and then all meet."""
        staged = [x for x in guarded if x.type.storage == "shared" and x.type.dtype != MBARRIER]
        for kind, values in ((FENCE, staged), (BLOCK, guarded)):
            if values:
                self._made += 1
                results = tuple(Value(f"{value.name}.{self._made}", value.type) for value in values)
                yield Op("barrier", tuple(latest.get(value, value) for value in values), results, kind)
                latest.update(zip(values, results, strict=True))


def merge_barriers(block: Block) -> Block:
    """Make one barrier of two of a kind that have no access to memory between them.

    a = barrier(x); b = barrier(y)  ->  a, b = barrier(x, y)
    """
    ops: list[Op] = []
    merged: dict[Value, Value] = {}
    for op in block.ops:
        op = _renamed(replace(op, body=op.body and merge_barriers(op.body)), merged)
        if _is_derived(op) and (position := _neighbour(ops, op)) is not None:
            first = ops.pop(position)
            twice = {
                new: old for old, new in zip(op.operands, op.results, strict=True) if old in first.results
            }
            merged |= twice
            rest = [pair for pair in zip(op.operands, op.results, strict=True) if pair[1] not in twice]
            operands, results = (tuple(pair[side] for pair in rest) for side in (0, 1))
            op = replace(op, operands=first.operands + operands, results=first.results + results)
        ops.append(op)
    return Block(block.arguments, tuple(ops), tuple(merged.get(value, value) for value in block.yields))


def _neighbour(ops: list[Op], barrier: Op) -> int | None:
    """The position of an earlier barrier that could as well be where this one is."""
    used: set[Value] = set()
    for position, op in reversed(list(enumerate(ops))):
        if op.opcode == "barrier" and op.attribute == barrier.attribute:
            return position if used.isdisjoint(op.results) else None
        if not (op.is_pure or _is_derived(op)):
            break
        used.update(op.operands)
    return None


def prune_barriers(block: Block, guards_shared_memory: bool) -> Block:
    """Drop each barrier without which every hazard is still guarded.

    a = barrier(x); load(a); b = barrier(a); load(b)  ->  load(x); load(x)

    With `guards_shared_memory`, the compiler puts its own block barriers between accesses to shared memory.
    """
    if not count_barriers(block):
        return block
    memory, dropped = _Memory(block), set[Value]()
    for op in filter(_is_derived, block.walk()):
        hazards = _Hazards(memory, dropped | {op.results[0]}, guards_shared_memory)
        hazards.run(block, frozenset())
        if not hazards.found:
            dropped.add(op.results[0])
    return _without(block, dropped)


_Unguarded = frozenset[tuple[Barrier, Access]]
"""Accesses by threads, each with a kind of barrier that has not followed it yet."""


class _Hazards:
    """Follows a program as if the barriers with the results `dropped` were not there."""

    def __init__(self, memory: _Memory, dropped: set[Value], guards_shared_memory: bool) -> None:
        self._memory, self._dropped, self._guards_shared_memory = memory, dropped, guards_shared_memory
        self.found = False

    def run(self, block: Block, unguarded: _Unguarded) -> _Unguarded:
        for op in block.ops:
            if op.body:
                # A loop's second turn meets what its first left behind, and a loop may not run at all.
                once = self.run(op.body, unguarded)
                unguarded |= once | (self.run(op.body, once) if op.opcode == "loop" else once)
            elif _is_derived(op) and op.results[0] not in self._dropped:
                buffers = {self._memory.buffers[value] for value in op.operands}
                unguarded = frozenset(
                    (kind, each)
                    for kind, each in unguarded
                    if kind != op.attribute or each.buffer not in buffers
                )
            for access in self._memory.accesses(op):
                self.found |= any(self._collide(kind, earlier, access) for kind, earlier in unguarded)
                if access.by_threads:
                    unguarded |= {(BLOCK, access), (FENCE, access)}
        return unguarded

    def _collide(self, missing: Barrier, earlier: Access, later: Access) -> bool:
        if earlier.buffer is not later.buffer or not (earlier.writes or later.writes):
            return False
        if missing == FENCE:
            return not later.by_threads
        if later.buffer.type.pointer:
            return not (earlier.writes and later.writes)  # Each element of an output is stored once.
        return not self._guards_shared_memory


def _without(block: Block, dropped: set[Value]) -> Block:
    ops = []
    names: dict[Value, Value] = {}
    for op in block.ops:
        op = _renamed(replace(op, body=op.body and _without(op.body, dropped)), names)
        if op.results and op.results[0] in dropped:
            names.update(zip(op.results, op.operands, strict=True))
        else:
            ops.append(op)
    return Block(block.arguments, tuple(ops), tuple(names.get(value, value) for value in block.yields))
