"""Check that a program is well formed, so that a builder's mistake is named here and not by Triton."""

import math
from collections.abc import Callable

from inductor_ext.ir.builder import broadcast_shapes
from inductor_ext.ir.printer import print_op
from inductor_ext.ir.program import MBARRIER, PHASE, Block, InvalidProgram, Op, Type, Value
from inductor_ext.region.dtypes import BOOL, HALVES, INT32


def _fits(value: Value, into: Type) -> bool:
    shape = value.type.shape
    return not shape or (
        len(shape) == len(into.shape) and all(a in (1, b) for a, b in zip(shape, into.shape, strict=True))
    )


def _elementwise(op: Op) -> bool:
    result = op.results[0].type
    shape = broadcast_shapes(*(operand.type.shape for operand in op.operands))
    return shape == result.shape and all(_fits(operand, result) for operand in op.operands)


def _access(pointer: Value, data: Value, masks: tuple[Value, ...]) -> bool:
    return (
        pointer.type.pointer
        and pointer.type.dtype == data.type.dtype
        and all(_fits(value, pointer.type) for value in (data, *masks))
        and all(mask.type.dtype == BOOL for mask in masks)
    )


def _dot(op: Op) -> bool:
    a, b, accumulator = (operand.type for operand in op.operands)
    shapes_agree = a.shape[1] == b.shape[0] and accumulator.shape == (a.shape[0], b.shape[1])
    return shapes_agree and a.dtype.bits == b.dtype.bits and accumulator == op.results[0].type


def _reduce(op: Op) -> bool:
    assert op.body is not None
    scalars = [Type(operand.type.dtype) for operand in op.operands]
    one_shape = len({operand.type.shape for operand in op.operands}) == 1
    return one_shape and [value.type for value in (*op.body.arguments, *op.body.yields)] == 3 * scalars


def _in_two(op: Op) -> bool:
    return op.operands[0].type.shape[1] == 2 * op.results[0].type.shape[1]


def _carries(op: Op) -> bool:
    return all(len({value.type for value in values}) == 1 for values in op.carried)


def _barrier(op: Op) -> bool:
    guarded, rest = op.operands[: len(op.results)], op.operands[len(op.results) :]
    aliases = bool(guarded) and [x.type for x in guarded] == [x.type for x in op.results]
    if op.attribute.kind != "mbarrier_wait":
        return aliases and not rest
    return aliases and len(rest) == 3 and _is_mbarrier(*rest[:2]) and rest[2].type == PHASE


def _is_slot(buffer: Value, slot: Value) -> bool:
    return buffer.type.storage == "shared" and slot.type == Type(INT32)


def _is_mbarrier(buffer: Value, slot: Value) -> bool:
    return _is_slot(buffer, slot) and buffer.type.dtype == MBARRIER


def _box(descriptor: Value, tile: Value, *coordinates: Value) -> bool:
    block = Type(tile.type.dtype, tile.type.shape[-len(coordinates) :], storage="descriptor")
    return descriptor.type == block and all(each.type == Type(INT32) for each in coordinates)


def _copy(buffer: Value, slot: Value, descriptor: Value, *coordinates: Value) -> bool:
    return _is_slot(buffer, slot) and _box(descriptor, buffer, *coordinates)


def _moves(buffer: Value, slot: Value, tile: Value) -> bool:
    same = buffer.type.dtype == tile.type.dtype and math.prod(buffer.type.shape[1:]) == math.prod(
        tile.type.shape
    )
    return _is_slot(buffer, slot) and same


_TAKE_PHASES = ("flip", "advance", "barrier", "loop", "when")
_SEE_OUTSIDE = ("loop", "when", "specialize", "partition")

_RULES: dict[str, Callable[[Op], bool]] = {
    "program_id": lambda op: not op.results[0].type.shape,
    "arange": lambda op: sum(extent > 1 for extent in op.results[0].type.shape) <= 1,
    "constant": lambda op: isinstance(op.attribute, str),
    "index": _elementwise,
    "inside": _elementwise,
    "offset": lambda op: _elementwise(op) and op.operands[0].type.pointer,
    "cast": _elementwise,
    "from_code": lambda op: _elementwise(op) and not op.operands[0].type.dtype.is_float,
    "field": lambda op: _elementwise(op) and op.results[0].type.dtype in HALVES,
    "apply": _elementwise,
    "broadcast": lambda op: _fits(op.operands[0], op.results[0].type),
    "halves": _in_two,
    "alternate": _in_two,
    "reshape": lambda op: math.prod(op.operands[0].type.shape) == math.prod(op.results[0].type.shape),
    "repeat": lambda op: (
        op.operands[0].type.shape[1 - op.attribute] == op.results[0].type.shape[1 - op.attribute]
    ),
    "running_sum": _elementwise,
    "reduce": _reduce,
    "assert": lambda op: op.operands[0].type.dtype == BOOL,
    "dot": _dot,
    "finished": _elementwise,
    "load": lambda op: _access(op.operands[0], op.results[0], op.operands[1:]),
    "store": lambda op: _access(op.operands[0], op.operands[1], op.operands[2:]),
    "transpose": lambda op: op.operands[0].type.shape[::-1] == op.results[0].type.shape,
    "box_load": lambda op: _box(op.operands[0], op.results[0], *op.operands[1:]),
    "box_store": lambda op: _box(*op.operands),
    "prefetch": lambda op: op.operands[0].type.pointer and _fits(op.operands[1], op.operands[0].type),
    "signal_successor": lambda op: op.operands[0].type == Type(INT32),
    "await_predecessor": lambda op: not op.operands,
    "await_loads": lambda op: not op.operands,
    "loop": _carries,
    "swap": lambda op: op.operands[0].type.shape[1] >= 2 * op.attribute,
    "when": lambda op: op.operands[0].type == Type(BOOL) and _carries(op),
    "squeeze": lambda op: op.operands[0].type.shape == (*op.results[0].type.shape, 1),
    "barrier": _barrier,
    "allocate": lambda op: op.results[0].type.storage == "shared",
    "shared_store": lambda op: _moves(*op.operands),
    "shared_load": lambda op: _moves(*op.operands, *op.results),
    "tma_load": lambda op: _copy(*op.operands[:2], *op.operands[3:]) and _is_mbarrier(*op.operands[2:0:-1]),
    "tma_store": lambda op: _copy(*op.operands),
    "init": lambda op: op.operands[0].type.dtype == MBARRIER,
    "expect": lambda op: _is_mbarrier(*op.operands),
    "arrive": lambda op: _is_mbarrier(*op.operands[:2]),
    "phase": lambda op: op.attribute in ("even", "odd") and op.results[0].type == PHASE,
    "flip": lambda op: op.operands[0].type == op.results[0].type == PHASE,
    "advance": lambda op: [x.type for x in (*op.operands, *op.results)] == [Type(INT32), PHASE] * 2,
    "accumulator": lambda op: op.results[0].type.shape[1] == op.attribute.width,
    "mma": lambda op: all(_is_slot(buffer, op.operands[2]) for buffer in op.operands[:2]),
    "relayout": lambda op: op.operands[0].type == op.results[0].type,
    "specialize": lambda op: op.body is not None and all(each.opcode == "partition" for each in op.body.ops),
    "partition": lambda op: op.body is not None,
}


def verify(block: Block, outer: frozenset[Value] = frozenset()) -> None:
    defined = {*outer, *block.arguments}
    for op in block.ops:
        if missing := [value.name for value in op.operands if value not in defined]:
            raise InvalidProgram(f"{missing[0]} is not defined at: {print_op(op)}")
        tiles = [result.type for result in op.results if result.type.storage == "registers"]
        if any(extent & (extent - 1) for tile in tiles for extent in tile.shape):
            raise InvalidProgram(f"a tile's extents must be powers of two: {print_op(op)}")
        if op.opcode not in (*_TAKE_PHASES, "phase") and any(
            x.type == PHASE for x in op.operands + op.results
        ):
            raise InvalidProgram(f"a phase can only be flipped, advanced or waited for: {print_op(op)}")
        if not _RULES[op.opcode](op):
            raise InvalidProgram(f"the types do not fit the op: {print_op(op)}")
        if op.body:
            verify(op.body, frozenset(defined if op.opcode in _SEE_OUTSIDE else ()))
        if op.opcode == "barrier":
            # From here on only the results name these buffers, so nothing can slip past the barrier.
            defined -= {x for x in op.operands[: len(op.results)] if x.type.storage == "shared"}
        defined.update(op.results)
    if missing := [value.name for value in block.yields if value not in defined]:
        raise InvalidProgram(f"{missing[0]} is yielded but not defined")
