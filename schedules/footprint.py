"""Estimates of the shared memory and registers that a matmul tile needs.

They only prune. The compiled binary has the last word, since Triton's allocation changes between releases.
"""

import math

from schedules.matmul import Matmul, Tile, instruction_for
from schedules.target import Target
from schedules.units import ASYNC_COPY_BYTES, ceil_div

_BOOKKEEPING_REGISTERS = 24
"""Indices, loop counters, masks and descriptors."""


def _operand_tile_bytes(problem: Matmul, tile: Tile) -> tuple[int, int]:
    a_item, b_item = problem.item_bytes
    return tile.block_m * tile.block_k * a_item, tile.block_n * tile.block_k * b_item


def pipeline_bytes(problem: Matmul, tile: Tile, target: Target) -> int:
    """Every stage of both operands."""
    instruction = instruction_for(problem, tile, target)
    stages = tile.stages if instruction.asynchronous else max(tile.stages - 1, 1)
    total = 0
    for size, load_bytes, item_bytes, along_k in zip(
        _operand_tile_bytes(problem, tile),
        problem.load_bytes,
        problem.item_bytes,
        problem.along_k,
        strict=True,
    ):
        buffers = stages if load_bytes >= ASYNC_COPY_BYTES else 1
        # Only 16-bit operands can be transposed on their way from shared memory to the tensor cores.
        transposed = instruction.asynchronous and item_bytes != 2 and not along_k
        total += size * (buffers + transposed)
    return total


def scratch_bytes(problem: Matmul, tile: Tile, slices: int) -> int:
    """The epilogue moves values between the accumulator's layout and memory's through shared memory."""
    return tile.block_m * tile.block_n // slices * problem.fused.widest_bytes


def shared_bytes(problem: Matmul, tile: Tile, target: Target, slices: int = 1) -> int:
    """The scratch reuses the stages, which are dead by then."""
    return max(pipeline_bytes(problem, tile, target), scratch_bytes(problem, tile, slices))


def loop_registers(problem: Matmul, tile: Tile, target: Target) -> int:
    """Per thread, in the K loop: accumulators, an address for each load, and operands in flight."""
    threads = tile.warps * target.chip.warp_size
    accumulators = ceil_div(tile.block_m * tile.block_n, threads)
    total = _BOOKKEEPING_REGISTERS + accumulators
    for size, load_bytes in zip(_operand_tile_bytes(problem, tile), problem.load_bytes, strict=True):
        loads = ceil_div(size, threads * load_bytes)
        total += loads * (2 if load_bytes >= ASYNC_COPY_BYTES else 3)
    if not instruction_for(problem, tile, target).asynchronous:
        # A square of accumulators needs a fragment of A and of B for each side, double-buffered.
        total += 4 * math.isqrt(accumulators)
    return total


def epilogue_registers(problem: Matmul, tile: Tile, target: Target, slices: int) -> int:
    """Per thread, after the loop: the accumulators, and one slice's side inputs, results and addresses."""
    epilogue = problem.fused
    accumulators = ceil_div(tile.block_m * tile.block_n, tile.warps * target.chip.warp_size)
    per_element = (epilogue.read_bytes + epilogue.write_bytes) / 4 + 1 / epilogue.vector_elements
    return _BOOKKEEPING_REGISTERS + accumulators + math.ceil(accumulators / slices * per_element)


def resident_blocks(problem: Matmul, tile: Tile, target: Target) -> int:
    """How many blocks one multiprocessor runs at once."""
    chip = target.chip
    threads = tile.warps * chip.warp_size
    return max(
        1,
        min(
            chip.shared_bytes_per_multiprocessor // pipeline_bytes(problem, tile, target),
            chip.registers_per_multiprocessor // (threads * loop_registers(problem, tile, target)),
            chip.threads_per_multiprocessor // threads,
        ),
    )
