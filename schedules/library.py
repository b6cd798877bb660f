"""The vendor's library, modelled as the best of a few tiled kernels, which may split K."""

import functools
import math
from typing import NamedTuple

from schedules.matmul import Matmul, instructions_for
from schedules.overlap import larger, overlapped, smaller
from schedules.target import Rates, Target
from schedules.units import ASYNC_COPY_BYTES, ITEM_BYTES, VECTOR_BYTES, ceil_div, clamp, round_up

_TILES = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64), (16, 64))
_STEP_BYTES = 64
_SHORTEST_SPLIT = 512


class Kernel(NamedTuple):
    """One block of one of the library's kernels, and how many a multiprocessor runs."""

    peak_us: float
    loaded_bytes: float
    stored_bytes: float
    waves: float
    idle_waves: float
    """The part of the last wave that is empty."""
    split: float
    """1 if K is split, and otherwise 0."""


class LibraryWork(NamedTuple):
    kernels: tuple[Kernel, ...]
    moved_bytes: float
    fma: float
    """Like `narrow` and `scalar`, 1 if it holds and otherwise 0. At most one does."""
    narrow: float
    scalar: float


def count(problem: Matmul, target: Target) -> LibraryWork:
    """The bare product, of operands that have been converted already."""
    m, n, k, multiprocessors = problem.m, problem.n, problem.k, target.chip.multiprocessors
    instruction = instructions_for(problem, target)[0]
    item_bytes, product_bytes = ITEM_BYTES[problem.dtype], problem.product_item_bytes
    kernels = []
    for block_m, block_n in _TILES:
        tiles = problem.batch * ceil_div(m, block_m) * ceil_div(n, block_n)
        for splits in (1, clamp(multiprocessors // tiles, 1, max(k // _SHORTEST_SPLIT, 1))):
            depth = round_up(ceil_div(k, splits), _STEP_BYTES // item_bytes)
            waves = max(tiles * splits / multiprocessors, 1)
            kernel = Kernel(
                2 * block_m * block_n * depth * multiprocessors / (instruction.tflops * 1e6),
                (min(block_m, m) + min(block_n, n)) * depth * item_bytes,
                block_m * block_n * (product_bytes if splits == 1 else ITEM_BYTES["float32"]),
                waves,
                math.ceil(waves) - waves,
                splits > 1,
            )
            kernels.append(kernel)
    fma = instruction.name == "fma"
    width = VECTOR_BYTES if fma else _narrowest_bytes(problem)
    moved_bytes = problem.batch * ((m + n) * k * item_bytes + m * n * product_bytes)
    return LibraryWork(
        tuple(kernels), moved_bytes, fma, ASYNC_COPY_BYTES <= width < VECTOR_BYTES, width < ASYNC_COPY_BYTES
    )


def _narrowest_bytes(problem: Matmul) -> int:
    """One alignment holds for a whole kernel, the product's rows included. A converted operand is dense."""
    widths = [problem.n * problem.product_item_bytes]
    for operand, (dtype, extent) in enumerate(((problem.a_dtype, problem.m), (problem.b_dtype, problem.n))):
        dense_bytes = (problem.k if problem.along_k[operand] else extent) * ITEM_BYTES[problem.dtype]
        widths.append(problem.load_bytes[operand] if dtype == problem.dtype else dense_bytes)
    return math.gcd(VECTOR_BYTES, *widths)


def times_us(work: LibraryWork, rates: Rates) -> tuple[float, float]:
    """The whole launch, and the part of it that its arithmetic alone would take."""
    speed = (
        1 - work.narrow * (1 - rates.library_narrow_share) - work.scalar * (1 - rates.library_scalar_share)
    )
    share = speed * (work.fma * rates.library_fma_share + (1 - work.fma) * rates.sustained_share)
    kernel_times, multiply_times = [], []
    for kernel in work.kernels:
        waves = kernel.waves + kernel.idle_waves * rates.library_tail_share
        multiply_us = kernel.peak_us / share
        load_us = kernel.loaded_bytes / (speed * rates.library_gb_per_s_per_multiprocessor * 1e3)
        store_us = kernel.stored_bytes / (speed * rates.store_gb_per_s_per_multiprocessor * 1e3)
        block_us = rates.library_tile_us + overlapped(larger(multiply_us, load_us), store_us, 2)
        ramp_us = rates.library_ramp_share * store_us + kernel.split * rates.library_split_us
        kernel_times.append(waves * block_us + ramp_us)
        multiply_times.append(waves * multiply_us)
    dram_us = work.moved_bytes / (rates.dram_gb_per_s * 1e3 * rates.dram_share * rates.library_dram_share)
    body_us = overlapped(functools.reduce(smaller, kernel_times), dram_us, 2)
    return rates.launch_us + rates.library_start_us + body_us, functools.reduce(smaller, multiply_times)
