"""Deduce a matmul's schedule, and shrink it until it fits."""

import functools
import math
from dataclasses import replace
from typing import Literal

from schedules import footprint
from schedules.cost import predict_us
from schedules.matmul import Matmul, MatmulSchedule, NothingFits, Tile, instruction_for, instructions_for
from schedules.target import Target
from schedules.units import ceil_div, clamp, next_power_of_two

Resource = Literal["shared memory", "registers"]

_SMALLEST_SIDE = 16
_MOST_WARPS = 8
_MOST_SLICES = 4
_SWIZZLE_BYTES = 128
"""A row of a stage this long fills the widest swizzle, and a whole cache line."""
_LONG_LOOP_STEPS = 32
"""From here on, masks in every step are taken to cost more than one step outside the pipeline."""


@functools.lru_cache(maxsize=4096)
def deduce(problem: Matmul, target: Target) -> MatmulSchedule:
    """Seed a schedule for each shape of tile, fit each, and keep the one predicted to finish first.

    Large tiles reuse their operands most, and small ones fill the chip. The prediction weighs the two.
    """
    fitted, refusal = [], None
    for block_m, block_n in _tile_shapes(problem, target):
        try:
            fitted.append(fit(problem, _seed(problem, block_m, block_n, target), target))
        except NothingFits as error:
            refusal = error
    if refusal and not fitted:
        raise refusal
    return min(fitted, key=lambda schedule: predict_us(problem, schedule.tile, target))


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
    can_slice = slices < _MOST_SLICES and tile.block_n // slices > 2 * _SMALLEST_SIDE
    smallest_k = _smallest_k(problem, target)
    shallower = replace(tile, block_k=max(tile.block_k // 2, smallest_k))
    if resource == "shared memory":
        epilogue_bound = footprint.scratch_bytes(problem, tile, slices) > footprint.pipeline_bytes(
            problem, tile, target
        )
        steps = [
            replace(tile, stages=tile.stages - 1) if tile.stages > 3 else tile,
            shallower if shallower.block_k * problem.item_bytes[0] >= _SWIZZLE_BYTES // 2 else tile,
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


def _shortage(problem: Matmul, schedule: MatmulSchedule, target: Target) -> tuple[Resource, int, int] | None:
    """The resource that runs out, with how much is needed and how much there is."""
    tile, slices, chip = schedule.tile, schedule.epilogue_slices, target.chip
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
    most_m = clamp(next_power_of_two(problem.m), _SMALLEST_SIDE, most_m)
    most_n = clamp(next_power_of_two(problem.n), _SMALLEST_SIDE, most_n)
    sides = (256, 128, 64, 32, 16)
    shapes = ((min(m, most_m), min(n, most_n)) for m in sides for n in sides if max(m, n) <= 2 * min(m, n))
    return list(dict.fromkeys(shapes))


def _seed(problem: Matmul, block_m: int, block_n: int, target: Target) -> MatmulSchedule:
    """A small tile multiplies a stage quickly, so it needs longer and more stages to hide a load."""
    area = block_m * block_n
    row_bytes, stages = (2 * _SWIZZLE_BYTES, 4) if area <= 64 * 32 else (_SWIZZLE_BYTES, 4)
    if area == 128 * 128:
        stages = 3  # Leaves room for a second block, whose loop hides this one's epilogue.
    if instructions_for(problem, target)[0].name == "fma":
        row_bytes = _SWIZZLE_BYTES // 2  # The step is unrolled into scalar instructions.
    if target.chip.backend == "hip":
        stages = 2  # Loads are staged in registers there.
    deepest = row_bytes // problem.item_bytes[0]
    block_k = clamp(next_power_of_two(problem.k), _smallest_k(problem, target), deepest)
    stages = clamp(ceil_div(problem.k, block_k) + 1, 2, stages)
    tile = Tile(block_m, block_n, block_k, stages, _warps(problem, block_m, block_n, target))
    return _complete(problem, tile, target)


def _warps(problem: Matmul, block_m: int, block_n: int, target: Target) -> int:
    """Four warps use all of a multiprocessor's tensor cores; more once each holds enough accumulators."""
    accumulators = instructions_for(problem, target)[0].accumulators
    fewest = 4 if block_m * block_n > 16 * 16 else 2
    return clamp(block_m * block_n // (accumulators * target.chip.warp_size), fewest, _MOST_WARPS)


def _smallest_k(problem: Matmul, target: Target) -> int:
    return max(_SMALLEST_SIDE, instructions_for(problem, target)[0].shape[2])


def _halved(problem: Matmul, tile: Tile, target: Target) -> Tile:
    """Halve the longer side, which keeps the tile near square and so loses the least reuse."""
    block_m, block_n = tile.block_m, tile.block_n
    if block_m > block_n:
        block_m //= 2
    elif block_n > _SMALLEST_SIDE:
        block_n //= 2
    else:
        return tile
    return replace(tile, block_m=block_m, block_n=block_n)


def _complete(problem: Matmul, tile: Tile, target: Target) -> MatmulSchedule:
    """What follows from the tile: the instruction, the order of the tiles, and the handling of K's tail."""
    # A wave reads the fewest operand bytes when its tiles cover a square of the product.
    wave = target.chip.multiprocessors * footprint.resident_blocks(problem, tile, target)
    rows, columns = ceil_div(problem.m, tile.block_m), ceil_div(problem.n, tile.block_n)
    square = next_power_of_two(math.isqrt(wave * tile.block_n // tile.block_m))
    group_m = square if rows * columns > wave and columns > 1 else 1
    steps = problem.k // tile.block_k
    peel = problem.ragged_k or (problem.k % tile.block_k > 0 and steps >= _LONG_LOOP_STEPS)
    return MatmulSchedule(tile, instruction_for(problem, tile, target).name, group_m, peel_tail=peel)
