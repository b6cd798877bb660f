"""Field types that say which values a target's file may hold. Only validation looks at the bounds."""

from collections.abc import Callable
from typing import Annotated, Any


class Bounds:
    """Adds keys to the schema that pydantic builds for a field, without importing pydantic."""

    def __init__(self, **limits: float | str) -> None:
        self._limits = limits

    def __get_pydantic_core_schema__(self, source: type, handler: Callable[[type], Any]) -> Any:
        return handler(source) | self._limits | {"strict": True}  # No "132" or true for a number.


Name = Annotated[str, Bounds(min_length=1)]
Flag = Annotated[bool, Bounds()]
Count = Annotated[int, Bounds(gt=0)]
Positive = Annotated[float, Bounds(gt=0)]
Cost = Annotated[float, Bounds(ge=0)]
"""A time or a penalty, which may be nothing."""
Share = Annotated[float, Bounds(ge=0, le=1)]
Efficiency = Annotated[float, Bounds(gt=0, le=1)]
"""The share of a peak that is reached."""
Order = Annotated[float, Bounds(ge=1, le=16)]
"""Of a norm. A higher one would overflow, and be no different from a maximum."""
