"""Judge a result by its distance from a float64 reference, beside eager's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from schedules.matmul import PROMOTED_DEPTH

TIMES_EAGERS_ERROR = 1.5
REORDERED_SUM = 16 * torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Errors:
    """Each is ‖a − b‖ / ‖b‖."""

    against_eager: float
    against_float64: float
    eager_against_float64: float

    @property
    def acceptable(self) -> bool:
        """A NaN never is."""
        return self.against_float64 <= TIMES_EAGERS_ERROR * self.eager_against_float64 + REORDERED_SUM


def errors(got: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> Errors:
    return Errors(_distance(got, eager), _distance(got, exact), _distance(eager, exact))


def _distance(result: torch.Tensor, reference: torch.Tensor) -> float:
    return ((result.double() - reference.double()).norm() / reference.double().norm()).item()


def in_float64(fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Operands are widened op by op, so a model's weights are never held in float64 all at once."""
    with _Float64():
        return fn(*args)


class Float64Products(TorchFunctionMode):
    """The products that torch has only for narrow operands take float64 ones too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch._scaled_mm, torch._grouped_mm) and args[0].dtype == torch.float64:
            func = _scaled_mm if func is torch._scaled_mm else _grouped_mm
        return func(*args, **kwargs or {})


class _Float64(Float64Products):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, (args, kwargs or {})
        )
        return super().__torch_function__(
            torch.Tensor.double if func is torch.Tensor.float else func, types, args, kwargs
        )


def _scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None, **_: Any
) -> Tensor:
    def scaled(operand: Tensor, scale: Tensor) -> Tensor:
        for dim, count in enumerate(scale.shape):
            if count not in (1, operand.shape[dim]):
                scale = scale.repeat_interleave(PROMOTED_DEPTH, dim).narrow(dim, 0, operand.shape[dim])
        return operand * scale

    return scaled(a, scale_a) @ scaled(b, scale_b) + (0 if bias is None else bias)


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor, **_: Any) -> Tensor:
    groups = a.tensor_split(offs[:-1].tolist())
    return torch.cat([rows @ weight for rows, weight in zip(groups, b, strict=True)])
