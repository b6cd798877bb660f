"""Keep a traced training step from changing the user's optimizers.

A first step creates an optimizer's state, such as its momentum. Were that left as fake tensors, every later
step would silently update nothing.
"""

import gc

from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves


class Optimizers:
    """Every optimizer in the process, since a step usually reaches its own through a closure."""

    def __init__(self) -> None:
        # `isinstance` would ask each object for its class, which wakes lazy modules.
        found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
        self._before = [(each, {key: {**state} for key, state in each.state.items()}) for each in found]
        self._known = self._tensors()

    def _tensors(self) -> dict[int, Tensor]:
        states = [list(optimizer.state.values()) for optimizer, _ in self._before]
        return {id(each): each for each in tree_leaves(states) if isinstance(each, Tensor)}

    def new_state(self) -> list[Tensor]:
        """The tensors that have been added since this was last asked."""
        new = {key: each for key, each in self._tensors().items() if key not in self._known}
        self._known |= new
        return list(new.values())

    def restore(self) -> None:
        for optimizer, state in self._before:
            optimizer.state.clear()
            optimizer.state.update(state)
