"""Deduce a matmul's schedule, and shrink it until it fits."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from schedules import footprint
from schedules.chain import leaving_room
from schedules.cost import predict_us
from schedules.matmul import (
    FEW_ROWS,
    PROMOTED_DEPTH,
    SMALLEST_SIDE,
    Matmul,
    MatmulSchedule,
    NothingFits,
    Tile,
    awaits_steps,
    instruction_for,
    instructions_for,
)
from schedules.target import Target
from schedules.times import dram_us
from schedules.units import ITEM_BYTES, VECTOR_BYTES, ceil_div, clamp, next_power_of_two

Resource = Literal["shared memory", "registers"]

_MOST_WARPS = 8
_MOST_SLICES = 4
_MOST_STAGES = 5
_VARIED_SEEDS = 3
_SWIZZLE_BYTES = 128
"""A row of a stage this long fills the widest swizzle, and a whole cache line."""
_LONG_LOOP_STEPS = 32
"""From here on, masks in every step are taken to cost more than one step outside the pipeline."""
_FULL_SHARE, _IDLE_MARGIN = 0.85, 1.1


def streams_weights(problem: Matmul, target: Target) -> bool:
    """Few rows and a large weight, as in decoding."""
    return problem.m <= FEW_ROWS and dram_us(problem.operand_bytes[1], target) > 2 * target.rates.launch_us


def leaves_bandwidth(problem: Matmul, tile: Tile, target: Target) -> bool:
    """Only a full chip draws all of the memory's bandwidth, which the cost model does not know."""
    return (
        streams_weights(problem, target) and tile.blocks(problem) < _FULL_SHARE * target.chip.multiprocessors
    )


def deduce(problem: Matmul, target: Target) -> MatmulSchedule:
    """The schedule that is predicted to finish first."""
    return candidates(problem, target)[0]


@functools.lru_cache(maxsize=4096)
def candidates(problem: Matmul, target: Target) -> tuple[MatmulSchedule, ...]:
    """Distinct schedules that fit, the one predicted to finish first in front.

    Large tiles reuse their operands most, and small ones fill the chip. Every shape gets one seed, and only
    the most promising are then varied, which keeps the search to a few dozen predictions.
    """
    priced: dict[Tile, tuple[float, MatmulSchedule]] = {}

    def ranked() -> list[MatmulSchedule]:
        return [schedule for _, schedule in sorted(priced.values(), key=lambda pair: pair[0])]

    def add(schedule: MatmulSchedule) -> None:
        if schedule.tile not in priced:
            handicap = _IDLE_MARGIN if leaves_bandwidth(problem, schedule.tile, target) else 1
            priced[schedule.tile] = handicap * predict_us(problem, schedule.tile, target), schedule

    refusal = None
    for block_m, block_n in _tile_shapes(problem, target):
        try:
            add(fit(problem, _seed(problem, block_m, block_n, target), target))
        except NothingFits as error:
            refusal = error
    if refusal and not priced:
        raise refusal
    for seed in ranked()[:_VARIED_SEEDS]:
        for tile in _variations(problem, seed.tile, target):
            # One that does not fit would only shrink to another.
            schedule = MatmulSchedule(tile, seed.instruction, epilogue_slices=seed.epilogue_slices)
            if tile not in priced and not _shortage(problem, schedule, target):
                add(_complete(problem, tile, target, seed.epilogue_slices))
    return tuple(ranked())


def fit(problem: Matmul, schedule: MatmulSchedule, target: Target) -> MatmulSchedule:
    """Shrink a schedule until the estimates say that it fits."""
    while shortage := _shortage(problem, schedule, target):
        resource, needed, limit = shortage
        smaller = shrink(problem, schedule, target, resource)
        if smaller is None:
            if resource == "registers":
                break  # Spilling is slow, but it runs.
            raise NothingFits(
                f"the smallest tile ({schedule.tile}) needs {needed} bytes of shared memory, "
                f"and {target.chip.name} allows {limit}"
            )
        schedule = smaller
    return schedule


def shrink(
    problem: Matmul, schedule: MatmulSchedule, target: Target, resource: Resource
) -> MatmulSchedule | None:
    """The next schedule that needs less of a resource, giving up what costs least. None if none is left."""
    tile, slices = schedule.tile, schedule.epilogue_slices
    can_slice = slices < _MOST_SLICES and tile.block_n // slices > max(
        2 * SMALLEST_SIDE, problem.narrowest_slice
    )
    smallest_k = _smallest_k(problem, target)
    shallower = replace(tile, block_k=max(tile.block_k // 2, smallest_k))
    if resource == "shared memory":
        epilogue_bound = footprint.scratch_bytes(problem, tile, slices) > footprint.pipeline_bytes(
            problem, tile, target
        )
        steps = [
            replace(tile, stages=tile.stages - 1) if tile.stages > 3 else tile,
            shallower if shallower.block_k * ITEM_BYTES[problem.dtype] >= _SWIZZLE_BYTES // 2 else tile,
            _halved(problem, tile, target),
            shallower,
            replace(tile, stages=max(tile.stages - 1, 1)),
        ]
    else:
        in_loop = footprint.loop_registers(problem, tile, target)
        epilogue_bound = in_loop <= target.chip.registers_per_thread(tile.warps)
        steps = [
            replace(tile, warps=min(tile.warps * 2, _MOST_WARPS)),
            shallower if not epilogue_bound else tile,
            _halved(problem, tile, target),
            shallower,
        ]
    if epilogue_bound and can_slice:
        return replace(schedule, epilogue_slices=slices * 2)
    smaller = next((step for step in steps if step != tile), None)
    return _complete(problem, smaller, target) if smaller else None


def safer(problem: Matmul, schedule: MatmulSchedule, target: Target) -> tuple[Matmul, MatmulSchedule] | None:
    """After a fault of wgmma in the binary: wait for each step, and failing that, use another instruction.

    The one fault of mma.sync is a step that is too shallow.
    """
    if schedule.instruction == "mma.sync" and schedule.tile.block_k < _SWIZZLE_BYTES:
        return problem, _complete(problem, replace(schedule.tile, block_k=2 * schedule.tile.block_k), target)
    problem = replace(problem, awaited=True)
    if schedule.instruction == "wgmma" and not schedule.awaited:
        return problem, replace(schedule, awaited=True)
    others = (each for each in candidates(problem, target) if each.instruction != schedule.instruction)
    return next(((problem, each) for each in others if schedule.awaited), None)


def _shortage(problem: Matmul, schedule: MatmulSchedule, target: Target) -> tuple[Resource, int, int] | None:
    """The resource that runs out, with how much is needed and how much there is."""
    tile, slices, chip = schedule.tile, schedule.epilogue_slices, leaving_room(problem.m, target).chip
    shared = footprint.shared_bytes(problem, tile, target, slices)
    if shared > chip.shared_bytes_per_block:
        return "shared memory", shared, chip.shared_bytes_per_block
    registers = max(
        footprint.loop_registers(problem, tile, target),
        footprint.epilogue_registers(problem, tile, target, slices),
    )
    if registers > chip.registers_per_thread(tile.warps):
        return "registers", registers, chip.registers_per_thread(tile.warps)
    return None


def _tile_shapes(problem: Matmul, target: Target) -> list[tuple[int, int]]:
    """Near-square tiles, the largest first, cut down to the problem where it is thinner than they are."""
    most_m, most_n = instructions_for(problem, target)[0].largest_tile
    most_m = clamp(next_power_of_two(problem.m), SMALLEST_SIDE, most_m)
    most_n = min(next_power_of_two(problem.n), most_n)
    sides = (256, 128, 64, 32, 16)
    pairs = ((m, n) for m in sides for n in sides if max(m, n) <= 2 * min(m, n))
    shapes = ((min(m, most_m), max(min(n, most_n), problem.narrowest_n)) for m, n in pairs)
    # Only the largest tile gains from a side of 256. A thin one would just have fewer blocks.
    widest = max(128, problem.narrowest_n)
    return list(dict.fromkeys(shape for shape in shapes if max(shape) <= widest or min(shape) == 128))


def _seed(problem: Matmul, block_m: int, block_n: int, target: Target) -> MatmulSchedule:
    """A small tile multiplies a stage quickly, so it needs longer and more stages to hide a load."""
    area = block_m * block_n
    row_bytes, stages = (2 * _SWIZZLE_BYTES, 4) if area <= 64 * 32 else (_SWIZZLE_BYTES, 4)
    if area == 128 * 128:
        stages = 3  # Leaves room for a second block, whose loop hides this one's epilogue.
    if instructions_for(problem, target)[0].name == "fma":
        row_bytes = _SWIZZLE_BYTES // 2  # The step is unrolled into scalar instructions.
    block_k = _block_k(problem, row_bytes // ITEM_BYTES[problem.dtype], target)
    stages = _stages(problem, block_k, stages, target)
    return _complete(problem, Tile(block_m, block_n, block_k, stages, _warps(problem, area, target)), target)


def _variations(problem: Matmul, seed: Tile, target: Target) -> Iterator[Tile]:
    """The seed's neighbours in depth, stages and warps. They stay among what tuned kernels use."""
    block_m, block_n, block_k, warps = seed.block_m, seed.block_n, seed.block_k, seed.warps
    instruction = instruction_for(problem, seed, target)
    deepest = block_k if instruction.name == "fma" else int(2 * _SWIZZLE_BYTES / problem.item_bytes[1])
    # A narrow tile that streams weights keeps enough bytes in flight only in long steps.
    longer = [2 * deepest, 4 * deepest] * (instruction.name != "fma" and streams_weights(problem, target))
    for depth in (block_k, block_k // 2, clamp(deepest, block_k, 2 * block_k), *longer):
        depth = _block_k(problem, depth, target)
        for stages in range(3, _MOST_STAGES + 1):
            yield Tile(block_m, block_n, depth, _stages(problem, depth, stages, target), warps)
    accumulators = block_m * block_n // (warps * target.chip.warp_size)
    for other in (warps // 2, warps * 2):
        if max(instruction.warps, 2) <= other <= _MOST_WARPS and (other < warps or accumulators >= 32):
            yield Tile(block_m, block_n, block_k, seed.stages, other)


def _block_k(problem: Matmul, wanted: int, target: Target) -> int:
    wanted = min(wanted, PROMOTED_DEPTH) if problem.promoted else wanted
    return clamp(next_power_of_two(problem.k), _smallest_k(problem, target), wanted)


def _stages(problem: Matmul, block_k: int, wanted: int, target: Target) -> int:
    if target.chip.backend == "hip":
        return 2  # Loads are staged in registers there.
    return clamp(ceil_div(problem.k, block_k) + 1, 2, wanted)


def _warps(problem: Matmul, area: int, target: Target) -> int:
    """Four warps use all of a multiprocessor's tensor cores; more once each holds enough accumulators."""
    accumulators = instructions_for(problem, target)[0].accumulators
    fewest = 4 if area > 16 * 16 else 2
    return clamp(area // (accumulators * target.chip.warp_size), fewest, _MOST_WARPS)


def _smallest_k(problem: Matmul, target: Target) -> int:
    """A step holds a whole vector of each row of a packed operand."""
    vector = int(VECTOR_BYTES / min(problem.item_bytes)) if max(problem.packed) > 1 else 1
    return max(SMALLEST_SIDE, instructions_for(problem, target)[0].shape[2], vector)


def _halved(problem: Matmul, tile: Tile, target: Target) -> Tile:
    """Halve the longer side, which keeps the tile near square and so loses the least reuse."""
    block_m, block_n = tile.block_m, tile.block_n
    if block_n >= block_m and block_n > problem.narrowest_n:
        block_n //= 2
    elif block_m > SMALLEST_SIDE:
        block_m //= 2
    else:
        return tile
    return replace(tile, block_m=block_m, block_n=block_n)


def _complete(problem: Matmul, tile: Tile, target: Target, slices: int = 1) -> MatmulSchedule:
    """What follows from the tile: the instruction, the order of the tiles, and the handling of K's tail."""
    # A wave reads the fewest operand bytes when its tiles cover a square of the product.
    instruction = instruction_for(problem, tile, target)
    wave = target.chip.multiprocessors * footprint.resident_blocks(problem, tile, target)
    rows, columns = ceil_div(problem.m, tile.block_m), ceil_div(problem.n, tile.block_n)
    square = next_power_of_two(math.isqrt(wave * tile.block_n // tile.block_m))
    group_m = square if rows * columns > wave and columns > 1 else 1
    steps = problem.k // tile.block_k
    peel = problem.ragged_k or (problem.k % tile.block_k > 0 and steps >= _LONG_LOOP_STEPS)
    awaited = awaits_steps(problem, instruction)
    return MatmulSchedule(tile, instruction.name, group_m, slices, peel, problem.accumulators, awaited)
