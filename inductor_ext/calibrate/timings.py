"""A time that was measured, with what the cost model needs to predict it."""

from dataclasses import dataclass
from typing import Any

from schedules.copy import Copy
from schedules.matmul import Matmul
from schedules.nested import Nested
from schedules.reduction import Reduction

Problem = Matmul | Nested | Reduction | Copy
Choice = Any
"""A matmul's `Tile` or None for the library, a `ReductionSchedule`, None for a copy."""
LARGE_WEIGHT_BYTES = 24 << 20


@dataclass(frozen=True)
class Timing:
    problem: Problem
    choice: Choice
    us: float
    alone: bool = False
    """Timed as a single launch between events after L2 was flushed, rather than within a stream."""
    source: str = ""
    strategy: str = ""
    """All but those that the regression fits are named, such as `tma`, `keys` or `split_float32`."""
    dependent: bool = False

    @property
    def is_plain(self) -> bool:
        """The constants of the cost model are those of such launches."""
        return not (self.strategy or self.dependent)

    @property
    def is_library(self) -> bool:
        return isinstance(self.problem, Matmul) and self.choice is None

    @property
    def moved_bytes(self) -> int:
        """A matmul's operands and product."""
        problem = self.problem
        assert isinstance(problem, Matmul)
        return sum(problem.operand_bytes) + problem.product_elements * problem.product_item_bytes

    @property
    def has_large_weight(self) -> bool:
        """A smaller one may have stayed in L2 between launches, which no prediction assumes."""
        return isinstance(self.problem, Matmul) and self.problem.operand_bytes[1] >= LARGE_WEIGHT_BYTES
