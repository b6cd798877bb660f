"""Judge a result by its distance from a float64 reference, beside eager's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

TIMES_EAGERS_ERROR = 1.5
_REORDERED_SUM = 16 * torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Errors:
    """Each is ‖a − b‖ / ‖b‖."""

    against_eager: float
    against_float64: float
    eager_against_float64: float

    @property
    def acceptable(self) -> bool:
        """A NaN never is."""
        return self.against_float64 <= TIMES_EAGERS_ERROR * self.eager_against_float64 + _REORDERED_SUM


def errors(got: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> Errors:
    return Errors(_distance(got, eager), _distance(got, exact), _distance(eager, exact))


def _distance(result: torch.Tensor, reference: torch.Tensor) -> float:
    return ((result.double() - reference.double()).norm() / reference.double().norm()).item()


def in_float64(fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Operands are widened op by op, so a model's weights are never held in float64 all at once."""
    with _Float64():
        return fn(*args)


class _Float64(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, (args, kwargs or {})
        )
        return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **kwargs)
