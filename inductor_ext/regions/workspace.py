"""One attempt at claiming a graph: what every kind of claim shares."""

import operator
from collections.abc import Mapping

from torch.fx import Graph, Node

from inductor_ext.errors import Unsupported
from inductor_ext.options import Options
from inductor_ext.regions.fusion import Fusion
from inductor_ext.regions.matmul import MATMULS
from inductor_ext.regions.nodes import op_name
from inductor_ext.regions.op import Spec
from inductor_ext.regions.reductions import is_reduction
from inductor_ext.regions.region import Region
from inductor_ext.regions.specialise import specialise
from inductor_ext.regions.surgery import Surgeon
from inductor_ext.regions.translator import Candidate
from schedules.target import Target


class Workspace:
    def __init__(
        self, graph: Graph, options: Options, rounds_every_op: bool, failed: Mapping[Region, str]
    ) -> None:
        """Regions in `failed` did not build in an earlier attempt, and are declined with that reason."""
        self.graph, self.options, self._failed = graph, options, failed
        self.only_if_faster = options.claim == "faster"
        self.fusion = Fusion(graph, rounds_every_op)
        self.surgeon = Surgeon(graph, self._is_pure)

    def _is_pure(self, node: Node) -> bool:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        return op_name(source) in MATMULS or is_reduction(source) or self.fusion.computable(node)

    def launch(self, anchor: Node, candidate: Candidate, target: Target) -> list[Node]:
        if candidate.region in self._failed:
            raise Unsupported(self._failed[candidate.region])
        if not candidate.inputs:
            raise Unsupported("it reads no tensor")
        spec = Spec(candidate.region, target.chip, candidate.hints, self.options)
        return self.surgeon.launch(anchor, candidate, spec)


def as_traced(candidate: Candidate) -> tuple[Region, tuple[int, ...]]:
    """The variant of a region that the traced call would run, and its sizes."""
    variant = specialise(candidate.region, candidate.hints)
    return variant.region, variant.arguments(candidate.hints)
