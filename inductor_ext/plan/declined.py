"""What is said of a matmul or a reduction that was left to Inductor."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from inductor_ext.region.candidate import hint


@dataclass(frozen=True)
class Declined:
    op: str
    reason: str
    source_line: str
    ours_us: float | None = None
    inductors_us: float | None = None
    """Both times, where they decided. The reason says whether they were predicted or measured."""
    module: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()
    """Of its tensor arguments."""
    dtype: str = ""
    backward: bool = False
    predicted_us: float = 0
    """Of the op alone, as it will run."""


def operands_described(arguments: Iterable[Any]) -> dict[str, Any]:
    """The fields `shapes` and `dtype`."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    shapes = tuple(tuple(map(hint, tensor.shape)) for tensor in tensors)
    return {"shapes": shapes, "dtype": str(tensors[0].dtype).removeprefix("torch.") if tensors else ""}
