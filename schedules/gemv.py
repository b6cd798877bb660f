"""Schedules for a GEMV: a product of one or two rows, in many small blocks, with no tensor cores.

A block takes a few columns and all of K. Each thread loads vectors of weights in a few unrolled steps, so
that all its loads are in flight at once, and the threads add up their sums at the end.

A small float32 product of more rows gains too. It has no tensor cores to lose, and in a loop would wait at
every step.
"""

import functools
import itertools
import math
from dataclasses import dataclass

from schedules.chain import leaving_room
from schedules.matmul import Matmul, MatmulSchedule, Tile, instructions_for
from schedules.target import Target
from schedules.times import Estimate, bound_of, dram_us
from schedules.units import ITEM_BYTES, VECTOR_BYTES, ceil_div, next_power_of_two

MOST_ROWS = 2
"""Each further row costs an instruction for every weight. At four they outlast the weights' bytes."""
_MOST_STEPS = 8
_MOST_SHARING = 16
"""So many blocks in a row read the same weights, for other rows."""
_ROWS, _COLUMNS, _WARPS = (1, 2, 4, 8), (2, 4, 8, 16), (1, 2, 4, 8)
_BOOKKEEPING_REGISTERS, _MOST_REGISTERS = 32, 168
_BLOCK_OPERATIONS = 120
"""For each thread: its addresses, the prefetch and the epilogue."""
_ISSUE_SHARE, _SCHEDULERS = 0.7, 4
_RANKING_SHARE = 0.01
"""What does not set the pace adds this share of its time, so that schedules at the roofline have an order."""


@dataclass(frozen=True)
class GemvSchedule(MatmulSchedule):
    vector: int = 1
    """How many neighbours along K one thread takes in a step."""

    def __str__(self) -> str:
        return super().__str__().replace(", 1 stages", "")


def refusal(problem: Matmul, target: Target) -> str | None:
    if problem.m > MOST_ROWS and instructions_for(problem, target)[0].name != "fma":
        return f"more than {MOST_ROWS} rows are faster on tensor cores"
    if not problem.along_k[1]:
        return "a block's few columns of the weight would not fill a cache line"
    return (
        None if candidates(problem, target) else "its K, or a group of its columns, is too much for one block"
    )


@functools.lru_cache(maxsize=4096)
def candidates(problem: Matmul, target: Target) -> list[GemvSchedule]:
    """The fastest first. A step is one vector of A for each thread."""
    found, vector = [], VECTOR_BYTES // ITEM_BYTES[problem.dtype]
    heights = [rows for rows in _ROWS if min(problem.m, MOST_ROWS) <= rows <= next_power_of_two(problem.m)]
    for rows, columns, warps in itertools.product(heights, _COLUMNS, _WARPS):
        depth = min(warps * target.chip.warp_size * vector, next_power_of_two(problem.k))
        tile = Tile(rows, columns * problem.accumulators, max(depth, vector), 1, warps)
        is_busy = warps == 1 or depth == warps * target.chip.warp_size * vector
        most = min(leaving_room(problem.m, target).chip.registers_per_thread(warps), _MOST_REGISTERS)
        fits = ceil_div(problem.k, depth) <= _MOST_STEPS and _registers(problem, tile, target) <= most
        if is_busy and fits and columns >= problem.group_n:
            sharing = min(next_power_of_two(ceil_div(problem.m, rows)), _MOST_SHARING)
            found.append(
                GemvSchedule(tile, "gemv", sharing, accumulators=problem.accumulators, vector=vector)
            )
    return sorted(found, key=lambda schedule: estimate(problem, schedule.tile, target).us)


def shrink(problem: Matmul, schedule: MatmulSchedule, target: Target, resource: str) -> MatmulSchedule | None:
    registers = _registers(problem, schedule.tile, target)
    return next(
        (x for x in candidates(problem, target) if _registers(problem, x.tile, target) < registers), None
    )


def _registers(problem: Matmul, tile: Tile, target: Target) -> int:
    """For each thread: its sums, its weights, and a step of A. ptxas keeps up to four steps in flight."""
    lanes = ceil_div(tile.block_k, tile.warps * target.chip.warp_size)
    weights = min(ceil_div(problem.k, tile.block_k), 4) * lanes * tile.block_n * problem.item_bytes[1] / 4
    rows = tile.block_m * (tile.block_n + lanes * (2 + problem.prologue.running))
    return _BOOKKEEPING_REGISTERS + rows + math.ceil(weights)


def resident_blocks(problem: Matmul, tile: Tile, target: Target) -> int:
    chip, threads = target.chip, tile.warps * target.chip.warp_size
    by_registers = chip.registers_per_multiprocessor // (threads * _registers(problem, tile, target))
    return max(min(by_registers, chip.threads_per_multiprocessor // threads, 32), 1)


def estimate(problem: Matmul, tile: Tile, target: Target) -> Estimate:
    """A block's start, and then the slowest of DRAM, the instructions, the way from L2 and the waves."""
    rates, (a_operations, b_operations) = target.rates, problem.prologue.operations
    blocks, multiprocessors = tile.blocks(problem), target.chip.multiprocessors
    blocks_each, depth = ceil_div(blocks, multiprocessors), ceil_div(problem.k, tile.block_k) * tile.block_k
    sums, threads = tile.block_m * tile.block_n, tile.warps * target.chip.warp_size
    # An element is widened as it arrives, and a computed one is also rounded and widened again.
    for_a, for_b = (1 + (count and count + 2) for count in (a_operations, b_operations))
    for_b += VECTOR_BYTES // problem.load_bytes[1] - 1 + (problem.b_dtype != problem.dtype)
    if problem.dtype == "float32":  # Nothing is widened, but a product and its addition stay apart.
        for_a, for_b = for_a - 1, for_b - 1 + tile.block_m
    operations = depth * (tile.block_m * for_a + tile.block_n * for_b + sums)
    # A sum is finished by a shuffle and an addition for each halving of the threads.
    operations += threads * (_BLOCK_OPERATIONS + 2 * (threads.bit_length() - 1) * sums)
    issue_us = 2 * blocks_each * operations * multiprocessors / (target.instructions[-1].tflops * 1e6)
    block_bytes = problem.k * (tile.block_m * problem.item_bytes[0] + tile.block_n * problem.item_bytes[1])
    feed_us = blocks_each * block_bytes / (rates.l2_gb_per_s_per_multiprocessor * 1e3)
    # A warp issues its own instructions one after another, on a quarter of the multiprocessor.
    alone_us = issue_us / blocks_each * max(_SCHEDULERS / tile.warps, 1) / _ISSUE_SHARE
    start_us = max(rates.block_start_us, alone_us) + rates.load_latency_us
    # Packed or unaligned weights meet A in shared memory, and no load moves above that step's barrier.
    is_restaged = problem.packed[1] > 1 or problem.load_bytes[1] < VECTOR_BYTES
    later_trips = len(problem.prologue.passes) + is_restaged * (depth // tile.block_k - 1)
    start_us += later_trips * rates.load_latency_us * rates.l2_latency_share
    later_waves = max(blocks_each / resident_blocks(problem, tile, target) - 1, 0)
    epilogue_bytes = problem.product_elements * (problem.fused.read_bytes + problem.fused.write_bytes)
    memory_us = dram_us(sum(problem.operand_bytes) + epilogue_bytes, target)
    times_us = memory_us, issue_us / _ISSUE_SHARE, feed_us, later_waves * start_us
    us = rates.launch_us + start_us + max(times_us) + _RANKING_SHARE * (sum(times_us) - max(times_us))
    return Estimate(us, bound_of(us, rates.launch_us, issue_us))
