"""Predicted times, from a roofline with waves. Good enough to order tiles and to weigh a copy."""

from schedules.footprint import resident_blocks
from schedules.matmul import Matmul, Tile, instruction_for, instructions_for
from schedules.target import Target, target_named
from schedules.units import ASYNC_COPY_BYTES, VECTOR_BYTES, ceil_div

_DRAM_SHARE = 0.85
"""The share of the peak bandwidth that a streaming kernel reaches."""

_LIBRARY_SHARE = 0.72
"""The share of the peak matrix rate that the vendor's library sustains."""

_TRITON_SHARE = 0.66
"""The same for a plain Triton loop. It is set low, so that a close call goes to the library."""

_STEP_US = 0.01
"""The barrier and the bookkeeping of one step along K."""

_NARROW_LOAD_SLOWDOWN = {16: 1.0, 8: 1.2, 4: 1.6, 2: 3.0, 1: 5.0}
"""By bytes per load: how much slower a matmul's loop runs than with whole vectors."""


def predict_us(problem: Matmul, tile: Tile | None, target: str | Target) -> float:
    """The predicted time of one launch, in microseconds. `tile=None` prices the vendor's library."""
    machine = target if isinstance(target, Target) else target_named(target)
    return _library_us(problem, machine) if tile is None else _tiled_us(problem, tile, machine)


def dram_us(moved_bytes: float, target: Target) -> float:
    return moved_bytes / (target.rates.dram_gb_per_s * 1e3 * _DRAM_SHARE)


def streaming_us(moved_bytes: float, target: Target) -> float:
    """A kernel that only moves memory, such as a copy or one of Inductor's pointwise kernels."""
    return target.rates.launch_us + dram_us(moved_bytes, target)


def _library_us(problem: Matmul, target: Target) -> float:
    """The bare product. The library is assumed to fill the chip at any shape, by splitting K if need be."""
    product_bytes = problem.product_item_bytes
    store_bytes = VECTOR_BYTES
    while problem.n * product_bytes % store_bytes:
        store_bytes //= 2
    instruction = instructions_for(problem, target)[0]
    compute = 2 * problem.product_elements * problem.k / (instruction.tflops * 1e6 * _LIBRARY_SHARE)
    if instruction.name != "fma":
        compute *= _NARROW_LOAD_SLOWDOWN[min(*problem.load_bytes, store_bytes)]
    memory = dram_us(sum(problem.operand_bytes) + problem.product_elements * product_bytes, target)
    return target.rates.launch_us + 2 * target.rates.load_latency_us + max(compute, memory)


def _tiled_us(problem: Matmul, tile: Tile, target: Target) -> float:
    """The busiest multiprocessor's time: the slowest of its tensor cores, its loads and their latency."""
    chip, rates, epilogue = target.chip, target.rates, problem.fused
    instruction = instruction_for(problem, tile, target)
    steps = ceil_div(problem.k, tile.block_k)
    blocks = ceil_div(tile.blocks(problem), chip.multiprocessors)
    resident = min(blocks, resident_blocks(problem, tile, target))
    waves = ceil_div(blocks, resident)
    l2_bytes_per_us = rates.l2_gb_per_s_per_multiprocessor * 1e3

    flops_per_us = instruction.tflops * 1e6 * _TRITON_SHARE / chip.multiprocessors
    multiply = 2 * tile.block_m * tile.block_n * tile.block_k / flops_per_us
    rows = min(tile.block_m, problem.m), min(tile.block_n, problem.n)
    feed = sum(
        count * tile.block_k * item_bytes * _NARROW_LOAD_SLOWDOWN[load_bytes] / l2_bytes_per_us
        for count, item_bytes, load_bytes in zip(rows, problem.item_bytes, problem.load_bytes, strict=True)
    )
    pipelined = min(problem.load_bytes) >= ASYNC_COPY_BYTES
    overlapped = pipelined and tile.stages > 2
    # With three stages the two overlap, though they still share issue slots and shared memory's ports.
    step = _STEP_US + ((multiply**4 + feed**4) ** 0.25 if overlapped else multiply + feed)
    in_flight = max(tile.stages - 1, 1) if pipelined else 1
    loop = steps * max(blocks * step, waves * rates.load_latency_us / in_flight)

    # A block's first loads and its epilogue hide behind its neighbours' loops, if it has neighbours.
    epilogue_bytes = epilogue.read_bytes + epilogue.write_bytes
    ends = waves * (rates.load_latency_us + rows[0] * rows[1] * epilogue_bytes / l2_bytes_per_us)
    memory = dram_us(sum(problem.operand_bytes) + problem.product_elements * epilogue_bytes, target)
    return rates.launch_us + max(loop + ends, memory + rates.load_latency_us)
