"""Estimates of the shared memory and registers that a matmul tile needs.

They only prune. The compiled binary has the last word, since Triton's allocation changes between releases.
"""

import math
from typing import NamedTuple

from schedules.matmul import SPLIT_PARTS, Matmul, Tile, instruction_for
from schedules.target import Chip, Instruction, Target
from schedules.units import ASYNC_COPY_BYTES, ITEM_BYTES, VECTOR_BYTES, ceil_div, round_up

_BOOKKEEPING_REGISTERS = 24
"""Indices, loop counters, masks and descriptors."""
_REGISTER_GRANULE = 8
_RESERVED_SHARED_BYTES = 1024
"""What the driver keeps for itself in each block."""
_MOST_RESIDENT_BLOCKS = 32
_MOST_THREADS = 1024


def restaged(problem: Matmul, instruction: Instruction) -> tuple[bool, bool]:
    """Whether A and B go through registers and back, for an instruction that reads shared memory itself.

    Only 16-bit operands can be transposed on their way from there to the tensor cores, and none converted.
    An A that a prologue has computed is multiplied from registers.
    """
    if not instruction.asynchronous:
        return False, False
    if problem.split:
        return False, True
    dtype, (a_along_k, b_along_k) = problem.dtype, problem.along_k
    transposes = ITEM_BYTES[dtype] == 2
    a_computed, b_computed = problem.prologue.operations
    return (
        (problem.a_dtype != dtype and not a_computed) or not (a_along_k or transposes),
        problem.b_dtype != dtype or b_computed > 0 or not (b_along_k or transposes),
    )


def pipeline_bytes(problem: Matmul, tile: Tile, target: Target) -> int:
    """Every stage of both operands."""
    return _pipeline_bytes(problem, tile, instruction_for(problem, tile, target))


def _pipeline_bytes(problem: Matmul, tile: Tile, instruction: Instruction) -> int:
    stages = tile.stages if instruction.asynchronous else max(tile.stages - 1, 1)
    total, sides, again = 0.0, (tile.block_m, tile.block_n), restaged(problem, instruction)
    restaged_bytes = SPLIT_PARTS * ITEM_BYTES["bfloat16"] if problem.split else ITEM_BYTES[problem.dtype]
    for operand in (0, 1):
        buffers = stages if problem.load_bytes[operand] >= ASYNC_COPY_BYTES else 1
        item_bytes = buffers * problem.item_bytes[operand] + again[operand] * restaged_bytes
        total += sides[operand] * tile.block_k * item_bytes
    return math.ceil(total)


def scratch_bytes(problem: Matmul, tile: Tile, slices: int) -> int:
    """The epilogue moves values between the accumulator's layout and memory's through shared memory."""
    return tile.block_m * tile.block_n // slices * problem.fused.widest_bytes


def shared_bytes(problem: Matmul, tile: Tile, target: Target, slices: int = 1) -> int:
    """The scratch reuses the stages, which are dead by then."""
    return max(pipeline_bytes(problem, tile, target), scratch_bytes(problem, tile, slices))


def loop_registers(problem: Matmul, tile: Tile, target: Target) -> int:
    """Per thread, in the K loop: accumulators, an address for each load, and operands in flight."""
    return _loop_registers(problem, tile, instruction_for(problem, tile, target), target.chip)


def _loop_registers(problem: Matmul, tile: Tile, instruction: Instruction, chip: Chip) -> int:
    threads, sides = tile.warps * chip.warp_size, (tile.block_m, tile.block_n)
    accumulators = ceil_div(tile.block_m * tile.block_n, threads)
    total = _BOOKKEEPING_REGISTERS + accumulators * (1 + problem.promoted)
    for operand, load_bytes in enumerate(problem.load_bytes):
        loads = math.ceil(
            sides[operand] * tile.block_k * problem.item_bytes[operand] / (threads * load_bytes)
        )
        total += loads * (2 if load_bytes == VECTOR_BYTES else 3)
    if problem.prologue.operations[0]:
        total += (1 + problem.prologue.running) * ceil_div(tile.block_m * tile.block_k, threads)
    if not instruction.asynchronous:
        # A square of accumulators needs a fragment of A and of B for each side, double-buffered.
        total += 4 * math.isqrt(accumulators)
        if problem.split:  # A warp holds every part of its share of a step's operands.
            total += SPLIT_PARTS * math.isqrt(accumulators) * tile.block_k // 8
    return total


def epilogue_registers(problem: Matmul, tile: Tile, target: Target, slices: int) -> int:
    """Per thread, after the loop: the accumulators, and one slice's side inputs, results and addresses."""
    epilogue = problem.fused
    accumulators = ceil_div(tile.block_m * tile.block_n, tile.warps * target.chip.warp_size)
    per_element = (epilogue.read_bytes + epilogue.write_bytes) / 4 + 1 / epilogue.vector_elements
    return _BOOKKEEPING_REGISTERS + accumulators + math.ceil(accumulators / slices * per_element)


class Occupancy(NamedTuple):
    resident: int
    """How many blocks one multiprocessor runs at once: none, if the stages do not fit."""
    spilled_registers: int
    """Per thread, in the K loop."""


def occupancy(problem: Matmul, tile: Tile, instruction: Instruction, chip: Chip) -> Occupancy:
    threads, stage_bytes = tile.warps * chip.warp_size, _pipeline_bytes(problem, tile, instruction)
    if stage_bytes > chip.shared_bytes_per_block or threads > _MOST_THREADS:
        return Occupancy(0, 0)
    needed = _loop_registers(problem, tile, instruction, chip)
    held = min(needed, chip.registers_per_thread(tile.warps))
    reserved_bytes = _RESERVED_SHARED_BYTES if chip.backend == "cuda" else 0
    resident = min(
        chip.shared_bytes_per_multiprocessor // (stage_bytes + reserved_bytes),
        chip.registers_per_multiprocessor // (threads * round_up(held, _REGISTER_GRANULE)),
        chip.threads_per_multiprocessor // threads,
        _MOST_RESIDENT_BLOCKS,
    )
    return Occupancy(max(resident, 1), needed - held)


def resident_blocks(problem: Matmul, tile: Tile, target: Target) -> int:
    return max(occupancy(problem, tile, instruction_for(problem, tile, target), target.chip).resident, 1)
