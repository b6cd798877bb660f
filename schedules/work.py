"""Count what a tiled matmul asks of the machine. `schedules.cost` turns the counts into time.

No count depends on a fitted constant, so that fitting counts once and then only repeats the arithmetic.
"""

import functools
import math
from typing import NamedTuple

from schedules import footprint
from schedules.chain import has_dependent_launch, stays_in_l2
from schedules.main_loops import MAIN_LOOPS
from schedules.matmul import (
    SPLIT_PRODUCTS,
    Matmul,
    NothingFits,
    Tile,
    awaits_steps,
    instruction_for,
    takes_planes,
)
from schedules.target import Instruction, Target
from schedules.units import ASYNC_COPY_BYTES, ITEM_BYTES, LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, ceil_div

_SCHEDULERS = 4
"""Each has a quarter of a multiprocessor's tensor cores, and a warp runs on only one."""
_PASS_BYTES_PER_WARP = 2048
_BAND_ROWS = 8
"""Blocks walk the product in bands of at least this many rows of tiles."""


class Loads(NamedTuple):
    """One operand: a block's loads in one step along K, and then the whole launch's."""

    sector_bytes: float
    line_bytes: float
    vector_loads: float
    """Instructions of whole warps, like `narrow_loads`."""
    narrow_loads: float
    scalar_loads: float
    """Per thread: those that are too narrow for an asynchronous copy."""
    partial_lines: float
    """1 if a step reads less than a line of each row, and otherwise 0."""
    total_bytes: float


class Step(NamedTuple):
    """One block's arithmetic in one step along K."""

    peak_us: float
    """At the instruction's peak rate."""
    prologue_us: float
    """At the peak rate of scalar arithmetic."""
    shared_bytes: float
    fma_operands: float
    conflicting_operands: float
    converted: float
    restaged: float
    transposed: float
    spills: float
    warps: float
    """Those that load."""
    idle_factor: float
    """How much slower a block runs alone for having fewer warps than there are schedulers."""
    in_flight: float
    """How many steps ahead the loads run."""
    serial: float
    """1 if a step's loads wait for the last step's arithmetic, and otherwise 0."""
    awaited: float
    """1 if the block waits for a step's wgmmas before it touches the next step's A, and otherwise 0."""
    a_shared_bytes: float
    """What the warps read of A from shared memory."""


class Ending(NamedTuple):
    """One block's epilogue, and its passes over A before the loop."""

    elements: float
    accesses: float
    moved_bytes: float
    partial_sectors: float
    """1 if rows start inside a sector, and otherwise 0."""
    round_trips: float
    reread_bytes: float
    operations_us: float
    """At the peak rate of scalar arithmetic."""


class Grid(NamedTuple):
    """How the blocks spread over the chip, and what they read again."""

    blocks: float
    steps: float
    resident: float
    full_waves: float
    wave_blocks: float
    tail_blocks: float
    tail_resident: float
    """On the busiest multiprocessor, in the last and partial wave."""
    a_passes: float
    """How many waves read each element of A."""
    b_passes: float
    a_readers: float
    """How many blocks do."""
    b_readers: float
    wave_set: float
    """The operands of one wave, in L2 sizes."""
    band_set: float
    """All that one band of rows touches, in L2 sizes."""
    tensor_peak_us: float
    """All the blocks' work on the tensor cores, at the chip's peak."""
    cold_share: float = 1
    """Of the tiles, those that start with empty stages."""
    a_in_l2: float = 0
    """1 if the kernel before has left A there, with the epilogue's inputs, and otherwise 0."""
    b_in_l2: float = 0
    """1 if all of B is prefetched while that kernel runs."""


class Work(NamedTuple):
    a: Loads
    b: Loads
    step: Step
    ending: Ending
    grid: Grid


def count(problem: Matmul, tile: Tile, target: Target, main_loop: str = "pointers") -> Work | None:
    """None if the tile cannot run."""
    try:
        instruction = instruction_for(problem, tile, target)
    except NothingFits:
        return None
    resident, spilled = footprint.occupancy(problem, tile, instruction, target.chip)
    if not resident:
        return None
    a = _loads(problem, 0, problem.m, tile.block_m, tile, target.chip.warp_size)
    b = _loads(problem, 1, problem.n, tile.block_n, tile, target.chip.warp_size)
    step = _step(problem, tile, instruction, spilled, target)
    if MAIN_LOOPS[main_loop].persistent_on:
        # The copy engine loads, so no warp issues loads. A multiprocessor has one block.
        a, b, resident = a._replace(vector_loads=0), b._replace(vector_loads=0), 1
        step = step._replace(warps=0, spills=0)
    grid = _grid(problem, tile, instruction, resident, target)
    if overlaps_tiles(problem, instruction.name, main_loop):
        grid = grid._replace(cold_share=1 / ceil_div(tile.blocks(problem), target.chip.multiprocessors))
    if problem.in_a_model:
        activations = problem.operand_bytes[0] + problem.product_elements * problem.fused.read_bytes
        is_prefetched = has_dependent_launch(target) and stays_in_l2(problem.operand_bytes[1], target)
        grid = grid._replace(a_in_l2=stays_in_l2(activations, target), b_in_l2=is_prefetched)
    return Work(a, b, step, _ending(problem, tile, target), grid)


def overlaps_tiles(problem: Matmul, instruction: str, main_loop: str) -> bool:
    """ptxas serialises the wgmmas of a loop that Triton has flattened, if it has several accumulators."""
    loop = MAIN_LOOPS[main_loop]
    return bool(loop.persistent_on) and (loop.by_hand or instruction != "wgmma" or problem.accumulators == 1)


def _loads(problem: Matmul, operand: int, extent: int, side: int, tile: Tile, warp_size: int) -> Loads:
    item_bytes, k, block_k = problem.item_bytes[operand], problem.k, tile.block_k
    # Masked lanes move nothing, so memory sees the average tile. It lies there as runs of bytes.
    width, depth = extent / ceil_div(extent, side), k / ceil_div(k, block_k)
    along_k = problem.along_k[operand]
    runs, run, whole_run = (width, depth, block_k) if along_k else (depth, width, side)
    pitch_bytes = problem.strides[operand][along_k == operand] * item_bytes
    load_bytes, run_bytes = problem.load_bytes[operand], run * item_bytes
    sector_bytes = line_bytes = runs * run_bytes
    scattered = pitch_bytes > run_bytes
    if scattered:
        alignment = math.gcd(int(pitch_bytes), int(whole_run * item_bytes))
        alignment = max(alignment, load_bytes)  # A padded copy has a longer pitch than the strides say.
        sector_bytes += runs * max(SECTOR_BYTES - alignment, 0)
        line_bytes += runs * max(LINE_BYTES - alignment, 0)

    thread_bytes = side * block_k * item_bytes / (tile.warps * warp_size)
    load_bytes = min(load_bytes, max(int(thread_bytes), math.ceil(item_bytes)))
    loads = thread_bytes / load_bytes
    return Loads(
        sector_bytes,
        line_bytes,
        loads * tile.warps * (load_bytes == VECTOR_BYTES),
        loads * tile.warps * (load_bytes < VECTOR_BYTES),
        loads * (load_bytes < ASYNC_COPY_BYTES),
        scattered and whole_run * item_bytes < LINE_BYTES,
        problem.batch * extent * k * item_bytes,
    )


@functools.cache
def _warp_grid(block_m: int, block_n: int, warps: int) -> tuple[int, int]:
    """How many warps lie along M and along N. Triton keeps each one's share near square."""
    along_m = along_n = 1
    while along_m * along_n < warps:
        if block_m // along_m >= max(block_n // along_n, 32):
            along_m *= 2
        else:
            along_n *= 2
    return along_m, along_n


def _step(problem: Matmul, tile: Tile, instruction: Instruction, spilled: int, target: Target) -> Step:
    block_m, block_n, block_k, warps = tile.block_m, tile.block_n, tile.block_k, tile.warps
    (a_item, b_item), dtype = problem.item_bytes, problem.dtype
    fma, (a_along_k, b_along_k) = instruction.name == "fma", problem.along_k
    a_elements, b_elements = block_m * block_k, block_n * block_k
    shared_bytes = a_elements * a_item + b_elements * b_item
    a_reads = b_reads = 1
    fma_operands = a_shared_bytes = 0.0
    if instruction.asynchronous:
        # Each slab of rows reads all of B, and groups of warps that share a slab each read its A.
        slabs = block_m // instruction.shape[0]
        a_copies = max(warps // instruction.warps // slabs, 1)
        a_shared_bytes = a_elements * a_copies * ITEM_BYTES[dtype]
        b_read_bytes = SPLIT_PRODUCTS * ITEM_BYTES["bfloat16"] if problem.split else ITEM_BYTES[dtype]
        shared_bytes += a_shared_bytes + b_elements * slabs * b_read_bytes
    elif fma:
        fma_operands = warps * block_k * math.sqrt(block_m * block_n / (warps * target.chip.warp_size))
    else:
        b_reads, a_reads = _warp_grid(block_m, block_n, warps)
        a_shared_bytes = a_elements * a_item * a_reads
        shared_bytes += a_shared_bytes + b_elements * b_item * b_reads

    a_restaged, b_restaged = footprint.restaged(problem, instruction)
    restaged = a_elements * a_restaged + b_elements * b_restaged
    serial = tile.stages == 1 or min(problem.load_bytes) < ASYNC_COPY_BYTES or restaged > 0
    # A 16-bit element is unpacked before its first operation, and packed again after its last.
    a_operations, b_operations = (count and count + 2 for count in problem.prologue.operations)
    a_converted, b_converted = problem.a_dtype != dtype, problem.b_dtype != dtype
    if (pairs := problem.prologue.pairs) and takes_planes(pairs.planes, block_k, instruction.name):
        # Each instruction serves two elements, and is taken to run at half the rate. One deals out A's.
        a_operations, b_operations, b_converted = a_operations + 1, pairs.instructions, False
    operations = a_elements * a_reads * a_operations + b_elements * b_reads * b_operations
    # A promoted product is added to the total. A split one has two halves, and one is cleared of NaN.
    operations += (problem.promoted + 3 * problem.split) * block_m * block_n
    return Step(
        2 * a_elements * block_n * target.chip.multiprocessors / (instruction.tflops * 1e6),
        _scalar_us(operations, target),
        shared_bytes,
        2 * fma_operands,
        fma_operands * b_along_k,
        a_elements * a_reads * a_converted + b_elements * b_reads * b_converted,
        restaged,
        a_elements * (a_restaged and not a_along_k) + b_elements * (b_restaged and not b_along_k),
        spilled * warps,
        warps,
        max(_SCHEDULERS / warps, 1),
        1 if serial else tile.stages - 1,
        serial,
        awaits_steps(problem, instruction) or (problem.promoted and instruction.asynchronous),
        a_shared_bytes,
    )


def _scalar_us(operations: float, target: Target) -> float:
    """On one multiprocessor. The slowest of a target's matrix instructions is the scalar multiply-add."""
    return 2 * operations * target.chip.multiprocessors / (target.instructions[-1].tflops * 1e6)


def _ending(problem: Matmul, tile: Tile, target: Target) -> Ending:
    epilogue, elements, warp_size = problem.fused, tile.block_m * tile.block_n, target.chip.warp_size
    element_bytes = epilogue.read_bytes + epilogue.write_bytes
    access_bytes = min(epilogue.widest_bytes * epilogue.vector_elements, VECTOR_BYTES)
    passes = [row_bytes * min(tile.block_m, problem.m) for row_bytes in problem.prologue.passes]
    pass_trips = sum(ceil_div(each, _PASS_BYTES_PER_WARP * tile.warps) for each in passes)
    return Ending(
        elements,
        elements * element_bytes / (access_bytes * warp_size),
        problem.product_elements * element_bytes / tile.blocks(problem),
        problem.n * epilogue.widest_bytes % SECTOR_BYTES > 0,
        (epilogue.read_bytes > 0) + epilogue.thin_products + pass_trips,
        sum(passes),
        _scalar_us(elements * epilogue.operations, target),
    )


def _grid(problem: Matmul, tile: Tile, instruction: Instruction, resident: int, target: Target) -> Grid:
    chip, epilogue, (a_item, b_item) = target.chip, problem.fused, problem.item_bytes
    m, n, k = problem.m, problem.n, problem.k
    rows, columns, steps = ceil_div(m, tile.block_m), ceil_div(n, tile.block_n), ceil_div(k, tile.block_k)
    blocks, wave = problem.batch * rows * columns, resident * chip.multiprocessors
    full_waves, tail = divmod(blocks, wave)

    together = min(wave, rows * columns)
    wave_rows = min(rows, max(_BAND_ROWS, together / columns))
    wave_columns = together / wave_rows
    band, b_bytes = m * wave_rows / rows, n * k * b_item
    wave_bytes = (band * k * a_item + b_bytes * wave_columns / columns) * min(wave, blocks) / together
    band_bytes = band * (k * a_item + n * (epilogue.read_bytes + epilogue.write_bytes)) + b_bytes
    flops = 2 * blocks * steps * tile.block_m * tile.block_n * tile.block_k
    return Grid(
        blocks,
        steps,
        resident,
        full_waves,
        wave,
        tail,
        ceil_div(tail, chip.multiprocessors),
        columns / wave_columns,
        rows / wave_rows,
        columns,
        rows,
        wave_bytes / chip.l2_bytes,
        band_bytes / chip.l2_bytes,
        (instruction.name != "fma") * flops / (instruction.tflops * 1e6),
    )
