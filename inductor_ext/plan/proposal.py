"""A proposal: a change to the graph, as data, with its price. Making one changes nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from sympy import Symbol
from torch.fx import Node

from inductor_ext.fx.nodes import element_count, fake, op_name
from inductor_ext.fx.reductions import operand_of
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.region import Region
from inductor_ext.transforms.splitting import Pieces, in_two_stages
from schedules.margins import LEVEL, Margin

aten, prims = torch.ops.aten, torch.ops.prims


@dataclass(frozen=True, eq=False)
class NewLaunch:
    candidate: Candidate["Result"]
    origins: Sequence[Node]
    """The matmuls, reductions or launches that it stands for. It goes where the first one is."""
    inductors_us: float | None = None
    """For the report: the predicted time of what it replaces."""
    priced_as: Region | None = None
    """The region whose price decided for it, before its operands were padded or its K was split."""
    is_shared: bool = False
    """Nothing outside the graph sees its outputs, so an equal launch may serve in its place."""


@dataclass(frozen=True)
class Output:
    launch: NewLaunch
    position: int


@dataclass(frozen=True, eq=False)
class NewCall:
    """An ATen op that does part of a node's work, and that later decisions may take."""

    like: Node
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


Result = Node | Output | NewCall


@dataclass
class Change:
    """Launches and calls to add, in the order in which they run, and the nodes that their results replace."""

    steps: list[NewLaunch | NewCall] = field(default_factory=list)
    replaced: dict[Node, Output | NewCall] = field(default_factory=dict)

    @property
    def launches(self) -> list[NewLaunch]:
        return [step for step in self.steps if isinstance(step, NewLaunch)]

    def launch(self, candidate: Candidate[Any], origins: Sequence[Node], **details: Any) -> list[Output]:
        self.steps.append(launch := NewLaunch(candidate, origins, **details))
        return [Output(launch, position) for position in range(len(candidate.region.outputs))]

    def split(
        self, candidate: Candidate[Any], axis: Symbol, pieces: Pieces, origins: Sequence[Node], **details: Any
    ) -> list[Output]:
        """A launch over the pieces of an axis, and one that merges them. Gives the region's outputs."""
        stages = in_two_stages(candidate.region, axis, pieces)
        first = self.launch(candidate.with_region(stages.first), origins, **details)
        early, partials = dict(zip(stages.early, first, strict=False)), first[len(stages.early) :]
        late = iter(self.launch(candidate.with_region(stages.second, *partials), origins))
        return [early.get(position) or next(late) for position in range(len(candidate.region.outputs))]

    def call(self, like: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> NewCall:
        self.steps.append(call := NewCall(like, target, args, kwargs))
        return call

    def finished_sum(self, node: Node, partials: Result, dims: Sequence[int]) -> NewCall:
        """A sum or a mean, from partial sums that lie along some dimensions."""
        total = self.call(node, aten.sum.dim_IntList, partials, list(dims))
        total = self.call(node, aten.reshape.default, total, list(fake(node).shape))
        if op_name(node) == "mean" and element_count(node):
            count = fake(operand_of(node)).numel() // fake(node).numel()
            total = self.call(node, aten.div.Tensor, total, count)
        return self.call(node, prims.convert_element_type.default, total, fake(node).dtype)

    def replace(self, nodes: Iterable[Node], results: Iterable[Output | NewCall]) -> None:
        self.replaced.update(zip(nodes, results, strict=True))

    def replace_launch(self, launch: Node, results: Sequence[Output]) -> None:
        """Whatever reads an earlier launch's outputs reads these instead."""
        self.replaced.update({user: results[cast(int, user.args[1])] for user in launch.users})


class Hope(NamedTuple):
    """That a matmul which is still open will be ours, and so will overlap a launch."""

    matmul: Node
    runs_before: bool


@dataclass(frozen=True)
class Price:
    ours_us: float
    """Of the whole change, with the work that it adds to Inductor's."""
    inductors_us: float
    """Of what runs otherwise."""
    margin: Margin
    rival: str = "with the library"
    """What that is, for the reason of a decline."""
    is_measured: bool = False
    rival_is_ours: bool = False
    hopes: tuple[Hope, ...] = ()
    hoped_us: float = 0
    """What it saves beside, if they come true."""
    at_large_sizes: Callable[[], "Price | None"] = lambda: None
    """The same if the sizes that are dynamic were large. It is asked only of a price that holds as traced."""

    @property
    def saved_us(self) -> float:
        return self.inductors_us - self.ours_us


@dataclass(frozen=True)
class Proposal:
    change: Change
    price: Price

    @property
    def anchor(self) -> Node:
        return self.change.launches[0].origins[0]


def against_ours(new_us: float, old_us: float, margin: Margin = LEVEL, **more: Any) -> Price:
    """For a change to launches that are ours already."""
    return Price(new_us, old_us, margin, "as it stands", rival_is_ours=True, **more)
