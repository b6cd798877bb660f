"""Tiles for nested products, such as attention, and their predicted times.

A block holds some rows, and goes along the inner product's columns, which the outer one sums along. The names
are attention's: rows of queries go along the keys, and the inner product gives scores. No such kernel has
been timed, so the constants here are guesses, made against it.
"""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from schedules import margins
from schedules.chain import chained_us, leaving_room, start_us
from schedules.fitting import Resource
from schedules.matmul import SMALLEST_SIDE, Matmul, Tile, instruction_for, instructions_for
from schedules.target import Instruction, Target
from schedules.times import Estimate, bound_of, dram_us, overlapped
from schedules.units import ITEM_BYTES, VECTOR_BYTES, ceil_div, clamp, next_power_of_two, round_up

KEY_GRANULE = 64
"""The pieces of split keys are multiples of this."""
WIDEST_TILE = 256
_DEEP_STEP = 64
"""An inner product that is deeper than the widest tile goes in steps of this."""

_ISSUE_SHARE = 0.7
"""Of the time, in which a busy multiprocessor works on either the products or the softmax."""
_SOFTMAX_OPERATIONS = 8
_ROW_OPERATIONS, _BARRIERS = 64, 2
"""In each step, beside rescaling the accumulator: a row's shuffles and state, and a block's barriers."""
_STEP_WAIT_US = 0.3
"""A step's products, shuffles and barriers wait for each other."""
_BOOKKEEPING_REGISTERS = 48
_MOST_PIECES = 32
_FEWEST_UNMASKED_STEPS = 8


@dataclass(frozen=True)
class Nested:
    batches: int
    """How many sets of right operands there are: in attention, the batch times the key heads."""
    rows: int
    """The queries of all the heads that share one set."""
    keys: int
    width: int
    """The inner product's depth."""
    value_width: int
    """The outer product's columns. There are none if the scores only go into statistics."""
    dtype: str = "bfloat16"
    """The wider one, if the products differ."""
    tf32: bool = False
    visited_share: float = 1
    """Of the keys, for the average row."""
    score_operations: int = 0
    score_bytes: int = 0
    """What is loaded for each score, such as a bias."""
    load_bytes: int = VECTOR_BYTES
    """The widest loads of keys and values."""
    has_softmax: bool = True
    inner_products: int = 1
    """Two for a gate, and none where the scores are distances between points."""
    feeders: tuple[tuple[int, int], ...] = ()
    """The depth and the width of each product that a block computes ahead of its loop, in their order."""
    states_in_lanes: int = 0
    """Fields of statistics, such as a sum, that are kept for each key of a step until the loop ends."""

    gate_width: int | None = None
    """The depth of each further inner product, if it is less than `width`."""

    @property
    def depths(self) -> list[int]:
        """Of the inner products."""
        return [self.width, *[self.gate_width or self.width] * (self.inner_products - 1)][
            : self.inner_products
        ]

    @property
    def product(self) -> Matmul:
        return Matmul(
            self.rows, self.value_width or self.width, self.keys, self.dtype, self.dtype, tf32=self.tf32
        )


@dataclass(frozen=True)
class NestedSchedule:
    tile: Tile
    """Rows, columns of the values, and keys in a step."""
    instruction: str
    depth: int
    """How much of a head's width one product of queries and keys takes."""
    unmasked_interior: bool = False
    """The steps that lie wholly inside the mask get a loop of their own."""
    in_one_step: bool = True
    """The depth covers the whole width, so the queries are loaded once, ahead of the loop."""
    feeder_depths: tuple[int, ...] = ()

    @property
    def awaited(self) -> bool:
        """The probabilities lie in registers, which the next step overwrites."""
        return self.instruction == "wgmma"

    def __str__(self) -> str:
        notes = ", unmasked interior" * self.unmasked_interior + ", each step awaited" * self.awaited
        return f"{self.instruction} {self.tile}{notes}"


@functools.lru_cache(maxsize=1024)
def candidates(problem: Nested, target: Target) -> tuple[NestedSchedule, ...]:
    """Those that are estimated to fit, the fastest first. The smallest is always among them."""
    schedules = [completed(problem, tile, target) for tile in _tiles(problem, target)]
    limits = leaving_room(problem.rows, target)
    fitting = [each for each in schedules if _resident_blocks(problem, each, limits)] or schedules[-1:]
    return tuple(sorted(fitting, key=lambda each: estimate(problem, each, target).us))


def invariant_candidates(problem: Nested, target: Target) -> tuple[NestedSchedule, ...]:
    """Ranked for a problem whose counts are fixed, so that a row's keys are always added in one order."""
    return candidates(_nominal(problem), target)


def _nominal(problem: Nested) -> Nested:
    return Nested(32, 64, 256, problem.width, problem.value_width, problem.dtype, problem.tf32)


def _tiles(problem: Nested, target: Target) -> list[Tile]:
    """The largest first. Without tensor cores a step is unrolled into scalar instructions, so it is small."""

    def sides(extent: int, most: int) -> list[int]:
        longest = clamp(next_power_of_two(extent), SMALLEST_SIDE, most)
        return [side for side in (256, 128, 64, 32, 16) if side <= longest]

    most = 32 if instructions_for(problem.product, target)[0].name == "fma" else 128
    stages = (2, 1) if target.chip.backend == "hip" else (3, 2)
    columns = sides(problem.value_width, WIDEST_TILE)[:2]
    shapes = itertools.product(sides(problem.rows, most), columns, sides(problem.keys, most), stages)
    return [Tile(m, n, k, count, 8 if m == 128 else 4) for m, n, k, count in shapes]


def inner_step(width: int) -> tuple[int, bool]:
    """The step of a product along a width, and whether one covers it."""
    return (
        (max(next_power_of_two(width), SMALLEST_SIDE), True) if width <= WIDEST_TILE else (_DEEP_STEP, False)
    )


def completed(problem: Nested, tile: Tile, target: Target) -> NestedSchedule:
    depth, in_one_step = inner_step(problem.width)
    is_long = tile.block_m >= 64 and problem.keys >= _FEWEST_UNMASKED_STEPS * tile.block_k
    instruction, depths = instruction_for(problem.product, tile, target).name, (x for x, _ in problem.feeders)
    return NestedSchedule(tile, instruction, depth, is_long, in_one_step, tuple(depths))


def _shared_bytes(problem: Nested, schedule: NestedSchedule) -> int:
    """The queries, once or in stages, and each stage of the keys, the values and any bias."""
    tile, item_bytes = schedule.tile, ITEM_BYTES[problem.dtype]
    per_key = (
        problem.inner_products * schedule.depth + tile.block_n
    ) * item_bytes + tile.block_m * problem.score_bytes
    queries = tile.block_m * schedule.depth * item_bytes * (1 if schedule.in_one_step else tile.stages)
    feeders = sum(inner_step(depth)[0] * (tile.block_m + width) for depth, width in problem.feeders)
    return queries + tile.stages * tile.block_k * per_key + feeders * item_bytes


def _registers(problem: Nested, schedule: NestedSchedule, target: Target) -> int:
    """For each thread: the accumulator, the scores and their weights, addresses, and perhaps the queries."""
    tile, instruction = schedule.tile, instruction_for(problem.product, schedule.tile, target)
    score_tiles = 1 + max(problem.inner_products, 1) + bool(problem.score_bytes) + problem.states_in_lanes
    held = tile.block_m * (tile.block_n + tile.block_k * score_tiles)
    held += tile.block_m * schedule.depth // 2 * bool(problem.feeders)
    held += tile.block_k * (schedule.depth + tile.block_n) * ITEM_BYTES[problem.dtype] // problem.load_bytes
    if not instruction.asynchronous:
        held += max(tile.block_m, tile.warps * SMALLEST_SIDE) * schedule.depth // 2
    return _BOOKKEEPING_REGISTERS + ceil_div(held, tile.warps * target.chip.warp_size)


def _resident_blocks(problem: Nested, schedule: NestedSchedule, target: Target) -> int:
    chip, warps = target.chip, schedule.tile.warps
    shared_bytes, registers = _shared_bytes(problem, schedule), _registers(problem, schedule, target)
    if shared_bytes > chip.shared_bytes_per_block or registers > chip.registers_per_thread(warps):
        return 0
    by_registers = chip.registers_per_multiprocessor // (registers * warps * chip.warp_size)
    return min(chip.shared_bytes_per_multiprocessor // shared_bytes, by_registers)


def shrink(
    problem: Nested, schedule: NestedSchedule, target: Target, resource: Resource
) -> NestedSchedule | None:
    """The fastest schedule that needs clearly less of a resource."""

    def need(each: NestedSchedule) -> int:
        return _registers(problem, each, target) if resource == "registers" else _shared_bytes(problem, each)

    return next((each for each in candidates(problem, target) if need(each) < 0.95 * need(schedule)), None)


def shrink_invariant(
    problem: Nested, schedule: NestedSchedule, target: Target, resource: Resource
) -> NestedSchedule | None:
    return shrink(_nominal(problem), schedule, target, resource)


def safer(problem: Nested, schedule: NestedSchedule, target: Target) -> tuple[Nested, NestedSchedule] | None:
    """After a fault of wgmma in the binary: a tile that is too short for that instruction."""
    others = (each for each in candidates(problem, target) if not each.awaited)
    return next(((problem, each) for each in others if schedule.awaited), None)


def estimate(problem: Nested, schedule: NestedSchedule, target: Target) -> Estimate:
    tile, rates, multiprocessors = schedule.tile, target.rates, target.chip.multiprocessors
    tiles = ceil_div(problem.rows, tile.block_m) * ceil_div(problem.value_width or 1, tile.block_n)
    blocks_each = ceil_div(problem.batches * tiles, multiprocessors)
    # A bound that moves with the row falls inside a step.
    steps = ceil_div(problem.keys, tile.block_k)
    steps = min(steps, math.ceil(steps * problem.visited_share) + 1)

    arithmetic_us = _step_arithmetic_us(problem, schedule, target)
    key_bytes = (sum(problem.depths) + problem.value_width) * ITEM_BYTES[problem.dtype]
    step_bytes = tile.block_k * (key_bytes + tile.block_m * problem.score_bytes)
    step_bytes *= VECTOR_BYTES // problem.load_bytes
    inner_steps = max(ceil_div(problem.width, schedule.depth), 1)
    if not schedule.in_one_step:  # The queries are loaded again, and the inner loop's pipeline starts cold.
        step_bytes += tile.block_m * problem.width * ITEM_BYTES[problem.dtype]
    loading_us = step_bytes / (rates.l2_gb_per_s_per_multiprocessor * 1e3)
    busy_us = max(arithmetic_us, loading_us)
    alone_us = busy_us + inner_steps * (_STEP_WAIT_US + rates.load_latency_us / max(tile.stages - 1, 1))
    alone_us += 0 if schedule.in_one_step else 2 * rates.load_latency_us
    rounds = ceil_div(blocks_each, max(_resident_blocks(problem, schedule, target), 1))
    waits_us = rates.block_start_us + 2 * rates.load_latency_us
    feeding_us = _feeding_us(problem, schedule, target)
    waits_us += (
        feeding_us
        + sum(ceil_div(depth, inner_step(depth)[0]) for depth, _ in problem.feeders) * _STEP_WAIT_US
    )
    chip_us = max(blocks_each * (feeding_us + steps * busy_us), rounds * (waits_us + steps * alone_us))

    row_width = problem.value_width + (problem.feeders[0][0] if problem.feeders else problem.width)
    keys = problem.keys * (problem.visited_share if problem.rows <= tile.block_m else 1)
    moved_bytes = problem.rows * row_width * ITEM_BYTES[problem.dtype] + keys * key_bytes
    memory_us = dram_us(problem.batches * moved_bytes, target)
    us = rates.launch_us + overlapped(chip_us, memory_us, rates.overlap_order) / rates.nested_speed_share
    return Estimate(us, bound_of(us, rates.launch_us, blocks_each * steps * arithmetic_us))


def _feeding_us(problem: Nested, schedule: NestedSchedule, target: Target) -> float:
    """For one block: the products ahead of its loop, or the loads of their weights."""
    weights = sum(depth * width for depth, width in problem.feeders)
    tflops = instruction_for(problem.product, schedule.tile, target).tflops * _ISSUE_SHARE
    products_us = 2 * schedule.tile.block_m * weights * target.chip.multiprocessors / (tflops * 1e6)
    return max(
        products_us, weights * ITEM_BYTES[problem.dtype] / (target.rates.l2_gb_per_s_per_multiprocessor * 1e3)
    )


def _step_arithmetic_us(problem: Nested, schedule: NestedSchedule, target: Target) -> float:
    def us(operations: int, instruction: Instruction) -> float:
        """An operation counts as a multiplication with its addition."""
        return 2 * operations * target.chip.multiprocessors / (instruction.tflops * 1e6)

    tile, scores = schedule.tile, schedule.tile.block_m * schedule.tile.block_k
    depth = sum(round_up(each, schedule.depth) for each in problem.depths) + tile.block_n
    scalar = instructions_for(Matmul(1, 1, 1, "float32", "float32"), target)[-1]
    products_us = us(scores * depth, instruction_for(problem.product, tile, target))
    operations = scores * (problem.score_operations + (_SOFTMAX_OPERATIONS if problem.has_softmax else 1))
    operations += problem.has_softmax * tile.block_m * (tile.block_n + _ROW_OPERATIONS)
    barriers_us = _BARRIERS * tile.warps * target.rates.warp_step_ns / 1e3
    return (products_us + us(operations, scalar)) / _ISSUE_SHARE + barriers_us


def plan(problem: Nested, target: Target, may_split: bool) -> tuple[int, float]:
    """Into how many pieces to split the keys, and the predicted time, with the launch that merges them."""

    def us(pieces: int) -> float:
        piece = replace(problem, batches=problem.batches * pieces, keys=ceil_div(problem.keys, pieces))
        partial_bytes = 4 * piece.batches * problem.rows * problem.value_width
        merging_us = chained_us(start_us(target) + dram_us(2 * partial_bytes, target), target)
        return estimate(piece, candidates(piece, target)[0], target).us + merging_us * (pieces > 1)

    most = min(_MOST_PIECES, problem.keys // KEY_GRANULE) if may_split else 1
    times = {1 << power: us(1 << power) for power in range(max(most, 1).bit_length())}
    best = min(times, key=lambda pieces: times[pieces] / margins.SPLIT_KEYS.share ** (pieces > 1))
    return best, times[best]
