"""Schedules for the persistent matmuls, whose operands arrive by TMA: the plain one, and the Gluon ring.

One program runs on each multiprocessor and goes through many tiles, so the next tile's loads run during
this tile's epilogue. The stages and the epilogue therefore cannot share their memory.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from schedules.cost import predict_us
from schedules.fitting import Resource
from schedules.main_loops import MAIN_LOOPS
from schedules.matmul import Matmul, MatmulSchedule, Tile
from schedules.target import Target
from schedules.units import ITEM_BYTES, VECTOR_BYTES, ceil_div, clamp, next_power_of_two
from schedules.work import overlaps_tiles

PRODUCER_REGISTERS = 40

_SHAPES = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32))
_ROWS_PER_WARP = 16
_SWIZZLE_BYTES = 128
_SLICE_COLUMNS = 64
_FEWEST_STAGES, _MOST_STAGES = 2, 6
_RESERVED_BYTES = 1024
"""For the mbarriers and the arguments that the partitions pass through shared memory."""


@dataclass(frozen=True)
class PersistentSchedule(MatmulSchedule):
    programs: int = 1
    overlapped: bool = True
    """The next tile's loads start during this tile's epilogue."""

    def __str__(self) -> str:
        return f"persistent TMA {super().__str__()}" + ", tiles in turn" * (not self.overlapped)


@dataclass(frozen=True)
class RingSchedule(PersistentSchedule):
    """The tile's stages are the ring's depth, and its warps are the consumers'."""

    staging: int = 1
    """How many slices of each output can be on their way to memory at once."""


def refusal(problem: Matmul, target: Target, main_loop: str) -> str | None:
    """Why a main loop cannot run this problem, if it cannot."""
    if target.chip.backend != "cuda" or target.chip.arch not in MAIN_LOOPS[main_loop].persistent_on:
        return f"{target.chip.name} lacks its instructions"
    if problem.dtype == "float32" and not problem.tf32:
        return "tensor cores have no float32 without TF32"
    if problem.item_bytes[0] != 2 and not all(problem.along_k):
        return "tensor cores transpose only 16-bit operands"
    if MAIN_LOOPS[main_loop].by_hand and problem.fused.thin_products:
        return "a thin product's operands do not come through the ring"
    if MAIN_LOOPS[main_loop].by_hand and problem.dtype.startswith("float8"):
        return "the ring does not multiply FP8"
    if min(problem.load_bytes) < VECTOR_BYTES:
        return "an operand is not aligned"
    return None if candidates(problem, target, main_loop) else "its outputs leave no room for the stages"


@functools.lru_cache(maxsize=4096)
def candidates(problem: Matmul, target: Target, main_loop: str) -> list[PersistentSchedule]:
    shapes = _SHAPES[1:] if problem.promoted else _SHAPES  # A step's product needs registers of its own.
    found = (next(_fitting(problem, shape, target, main_loop), None) for shape in shapes)
    return sorted(
        filter(None, found), key=lambda each: predict_us(problem, each.tile, target, main_loop=main_loop)
    )


def shared_bytes(problem: Matmul, schedule: PersistentSchedule) -> int:
    tile, epilogue = schedule.tile, problem.fused
    stage = (tile.block_m + tile.block_n) * tile.block_k * ITEM_BYTES[problem.a_dtype]
    # The ring stages every output. Triton has its slices take turns in one buffer.
    element_bytes = epilogue.widest_bytes / problem.accumulators
    if isinstance(schedule, RingSchedule):
        element_bytes = schedule.staging * epilogue.write_bytes
    staged = math.ceil(tile.block_m * tile.block_n // schedule.epilogue_slices * element_bytes)
    return tile.stages * stage + staged + _RESERVED_BYTES


def _fitting(
    problem: Matmul, shape: tuple[int, int], target: Target, main_loop: str
) -> Iterator[PersistentSchedule]:
    """The schedules of one tile shape that fit, those with the most stages first."""
    (block_m, block_n), chip = shape, target.chip
    block_k = _SWIZZLE_BYTES // ITEM_BYTES[problem.a_dtype]
    tile = Tile(block_m, block_n, block_k, _FEWEST_STAGES, block_m // _ROWS_PER_WARP)
    steps = ceil_div(tile.blocks(problem), chip.multiprocessors) * ceil_div(problem.k, block_k)
    many = tile.blocks(problem) > chip.multiprocessors
    group_m = next_power_of_two(math.isqrt(chip.multiprocessors * block_n // block_m)) if many else 1
    slices = max(block_n // max(problem.accumulators * _SLICE_COLUMNS, problem.narrowest_slice), 1)
    depths = range(clamp(steps, _FEWEST_STAGES, _MOST_STAGES), _FEWEST_STAGES - 1, -1)
    for stages in depths if block_n >= problem.narrowest_n else ():
        fields = replace(tile, stages=stages), MAIN_LOOPS[main_loop].persistent_on[chip.arch], group_m, slices
        plain = PersistentSchedule(*fields, accumulators=problem.accumulators, programs=chip.multiprocessors)
        plain = replace(plain, overlapped=overlaps_tiles(problem, plain.instruction, main_loop))
        rings = [RingSchedule(**vars(plain), staging=staging) for staging in (slices, min(slices, 2))]
        for schedule in rings if MAIN_LOOPS[main_loop].by_hand else [plain]:
            if shared_bytes(problem, schedule) <= chip.shared_bytes_per_block:
                yield schedule


def shrink(
    problem: Matmul, schedule: PersistentSchedule, target: Target, resource: Resource, main_loop: str
) -> PersistentSchedule | None:
    tile, slices = schedule.tile, schedule.epilogue_slices
    if resource == "shared memory" and tile.stages > _FEWEST_STAGES:
        return replace(schedule, tile=replace(tile, stages=tile.stages - 1))
    if tile.block_n // slices > max(problem.narrowest_slice, problem.accumulators * _SLICE_COLUMNS // 2):
        return replace(schedule, epilogue_slices=slices * 2)
    return _smaller(problem, schedule, target, main_loop)


def _smaller(
    problem: Matmul, schedule: PersistentSchedule, target: Target, main_loop: str
) -> PersistentSchedule | None:
    """The best candidate with a smaller tile."""
    tile = schedule.tile
    others = candidates(problem, target, main_loop)
    return next((x for x in others if x.tile.block_m * x.tile.block_n < tile.block_m * tile.block_n), None)


def safer(
    problem: Matmul, schedule: PersistentSchedule, target: Target, main_loop: str
) -> tuple[Matmul, PersistentSchedule] | None:
    """After a fault in the binary: finish each tile before the next starts. The ring tries a smaller tile.

    So does an accumulator in tensor memory, which is then read whole instead of in slices.
    """
    smaller = _smaller(problem, schedule, target, main_loop)
    if isinstance(schedule, RingSchedule):
        return (problem, smaller) if smaller else None
    if schedule.overlapped:
        return problem, replace(schedule, overlapped=False)
    if smaller and schedule.instruction == "tcgen05":
        return problem, replace(smaller, overlapped=False, epilogue_slices=1)
    return None
