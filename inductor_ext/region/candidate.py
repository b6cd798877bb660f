"""A region together with what its tensors and sizes stand for."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from sympy import Expr

from inductor_ext.region.notation import evaluate
from inductor_ext.region.region import Region, compact

Handle = TypeVar("Handle")
"""Whatever stands for a tensor. To the planner that is a node of the graph."""


def hint(size: int | torch.SymInt) -> int:
    """The size in the call that was traced. A size that depends on data has none, so it gets a guess."""
    if isinstance(size, int):
        return size
    traced = size.node.hint
    return 1024 if traced is None else int(traced)


@dataclass(frozen=True)
class Candidate(Generic[Handle]):
    region: Region
    inputs: tuple[Handle, ...]
    sizes: tuple[int | torch.SymInt, ...]
    destinations: tuple[Handle, ...] = ()
    """For each output that is written in place, the tensor that it is written into."""

    def with_region(self, region: Region, *more_inputs: Handle) -> "Candidate[Handle]":
        """Another region on the same inputs and sizes, less those that it does not use."""
        region, used_inputs, used_sizes = compact(region)
        inputs = (*self.inputs, *more_inputs)
        kept = self.destinations if any(tensor.in_place for tensor in region.outputs) else ()
        return Candidate(
            region, tuple(inputs[i] for i in used_inputs), tuple(self.sizes[i] for i in used_sizes), kept
        )

    def updating(self, source: Handle, output: int) -> "Candidate[Handle]":
        """With an output written over an input. Outputs are given their destinations in order."""
        inputs, outputs, position = [*self.region.inputs], [*self.region.outputs], self.inputs.index(source)
        outputs[output] = replace(inputs[position], in_place=True)
        inputs[position] = replace(inputs[position], updated_by=output)
        region = replace(self.region, inputs=tuple(inputs), outputs=tuple(outputs))
        return replace(self, region=region, destinations=(*self.destinations, source))

    def evaluated(self, size: Expr) -> int | torch.SymInt:
        return evaluate(size, self.region.bind(self.sizes))

    @property
    def hints(self) -> tuple[int, ...]:
        return tuple(map(hint, self.sizes))
