"""The predicted time of a library's fused attention.

The constants are fitted to NVIDIA's recordings of FlashAttention 3 on an H100.
Other GPUs scale by their peaks.
"""

from dataclasses import dataclass

from schedules.cost import dram_us
from schedules.matmul import Matmul, instructions_for
from schedules.overlap import overlapped
from schedules.target import Target
from schedules.units import ITEM_BYTES, round_up

_START_US, _BLOCK_US = 9.6, 2.0
_LOOP_US, _HALF_LOOP_KEYS = 3.1, 256
"""What many keys add to the start at a width of 128, however few the blocks, and how many add half."""
_TENSOR_SHARE, _OVERLAP_ORDER = 0.64, 1.5
_BLOCK_ROWS, _BLOCK_KEYS = 64, 128
_BACKWARD_WORK = 2.5
"""The backward pass has five products for the forward pass's two. No recording has it."""


@dataclass(frozen=True)
class Attention:
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_width: int
    dtype: str = "bfloat16"
    causal: bool = False
    backward: bool = False


def library_us(problem: Attention, target: Target) -> float:
    """The query heads that share a key head share blocks of rows."""
    groups, width = problem.batch * problem.kv_heads, problem.head_width
    rows = groups * round_up(problem.queries * problem.heads // problem.kv_heads, _BLOCK_ROWS)
    keys: float = round_up(problem.keys, _BLOCK_KEYS)
    if problem.causal:
        keys = (min(keys, round_up(problem.queries, _BLOCK_KEYS)) + _BLOCK_KEYS) / 2
    tflops = instructions_for(Matmul(1, 1, 1, problem.dtype, problem.dtype), target)[0].tflops
    arithmetic_us = 4 * rows * keys * width / (tflops * 1e6 * _TENSOR_SHARE)
    arithmetic_us += _BLOCK_US * rows / _BLOCK_ROWS / target.chip.multiprocessors
    vectors = 2 * (problem.batch * problem.heads * problem.queries + groups * problem.keys)
    memory_us = dram_us(vectors * width * ITEM_BYTES[problem.dtype], target)
    loop_us = _LOOP_US * problem.keys / (problem.keys + _HALF_LOOP_KEYS) * width / 128
    body_us = overlapped(arithmetic_us, memory_us, _OVERLAP_ORDER)
    return _START_US + loop_us + body_us * (_BACKWARD_WORK if problem.backward else 1)
