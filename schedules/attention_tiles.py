"""Tiles for our own attention, and their predicted times.

A block holds some rows of queries, and goes along the keys. No such kernel has been timed, so the constants
here are guesses, made against it.
"""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from schedules.cost import Estimate, bound_of, dram_us, streaming_us
from schedules.fitting import Resource
from schedules.matmul import SMALLEST_SIDE, Matmul, Tile, instruction_for, instructions_for
from schedules.overlap import overlapped
from schedules.target import Instruction, Target
from schedules.units import ITEM_BYTES, VECTOR_BYTES, ceil_div, clamp, next_power_of_two, round_up

KEY_GRANULE = 64
"""The pieces of split keys are multiples of this."""
WIDEST_HEAD = 256

_ISSUE_SHARE = 0.7
"""Of the time, in which a busy multiprocessor works on either the products or the softmax."""
_SOFTMAX_OPERATIONS = 8
_ROW_OPERATIONS, _BARRIERS = 64, 2
"""In each step, beside rescaling the accumulator: a row's shuffles and state, and a block's barriers."""
_STEP_WAIT_US = 0.3
"""A step's products, shuffles and barriers wait for each other."""
_BOOKKEEPING_REGISTERS = 48
_SPLIT_MARGIN, _MOST_PIECES = 1.1, 32
_FEWEST_UNMASKED_STEPS = 8


@dataclass(frozen=True)
class FusedAttention:
    groups: int
    """How many sets of keys and values there are: the batch times the key heads."""
    rows: int
    """The queries of all the heads that share one set."""
    keys: int
    width: int
    value_width: int
    dtype: str = "bfloat16"
    tf32: bool = False
    visited_share: float = 1
    """Of the keys, for the average row."""
    score_operations: int = 0
    score_bytes: int = 0
    """What is loaded for each score, such as a bias."""
    load_bytes: int = VECTOR_BYTES
    """The widest loads of keys and values."""

    @property
    def product(self) -> Matmul:
        return Matmul(self.rows, self.value_width, self.keys, self.dtype, self.dtype, tf32=self.tf32)


@dataclass(frozen=True)
class AttentionSchedule:
    tile: Tile
    """Rows, columns of the values, and keys in a step."""
    instruction: str
    depth: int
    """How much of a head's width one product of queries and keys takes."""
    unmasked_interior: bool = False
    """The steps that lie wholly inside the mask get a loop of their own."""

    @property
    def awaited(self) -> bool:
        """The probabilities lie in registers, which the next step overwrites."""
        return self.instruction == "wgmma"

    def __str__(self) -> str:
        notes = ", unmasked interior" * self.unmasked_interior + ", each step awaited" * self.awaited
        return f"{self.instruction} {self.tile}{notes}"


@functools.lru_cache(maxsize=1024)
def candidates(problem: FusedAttention, target: Target) -> tuple[AttentionSchedule, ...]:
    """Those that are estimated to fit, the fastest first. The smallest is always among them."""
    schedules = [_completed(problem, tile, target) for tile in _tiles(problem, target)]
    fitting = [each for each in schedules if _resident_blocks(problem, each, target)] or schedules[-1:]
    return tuple(sorted(fitting, key=lambda each: estimate(problem, each, target).us))


def invariant_candidates(problem: FusedAttention, target: Target) -> tuple[AttentionSchedule, ...]:
    """Ranked for a problem whose counts are fixed, so that a row's keys are always added in one order."""
    return candidates(_nominal(problem), target)


def _nominal(problem: FusedAttention) -> FusedAttention:
    return FusedAttention(32, 64, 256, problem.width, problem.value_width, problem.dtype, problem.tf32)


def _tiles(problem: FusedAttention, target: Target) -> list[Tile]:
    """The largest first. Without tensor cores a step is unrolled into scalar instructions, so it is small."""

    def sides(extent: int, most: int) -> list[int]:
        longest = clamp(next_power_of_two(extent), SMALLEST_SIDE, most)
        return [side for side in (256, 128, 64, 32, 16) if side <= longest]

    most = 32 if instructions_for(problem.product, target)[0].name == "fma" else 128
    stages = (2, 1) if target.chip.backend == "hip" else (3, 2)
    columns = sides(problem.value_width, WIDEST_HEAD)[:2]
    shapes = itertools.product(sides(problem.rows, most), columns, sides(problem.keys, most), stages)
    return [Tile(m, n, k, count, 8 if m == 128 else 4) for m, n, k, count in shapes]


def _completed(problem: FusedAttention, tile: Tile, target: Target) -> AttentionSchedule:
    depth = clamp(next_power_of_two(problem.width), SMALLEST_SIDE, WIDEST_HEAD)
    is_long = tile.block_m >= 64 and problem.keys >= _FEWEST_UNMASKED_STEPS * tile.block_k
    return AttentionSchedule(tile, instruction_for(problem.product, tile, target).name, depth, is_long)


def _shared_bytes(problem: FusedAttention, schedule: AttentionSchedule) -> int:
    """The queries, and each stage of the keys, the values and any bias."""
    tile, item_bytes = schedule.tile, ITEM_BYTES[problem.dtype]
    per_key = (schedule.depth + tile.block_n) * item_bytes + tile.block_m * problem.score_bytes
    return tile.block_m * schedule.depth * item_bytes + tile.stages * tile.block_k * per_key


def _registers(problem: FusedAttention, schedule: AttentionSchedule, target: Target) -> int:
    """For each thread: the accumulator, the scores and their weights, addresses, and perhaps the queries."""
    tile, instruction = schedule.tile, instruction_for(problem.product, schedule.tile, target)
    held = tile.block_m * (tile.block_n + tile.block_k * (3 if problem.score_bytes else 2))
    held += tile.block_k * (schedule.depth + tile.block_n) * ITEM_BYTES[problem.dtype] // problem.load_bytes
    if not instruction.asynchronous:
        held += max(tile.block_m, tile.warps * SMALLEST_SIDE) * schedule.depth // 2
    return _BOOKKEEPING_REGISTERS + ceil_div(held, tile.warps * target.chip.warp_size)


def _resident_blocks(problem: FusedAttention, schedule: AttentionSchedule, target: Target) -> int:
    chip, warps = target.chip, schedule.tile.warps
    shared_bytes, registers = _shared_bytes(problem, schedule), _registers(problem, schedule, target)
    if shared_bytes > chip.shared_bytes_per_block or registers > chip.registers_per_thread(warps):
        return 0
    by_registers = chip.registers_per_multiprocessor // (registers * warps * chip.warp_size)
    return min(chip.shared_bytes_per_multiprocessor // shared_bytes, by_registers)


def shrink(
    problem: FusedAttention, schedule: AttentionSchedule, target: Target, resource: Resource
) -> AttentionSchedule | None:
    """The fastest schedule that needs clearly less of a resource."""

    def need(each: AttentionSchedule) -> int:
        return _registers(problem, each, target) if resource == "registers" else _shared_bytes(problem, each)

    return next((each for each in candidates(problem, target) if need(each) < 0.95 * need(schedule)), None)


def shrink_invariant(
    problem: FusedAttention, schedule: AttentionSchedule, target: Target, resource: Resource
) -> AttentionSchedule | None:
    return shrink(_nominal(problem), schedule, target, resource)


def safer(
    problem: FusedAttention, schedule: AttentionSchedule, target: Target
) -> tuple[FusedAttention, AttentionSchedule] | None:
    """After a fault of wgmma in the binary: a tile that is too short for that instruction."""
    others = (each for each in candidates(problem, target) if not each.awaited)
    return next(((problem, each) for each in others if schedule.awaited), None)


def estimate(problem: FusedAttention, schedule: AttentionSchedule, target: Target) -> Estimate:
    tile, rates, multiprocessors = schedule.tile, target.rates, target.chip.multiprocessors
    tiles = ceil_div(problem.rows, tile.block_m) * ceil_div(problem.value_width, tile.block_n)
    blocks_each = ceil_div(problem.groups * tiles, multiprocessors)
    # A bound that moves with the row falls inside a step.
    steps = ceil_div(problem.keys, tile.block_k)
    steps = min(steps, math.ceil(steps * problem.visited_share) + 1)

    arithmetic_us = _step_arithmetic_us(problem, schedule, target)
    key_bytes = (problem.width + problem.value_width) * ITEM_BYTES[problem.dtype]
    step_bytes = tile.block_k * (key_bytes + tile.block_m * problem.score_bytes)
    step_bytes *= VECTOR_BYTES // problem.load_bytes
    loading_us = step_bytes / (rates.l2_gb_per_s_per_multiprocessor * 1e3)
    busy_us = max(arithmetic_us, loading_us)
    alone_us = busy_us + _STEP_WAIT_US + rates.load_latency_us / max(tile.stages - 1, 1)
    rounds = ceil_div(blocks_each, max(_resident_blocks(problem, schedule, target), 1))
    start_us = rates.block_start_us + 2 * rates.load_latency_us
    chip_us = max(blocks_each * steps * busy_us, rounds * (start_us + steps * alone_us))

    vectors = problem.rows + problem.keys * (problem.visited_share if problem.rows <= tile.block_m else 1)
    memory_us = dram_us(problem.groups * vectors * key_bytes, target)
    us = rates.launch_us + overlapped(chip_us, memory_us, rates.overlap_order)
    return Estimate(us, bound_of(us, rates.launch_us, blocks_each * steps * arithmetic_us))


def _step_arithmetic_us(problem: FusedAttention, schedule: AttentionSchedule, target: Target) -> float:
    def us(operations: int, instruction: Instruction) -> float:
        """An operation counts as a multiplication with its addition."""
        return 2 * operations * target.chip.multiprocessors / (instruction.tflops * 1e6)

    tile, scores = schedule.tile, schedule.tile.block_m * schedule.tile.block_k
    depth = round_up(problem.width, schedule.depth) + tile.block_n
    scalar = instructions_for(Matmul(1, 1, 1, "float32", "float32"), target)[-1]
    products_us = us(scores * depth, instruction_for(problem.product, tile, target))
    operations = scores * (_SOFTMAX_OPERATIONS + problem.score_operations)
    operations += tile.block_m * (tile.block_n + _ROW_OPERATIONS)
    barriers_us = _BARRIERS * tile.warps * target.rates.warp_step_ns / 1e3
    return (products_us + us(operations, scalar)) / _ISSUE_SHARE + barriers_us


def plan(problem: FusedAttention, target: Target, may_split: bool) -> tuple[int, float]:
    """Into how many pieces to split the keys, and the predicted time, with the launch that merges them."""

    def us(pieces: int) -> float:
        piece = replace(problem, groups=problem.groups * pieces, keys=ceil_div(problem.keys, pieces))
        partial_bytes = 4 * piece.groups * problem.rows * problem.value_width
        merging_us = streaming_us(2 * partial_bytes, target) + target.rates.load_latency_us
        return estimate(piece, candidates(piece, target)[0], target).us + merging_us * (pieces > 1)

    most = min(_MOST_PIECES, problem.keys // KEY_GRANULE) if may_split else 1
    times = {1 << power: us(1 << power) for power in range(max(most, 1).bit_length())}
    best = min(times, key=lambda pieces: times[pieces] * (_SPLIT_MARGIN if pieces > 1 else 1))
    return best, times[best]
