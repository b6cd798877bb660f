"""Constants that are read off the fastest timings, because a regression would trade them against others.

Each function returns its constants by name, and leaves out those that the timings cannot show.
"""

import collections
import statistics
from collections.abc import Sequence

import numpy as np

from benchmarks.fitting.timings import Timing
from schedules.cost import predict_us
from schedules.matmul import Matmul, instructions_for
from schedules.speed_limit import compute_boundness
from schedules.target import Target
from schedules.units import VECTOR_BYTES

_FASTEST = 0.99
"""The quantile that stands for the fastest timing, so that one lucky launch does not."""
_TIMES_L2 = 4
"""With operands this much larger than L2, next to nothing is left there from the last launch."""
_LONG_LAUNCHES = 10
"""A kernel shows the tensor cores' rate once their work takes as long as this many launches."""
_MEMORY_BOUND, _FEWEST_COMPARISONS, _FEWEST_FOR_A_QUANTILE = 0.25, 3, 100


def dram_share(timings: Sequence[Timing], target: Target) -> dict[str, float]:
    """The best share of the peak bandwidth that any matmul was seen to reach."""
    cold = [each for each in timings if each.moved_bytes >= _TIMES_L2 * target.chip.l2_bytes]
    shares = [each.moved_bytes / each.us / (target.rates.dram_gb_per_s * 1e3) for each in cold]
    streamed = [
        share
        for share, each in zip(shares, cold, strict=True)
        if compute_boundness(each.problem, target) <= _MEMORY_BOUND
    ]
    return {"dram_share": min(float(np.quantile(streamed, _FASTEST)), 1)} if streamed else {}


def tensor_share(timings: Sequence[Timing], target: Target) -> dict[str, float]:
    """The best share of the tensor cores' peak that any matmul was seen to reach."""
    shares = []
    for timing in timings:
        if isinstance(problem := timing.problem, Matmul) and compute_boundness(problem, target) == 1:
            instruction = instructions_for(problem, target)[0]
            peak_us = 2 * problem.product_elements * problem.k / (instruction.tflops * 1e6)
            if instruction.name != "fma" and peak_us >= _LONG_LAUNCHES * target.rates.launch_us:
                shares.append(peak_us / timing.us)
    return {"sustained_share": min(max(shares), 1)} if shares else {}


def library_lead(timings: Sequence[Timing], target: Target) -> dict[str, float]:
    """How far the library's luckiest launches are ahead of a target that has been fitted to them."""
    cold = [each for each in timings if each.is_library and each.has_large_weight]
    if len(cold) < _FEWEST_FOR_A_QUANTILE:
        return {}
    leads = [1 - each.us / predict_us(each.problem, None, target) for each in cold]
    return {"library_lead_share": max(float(np.quantile(leads, _FASTEST)), 0)}


def speed_shares(timings: Sequence[Timing], target: Target) -> dict[str, float]:
    """Our best tile's speed over the library's, in the median aligned 16-bit product that has both."""
    library_us, our_us = {}, collections.defaultdict(list)
    for timing in timings:
        if timing.is_library:
            library_us[timing.problem] = timing.us
        elif isinstance(timing.problem, Matmul):
            our_us[timing.problem].append(timing.us)
    shares = collections.defaultdict(list)
    for problem in library_us.keys() & our_us.keys():
        aligned = min(problem.load_bytes) == VECTOR_BYTES and problem.n * 2 % VECTOR_BYTES == 0
        if aligned and problem.item_bytes == (2, 2):
            share, boundness = library_us[problem] / min(our_us[problem]), compute_boundness(problem, target)
            if boundness == 1:
                shares["pointers_speed_share"].append(share)
            elif boundness <= _MEMORY_BOUND:
                shares["streaming_speed_share"].append(share)
    return {
        name: statistics.median(each)
        for name, each in sorted(shares.items())
        if len(each) >= _FEWEST_COMPARISONS
    }
