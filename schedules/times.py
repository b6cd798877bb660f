"""What all the models share: a launch, the memory's time, and how times combine.

They combine without branches, so that fitting can run the cost model on whole arrays at once.
"""

from dataclasses import dataclass
from typing import Literal

from schedules.target import Target

Bound = Literal["compute", "memory", "launch"]


@dataclass(frozen=True)
class Estimate:
    us: float
    """What the launch adds to a stream of kernels. It is infinite for a tile that cannot run."""
    bound: Bound
    """The launch if it is half of the time, else compute if that is half of the rest, else memory."""


def bound_of(us: float, fixed_us: float, compute_us: float) -> Bound:
    if us <= 2 * fixed_us:
        return "launch"
    return "compute" if 2 * compute_us >= us - fixed_us else "memory"


def dram_us(moved_bytes: float, target: Target) -> float:
    return moved_bytes / (target.rates.dram_gb_per_s * 1e3 * target.rates.dram_share)


def streaming_us(moved_bytes: float, target: Target) -> float:
    """A kernel that only moves memory, such as a copy or one of Inductor's pointwise kernels."""
    return target.rates.launch_us + dram_us(moved_bytes, target)


def larger(a: float, b: float) -> float:
    return (a + b + abs(a - b)) / 2


def smaller(a: float, b: float) -> float:
    return (a + b - abs(a - b)) / 2


def overlapped(a: float, b: float, order: float) -> float:
    """Two activities that run side by side, and sometimes wait for each other.

    Order 1 is their sum, and a high order is the longer of the two.
    """
    return (a**order + b**order) ** (1 / order)
