"""Schedules for Hopper's persistent matmul, whose operands arrive by TMA in a ring of stages."""

import functools
import math
from dataclasses import dataclass, replace

from schedules.cost import predict_us
from schedules.fitting import Resource
from schedules.matmul import Matmul, MatmulSchedule, Tile
from schedules.target import Target
from schedules.units import VECTOR_BYTES, ceil_div, clamp, next_power_of_two

PRODUCER_REGISTERS = 40

_SHAPES = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32))
_ROWS_PER_WARP = 16
_SWIZZLE_BYTES = 128
_SLICE_COLUMNS = 64
_FEWEST_STAGES, _MOST_STAGES = 2, 6
_RESERVED_BYTES = 1024
"""For the mbarriers and the arguments that the partitions pass through shared memory."""


@dataclass(frozen=True)
class RingSchedule(MatmulSchedule):
    """The tile's stages are the ring's depth, and its warps are the consumers'."""

    programs: int = 1
    staging: int = 1
    """How many slices of each output can be on their way to memory at once."""

    def __str__(self) -> str:
        return f"persistent TMA {super().__str__()}"


def refusal(problem: Matmul, target: Target) -> str | None:
    """Why no ring runs this problem, if none does."""
    if (target.chip.backend, target.chip.arch) != ("cuda", "90"):
        return "the GPU is not a Hopper"
    if problem.dtype == "float32" and not problem.tf32:
        return "wgmma has no float32 without TF32"
    if problem.item_bytes[0] != 2 and not all(problem.along_k):
        return "wgmma transposes only 16-bit operands"
    if min(problem.load_bytes) < VECTOR_BYTES:
        return "an operand is not aligned"
    return None if candidates(problem, target) else "its outputs' staging leaves no room for a ring"


def shared_bytes(problem: Matmul, schedule: RingSchedule) -> int:
    tile = schedule.tile
    stage = (tile.block_m + tile.block_n) * tile.block_k * problem.item_bytes[0]
    staged = tile.block_m * tile.block_n // schedule.epilogue_slices * schedule.staging
    return tile.stages * stage + math.ceil(staged * problem.fused.write_bytes) + _RESERVED_BYTES


@functools.lru_cache(maxsize=4096)
def candidates(problem: Matmul, target: Target) -> list[RingSchedule]:
    rings = [ring for shape in _SHAPES if (ring := _deepest_ring(problem, *shape, target))]
    return sorted(rings, key=lambda ring: predict_us(problem, ring.tile, target, main_loop="ring"))


def _deepest_ring(problem: Matmul, block_m: int, block_n: int, target: Target) -> RingSchedule | None:
    """The ring gets all the shared memory that two staged slices leave, and the staging gets what remains."""
    if block_n < problem.narrowest_n:
        return None
    chip, slices = (
        target.chip,
        max(block_n // max(problem.accumulators * _SLICE_COLUMNS, problem.narrowest_n), 1),
    )
    block_k = _SWIZZLE_BYTES // problem.item_bytes[0]
    tile = Tile(block_m, block_n, block_k, _FEWEST_STAGES, block_m // _ROWS_PER_WARP)
    steps = ceil_div(tile.blocks(problem), chip.multiprocessors) * ceil_div(problem.k, block_k)
    many = tile.blocks(problem) > chip.multiprocessors
    group_m = next_power_of_two(math.isqrt(chip.multiprocessors * block_n // block_m)) if many else 1
    rings = (
        RingSchedule(
            replace(tile, stages=stages),
            "wgmma",
            group_m,
            slices,
            accumulators=problem.accumulators,
            programs=chip.multiprocessors,
            staging=staging,
        )
        for stages in range(clamp(steps, _FEWEST_STAGES, _MOST_STAGES), _FEWEST_STAGES - 1, -1)
        for staging in (slices, min(slices, 2))
    )
    return next((ring for ring in rings if shared_bytes(problem, ring) <= chip.shared_bytes_per_block), None)


def shrink(
    problem: Matmul, schedule: RingSchedule, target: Target, resource: Resource
) -> RingSchedule | None:
    tile, slices = schedule.tile, schedule.epilogue_slices
    if resource == "shared memory" and tile.stages > _FEWEST_STAGES:
        return replace(schedule, tile=replace(tile, stages=tile.stages - 1))
    if tile.block_n // slices > problem.narrowest_n:
        return replace(schedule, epilogue_slices=slices * 2)
    smaller = (shape for shape in _SHAPES if math.prod(shape) < tile.block_m * tile.block_n)
    return next(filter(None, (_deepest_ring(problem, *shape, target) for shape in smaller)), None)
