"""One function at one shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    """`function` and `inputs` are called with the device as torch's default, so they need not name it."""

    name: str
    function: Callable[[], Callable]
    """Builds the function or module, which returns a tensor or several."""
    inputs: Callable[[], tuple]
    """Draws new random arguments."""
    tags: tuple[str, ...] = ()
    """Targets choose their cases by these. "memory-bound" adds the share of the copy bandwidth."""
    options: Mapping[str, object] = field(default_factory=dict)
    """For our backend alone."""
    launches: int | None = None
    """How many launches every compiler makes, if that is known. It adds the host time per launch."""
    trains: bool = False
    """The function is a module, and each call also runs the backward pass from its result."""
