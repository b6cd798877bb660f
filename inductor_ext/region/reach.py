"""The one walk of a graph, for FX's nodes and for a region's values."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


def reachable(starts: Iterable[Item], step: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """The starts and all that `step` leads to from them, each once, the nearest first. It is lazy."""
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for item in queue:
        yield item
        for following in step(item):
            if following not in seen:
                seen.add(following)
                queue.append(following)
