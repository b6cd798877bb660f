"""Constants that are read off the fastest timings, because a regression would trade them against others.

Each function returns its constants by name, and leaves out those that the timings cannot show.
"""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import cast

import numpy as np

from inductor_ext.calibrate.timings import Problem, Timing
from schedules import chain, nested
from schedules.cost import predict_us
from schedules.matmul import Matmul, instructions_for
from schedules.target import Target
from schedules.units import VECTOR_BYTES
from schedules.vendor.speed_limit import compute_boundness

_FASTEST = 0.99
"""The quantile that stands for the fastest timing, so that one lucky launch does not."""
_TIMES_L2 = 4
"""With operands this much larger than L2, next to nothing is left there from the last launch."""
_LONG_LAUNCHES = 10
"""A kernel shows the tensor cores' rate once their work takes as long as this many launches."""
_MEMORY_BOUND, _FEWEST_COMPARISONS, _FEWEST_FOR_A_QUANTILE = 0.25, 3, 100
_WINNING_SPEED = 1.02


def dram_share(timings: Sequence[Timing], target: Target) -> dict[str, float]:
    """The best share of the peak bandwidth that any matmul was seen to reach."""
    cold = [each for each in timings if each.moved_bytes >= _TIMES_L2 * target.chip.l2_bytes]
    shares = [each.moved_bytes / each.us / (target.rates.dram_gb_per_s * 1e3) for each in cold]
    streamed = [
        share
        for share, each in zip(shares, cold, strict=True)
        if isinstance(each.problem, Matmul) and compute_boundness(each.problem, target) <= _MEMORY_BOUND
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
    leads = [1 - each.us / predict_us(cast(Matmul, each.problem), None, target) for each in cold]
    return {"library_lead_share": max(float(np.quantile(leads, _FASTEST)), 0)}


def speed_shares(timings: Sequence[Timing], target: Target) -> dict[str, float]:
    """Each main loop's best speed over the library's, in the median aligned 16-bit product that has both."""
    library_us = {timing.problem: timing.us for timing in timings if timing.is_library}
    shares = collections.defaultdict(list)
    for problem, fastest in _fastest(timings).items():
        if not (isinstance(problem, Matmul) and problem in library_us and problem.item_bytes == (2, 2)):
            continue
        if min(problem.load_bytes) == VECTOR_BYTES and problem.n * 2 % VECTOR_BYTES == 0:
            boundness = compute_boundness(problem, target)
            for strategy, us in fastest.items():
                if boundness == 1:
                    shares[f"{strategy or 'pointers'}_speed_share"].append(library_us[problem] / us)
                elif boundness <= _MEMORY_BOUND and not strategy:
                    shares["streaming_speed_share"].append(library_us[problem] / us)
    return {
        name: statistics.median(each)
        for name, each in sorted(shares.items())
        if len(each) >= _FEWEST_COMPARISONS
    }


def chained_launch(dependent: Sequence[Timing], plain: Sequence[Timing], target: Target) -> dict[str, float]:
    """From what the median kernel saves when it is launched as a dependent one, again and again."""
    alone_us = {(x.problem, x.choice, x.strategy): x.us for x in plain}
    pairs = [
        (alone_us[key], x.us) for x in dependent if (key := (x.problem, x.choice, x.strategy)) in alone_us
    ]
    costs = [min(alone, chain.start_us(target)) - (alone - chained) for alone, chained in pairs]
    return (
        {"chained_launch_us": max(statistics.median(costs), 0)} if len(costs) >= _FEWEST_COMPARISONS else {}
    )


def nested_share(timings: Sequence[Timing], target: Target) -> dict[str, float]:
    """The speed of the median kernel of attention, as a share of what the guessed constants predict."""
    launch_us, shares = target.rates.launch_us, []
    for timing in timings:
        if isinstance(problem := timing.problem, nested.Nested) and timing.us > launch_us:
            predicted = nested.estimate(problem, nested.completed(problem, timing.choice, target), target)
            shares.append(
                target.rates.nested_speed_share * (predicted.us - launch_us) / (timing.us - launch_us)
            )
    return {"nested_speed_share": statistics.median(shares)} if len(shares) >= _FEWEST_COMPARISONS else {}


def wins(strategy: str, timings: Sequence[Timing], target: Target) -> bool:
    """Whether it beats all the others in the median problem. Only compute-bound matmuls count."""
    speeds = [
        min(us for other, us in fastest.items() if other != strategy) / fastest[strategy]
        for problem, fastest in _fastest(timings).items()
        if strategy in fastest and len(fastest) > 1
        if not isinstance(problem, Matmul) or compute_boundness(problem, target) == 1
    ]
    return len(speeds) >= _FEWEST_COMPARISONS and statistics.median(speeds) >= _WINNING_SPEED


def split_float32_wins(timings: Sequence[Timing]) -> bool:
    """Whether it beats the library's float32 in the median problem."""
    matmuls = [(each, each.problem) for each in timings if isinstance(each.problem, Matmul)]
    library_us = {(x.m, x.n, x.k): each.us for each, x in matmuls if each.is_library and x.dtype == "float32"}
    speeds = [
        library_us[problem.m, problem.n, problem.k] / min(fastest.values())
        for problem, fastest in _fastest(timings).items()
        if isinstance(problem, Matmul) and problem.split
    ]
    return bool(speeds) and statistics.median(speeds) >= _WINNING_SPEED


def _fastest(timings: Sequence[Timing]) -> dict[Problem, dict[str, float]]:
    """For each problem, the best time of each of our strategies."""
    fastest: dict[Problem, dict[str, float]] = collections.defaultdict(dict)
    for timing in timings:
        if not (timing.is_library or timing.dependent):
            times = fastest[timing.problem]
            times[timing.strategy] = min(timing.us, times.get(timing.strategy, math.inf))
    return fastest
