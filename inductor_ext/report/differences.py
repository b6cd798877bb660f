"""Where a predicted gain comes from, and where the time that is left goes."""

import collections
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from inductor_ext.plan.calls import Cost
from schedules.target import Target

_SHOWN = 5


@dataclass(frozen=True)
class Share:
    """Of the launches that have one name and move as many bytes."""

    name: str
    moved_bytes: int
    """By each of them."""
    launches: int
    predicted_us: float
    """Of them all."""


def largest_differences(ours: Sequence[Cost], inductors: Sequence[Cost]) -> list[Share]:
    """What one side launches more often than the other. It is negative where that is Inductor's."""
    weighted = [*((cost, 1) for cost in ours), *((cost, -1) for cost in inductors)]
    return _largest(weighted, lambda cost: cost.us)


def roofline_us(cost: Cost, target: Target) -> float:
    """At the peak rate of the memory or of the tensor cores, whichever takes longer."""
    return min(max(cost.moved_bytes / (target.rates.dram_gb_per_s * 1e3), cost.arithmetic_us), cost.us)


def furthest_above_roofline(costs: Sequence[Cost], target: Target) -> list[Share]:
    return _largest(((cost, 1) for cost in costs), lambda cost: cost.us - roofline_us(cost, target))


def _largest(weighted: Iterable[tuple[Cost, int]], us_of: Callable[[Cost], float]) -> list[Share]:
    groups = collections.defaultdict(list)
    for cost, weight in weighted:
        # Inductor numbers its kernels, and not alike on both sides.
        groups[re.sub(r"^(triton_.*)_\d+$", r"\1", cost.name), cost.moved_bytes].append((cost, weight))
    shares = [
        Share(*key, sum(weight for _, weight in group), sum(weight * us_of(cost) for cost, weight in group))
        for key, group in groups.items()
    ]
    return sorted((x for x in shares if x.launches), key=lambda share: -abs(share.predicted_us))[:_SHOWN]
