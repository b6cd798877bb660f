"""One attempt at claiming a graph: what every kind of claim shares."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch.fx import Graph, Node

from inductor_ext.errors import Unsupported
from inductor_ext.options import Options
from inductor_ext.regions.fusion import Fusion
from inductor_ext.regions.invariance import for_any_row_count
from inductor_ext.regions.nodes import op_name
from inductor_ext.regions.op import Spec
from inductor_ext.regions.operands import MATMULS
from inductor_ext.regions.reductions import is_reduction
from inductor_ext.regions.region import Region
from inductor_ext.regions.specialise import specialise
from inductor_ext.regions.surgery import Surgeon
from inductor_ext.regions.translator import Candidate
from schedules.planning import Unfused
from schedules.target import Target

INDUCTORS_US, PRICED_AS = "inductor_ext_inductors_us", "inductor_ext_priced_as"

MANY_ROWS, MOST_LOSS_AT_MANY_ROWS = 4096, 1.1
"""A graph with a dynamic number of rows is planned for those it was traced with, and checked at this many."""


class Referee(Protocol):
    """Times plans on the device, for `max-autotune`."""

    def ours_us(self, spec: Spec) -> float: ...

    def inductors_us(self, anchors: Sequence[Node], unfused: Unfused) -> float: ...


@dataclass
class Lessons:
    """What building the kernels of earlier attempts has shown."""

    failed: dict[Region, str] = field(default_factory=dict)
    """The regions that did not build, and why."""
    slowdowns: dict[Region, float] = field(default_factory=dict)
    """For those whose planned schedule did not fit: the built one's predicted time, over the planned."""
    skipped: set[int] = field(default_factory=set)
    """The positions of the nodes that the option `skip` names."""


class Workspace:
    def __init__(
        self,
        graph: Graph,
        options: Options,
        rounds_every_op: bool,
        lessons: Lessons,
        referee: Referee | None,
    ) -> None:
        self.graph, self.options, self.lessons = graph, options, lessons
        self.referee = referee
        self.only_if_faster = not options.claims_all
        self.skipped = {node for position, node in enumerate(graph.nodes) if position in lessons.skipped}
        self._origins = {node: {position} for position, node in enumerate(graph.nodes)}
        self.fusion = Fusion(graph, rounds_every_op, self.skipped, self.only_if_faster)
        self.surgeon = Surgeon(graph, self._is_pure)
        self._launched: dict[Node, Candidate] = {}

    def _is_pure(self, node: Node) -> bool:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        return (
            op_name(source) in (*MATMULS, "index_put", "constant_pad_nd")
            or is_reduction(source)
            or self.fusion.computable(node)
        )

    def spec(self, candidate: Candidate, target: Target) -> Spec:
        if candidate.region in self.lessons.failed:
            raise Unsupported(self.lessons.failed[candidate.region])
        if not candidate.inputs:
            raise Unsupported("it reads no tensor")
        return Spec(candidate.region, target.chip, candidate.hints, self.options)

    def launch(
        self, anchor: Node, candidate: Candidate, target: Target, inductors_us: float | None = None
    ) -> list[Node]:
        """`inductors_us` is for the report: the predicted time of what the launch replaces."""
        if self.options.batch_invariant:
            candidate = for_any_row_count(candidate)
        outputs = self.surgeon.launch(anchor, candidate, self.spec(candidate, target))
        [node] = outputs[0].all_input_nodes
        node.meta[INDUCTORS_US], node.meta[PRICED_AS] = inductors_us, candidate.region
        self.fusion.adopt(node, anchor)
        self.join(node, [anchor])
        self._launched[node] = candidate
        return outputs

    def join(self, node: Node, others: Iterable[Node]) -> None:
        """Note that a node stands for other matmuls or reductions as well."""
        self._origins.setdefault(node, set()).update(*map(self.origins_of, others))

    def origins_of(self, node: Node) -> set[int]:
        """The positions, in the graph as it came, of the matmuls and reductions that a node stands for."""
        return self._origins[node]

    def kind_of(self, node: Node) -> str | None:
        """If it is one of our launches."""
        return self._launched[node].region.kind if node in self._launched else None

    def candidate_of(self, launch: Node) -> Candidate:
        """With its inputs as they are now."""
        candidate = self._launched[launch]
        return replace(candidate, inputs=tuple(launch.args[1][: len(candidate.inputs)]))  # type: ignore[index,arg-type]


def as_traced(candidate: Candidate) -> tuple[Region, tuple[int, ...]]:
    """The variant of a region that the traced call would run, and its sizes."""
    variant = specialise(candidate.region, candidate.hints)
    return variant.region, variant.arguments(candidate.hints)
