"""One attempt at planning a graph: the scratch copy that the passes edit, and what they have decided."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from inductor_ext.errors import Unsupported
from inductor_ext.fx.attention import FUSED_OPS
from inductor_ext.fx.matmuls import MATMUL_OPS
from inductor_ext.fx.nodes import fake, is_tensor, module_path, op_name, source_line
from inductor_ext.fx.pointwise import inlined_length
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.fx.scatter import COLUMN_WRITES
from inductor_ext.fx.translator import ASSEMBLING
from inductor_ext.options import Options
from inductor_ext.plan.calls import cost_of_node
from inductor_ext.plan.declined import Declined, operands_described
from inductor_ext.plan.graph.scratch import Scratch
from inductor_ext.plan.graph.surgery import Surgeon
from inductor_ext.plan.growth.fusion import TOO_LONG, Fusion
from inductor_ext.plan.pricing import Pricing
from inductor_ext.plan.proposal import Change, Hope, NewCall, NewLaunch, Output
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.op import Spec
from inductor_ext.region.ops import MOST_INLINED
from inductor_ext.region.region import Region
from inductor_ext.transforms.invariance import for_any_row_count
from schedules.matmul import NothingFits
from schedules.planning import Unfused
from schedules.target import Target

INDUCTORS_US = "inductor_ext_inductors_us"
"""The key, in a launch's `meta`, of the predicted time of what it replaces."""
NOT_FUSED = "inductor_ext_not_fused"
"""The key of the neighbours that a reader might expect in it, each with the reason why it is not."""

_PURE = ("index", "topk", "slice_scatter", "inductor_random", "inductor_lookup_seed")

TargetOf = Callable[[torch.device], Target]
"""The target to plan for on a device. Raises `Unsupported` where there is none."""


class Referee(Protocol):
    """Times plans on the device, for `max-autotune`."""

    def can_time(self, region: Region) -> bool: ...

    def ours_us(self, spec: Spec) -> float: ...

    def inductors_us(self, anchors: Sequence[Node], unfused: Unfused) -> float: ...


@dataclass
class Lessons:
    """What building the kernels of earlier attempts has shown."""

    failed: dict[Region, str] = field(default_factory=dict)
    """The regions that did not build, and why."""
    slowdowns: dict[Region, float] = field(default_factory=dict)
    """For those whose planned schedule did not fit: the built one's predicted time, over the planned."""
    skipped: set[Node] = field(default_factory=set)
    """The original graph's matmuls and reductions whose kernels the option `skip` names."""
    doubted: set[Node] = field(default_factory=set)
    """Its matmuls that no neighbour may count on to be ours."""


@dataclass(frozen=True)
class PlannedLaunch:
    candidate: Candidate[Node]
    spec: Spec
    origins: frozenset[Node]
    """The original graph's matmuls and reductions that it stands for."""
    priced_as: Region


class Workspace:
    def __init__(
        self,
        graph: Graph,
        target_of: TargetOf,
        options: Options,
        rounds_every_op: bool,
        lessons: Lessons,
        referee: Referee | None,
    ) -> None:
        self.scratch, self._target_of, self._lessons = Scratch(graph), target_of, lessons
        self.graph, self.options, self.referee = self.scratch.graph, options, referee
        self.only_if_faster = not options.claims_all
        skipped = [copy for copy, node in self.scratch.originals.items() if node in lessons.skipped]
        self.fusion = Fusion(self.graph, rounds_every_op, skipped, self.only_if_faster)
        self.surgeon = Surgeon(self.graph, self.is_pure)
        self.declined: dict[Node, Declined] = {}
        self.missed: dict[Node, tuple[str, str]] = {}
        """For a product that was not taken as part of something larger: what that is, and the reason."""
        self.hopes: set[Hope] = set()
        """Those without which a change would not have been made."""
        self.added: list[Node] = []
        """Every launch and call that a change has made."""
        self._pricings: dict[torch.device, Pricing] = {}
        self._launches: dict[Node, PlannedLaunch] = {}
        self._shared: dict[object, Node] = {}
        self._origins = {copy: frozenset([node]) for copy, node in self.scratch.originals.items()}
        self._apart: list[tuple[frozenset[Node], Node | None, str]] = []
        self.leave(skipped, Unsupported("the option skip names its kernel"))

    def for_a_trial(self) -> "Workspace":
        """On a copy of the graph as it is now, which is never committed."""
        lessons = replace(self._lessons, skipped=set(), doubted=set())
        trial = Workspace(
            self.graph, self._target_of, self.options, self.fusion.rounds_every_op, lessons, None
        )
        trial._pricings = self._pricings
        return trial

    def is_pure(self, node: Node) -> bool:
        """Whether a node may be dropped once nothing reads it."""
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        is_known = op_name(source) in (*MATMUL_OPS, *FUSED_OPS, *ASSEMBLING, *COLUMN_WRITES, *_PURE)
        return is_known or is_reduction(source) or self.fusion.computable(node)

    def is_open(self, node: Node) -> bool:
        """Whether it has been neither taken nor declined."""
        return not (node._erased or node in self.declined)

    def pricing(self, node: Node) -> Pricing:
        """For the device that a node runs on."""
        device = fake(next(filter(is_tensor, (*node.all_input_nodes, node)))).device
        if device not in self._pricings:
            self._pricings[device] = Pricing(self._target_of(device), self.options, self._lessons.slowdowns)
        return self._pricings[device]

    # What stays with Inductor

    def leave(self, nodes: Sequence[Node], reason: Exception) -> None:
        for node in nodes:
            ours_us, inductors_us = getattr(reason, "times_us", (None, None))
            declined = Declined(
                str(node.target), str(reason), source_line(node), ours_us, inductors_us, module_path(node)
            )
            with contextlib.suppress(Unsupported):  # Without a target there is no time.
                cost = cost_of_node(node, self.pricing(node).target)
                declined = replace(declined, predicted_us=cost.us)
            self.declined[node] = replace(declined, **operands_described(map_arg(node.args, fake)))

    @contextlib.contextmanager
    def or_leaving(self, *nodes: Node) -> Iterator[None]:
        """If what is tried here is unsupported or too slow, these nodes are declined for that reason."""
        try:
            yield
        except (Unsupported, NothingFits) as reason:
            self.leave(nodes, reason)

    @contextlib.contextmanager
    def or_missing(self, product: Node, whole: str) -> Iterator[None]:
        """The same for something larger around a product, which later passes may still take in parts."""
        try:
            yield
            self.missed.pop(product, None)
        except (Unsupported, NothingFits) as reason:
            self.missed[product] = whole, str(reason)

    def note_apart(self, node: Node, text: str, neighbour: Node | None = None) -> None:
        """Say why a node's launch lacks a fusion. The note lapses if a later region takes the neighbour."""
        self._apart.append((self._origins[node], neighbour, text))

    def attach_notes(self) -> None:
        """Each goes to the last launch that stands for its node, or else joins the reason of a decline."""
        for node, (whole, reason) in self.missed.items():
            self.note_apart(node, f"the {whole} around it: {reason}")
            if declined := self.declined.get(node):
                reason = f"{declined.reason}; nor is it fused with the {whole} around it: {reason}"
                self.declined[node] = replace(declined, reason=reason)
        for node, launch in self.launches.items():
            for each in (*node.all_input_nodes, *(user for result in node.users for user in result.users)):
                if launch.spec.region.inlined_length + inlined_length(each) > MOST_INLINED:
                    self.note_apart(node, f"{each.target}: {TOO_LONG}")
        last = {origin: node for node, launch in self.launches.items() for origin in launch.origins}
        for origins, neighbour, text in self._apart:
            launches = [last[origin] for origin in origins if origin in last]
            if launches and not (neighbour and neighbour._erased):
                meta = max(launches).meta
                meta[NOT_FUSED] = tuple(dict.fromkeys((*meta.get(NOT_FUSED, ()), text)))

    # Changes

    def apply(self, change: Change) -> dict[Any, Node]:
        """Returns the node of each result. If a step is `Unsupported`, the graph stays as it was."""
        nodes: dict[Any, Node] = {}
        try:
            for step in change.steps:
                last = next(reversed(nodes.values()), None)
                add: Any = self._launch if isinstance(step, NewLaunch) else self._call
                nodes |= add(step, nodes, last)
        except (Unsupported, NothingFits):
            self.surgeon.erase_unused(nodes.values())
            raise
        # A later step may read what an earlier one replaces, so the later ones go first.
        pairs = sorted(change.replaced.items(), key=lambda pair: nodes[pair[1]], reverse=True)
        for _, of_a_step in itertools.groupby(pairs, lambda pair: getattr(pair[1], "launch", pair[1])):
            old, new = zip(*((node, nodes[result]) for node, result in of_a_step), strict=True)
            self.surgeon.replace(old, new)
        for launch in change.launches:
            if launch.is_shared:
                self._share(nodes[Output(launch, 0)])
        self.surgeon.erase_unused(nodes.values())
        return nodes

    def _launch(self, step: NewLaunch, nodes: dict[Any, Node], last: Node | None) -> dict[Any, Node]:
        anchor = step.origins[0]
        inputs, destinations = (
            tuple(nodes.get(x, x) for x in handles)
            for handles in (step.candidate.inputs, step.candidate.destinations)
        )
        candidate: Any = replace(step.candidate, inputs=inputs, destinations=destinations)
        candidate = for_any_row_count(candidate) if self.options.batch_invariant else candidate
        spec = self.spec(anchor, candidate)
        outputs = self.surgeon.launch(anchor, candidate, spec, last)
        [node] = outputs[0].all_input_nodes
        node.meta[INDUCTORS_US] = step.inductors_us
        self._adopt(node, step.origins)
        self._launches[node] = PlannedLaunch(
            candidate, spec, self._origins[node], step.priced_as or candidate.region
        )
        return {Output(step, position): output for position, output in enumerate(outputs)}

    def _call(self, step: NewCall, nodes: dict[Any, Node], last: Node | None) -> dict[Any, Node]:
        after = last or step.like.prev

        def lowered(value: Any) -> Any:
            if isinstance(value, torch.SymInt):
                return self.surgeon.size(value, after, step.like.all_input_nodes)
            return nodes[value] if isinstance(value, Output | NewCall) else value

        args, kwargs = map_aggregate((step.args, dict(step.kwargs)), lowered)
        return {step: self.insert(after, step.like, step.target, *args, **kwargs)}

    def insert(self, after: Node, like: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """A call of ATen, which later decisions may take."""
        node = self.surgeon.call(after, target, *args, like=like, **kwargs)
        self._adopt(node, [like])
        return node

    def _adopt(self, node: Node, origins: Sequence[Node]) -> None:
        self.added.append(node)
        self.fusion.adopt(node, origins[0])
        self._origins[node] = frozenset().union(*(self._origins[each] for each in origins))

    def _share(self, output: Node) -> None:
        """Matmuls are taken from last to first, so the newer of two equal launches can serve both."""
        [node] = output.all_input_nodes
        key = self._launches[node].candidate.region, self._launches[node].candidate.inputs
        known = self._shared.get(key)
        if known and known.users and self.fusion.together(node, known.all_input_nodes[0]):
            self.surgeon.replace([known], [output])
        self._shared[key] = output

    def spec(self, anchor: Node, candidate: Candidate[Any]) -> Spec:
        if not candidate.inputs:
            raise Unsupported("it reads no tensor")
        if (spec := self.pricing(anchor).spec(candidate)).region in self._lessons.failed:
            raise Unsupported(self._lessons.failed[spec.region])
        return spec

    # Our launches

    @property
    def launches(self) -> dict[Node, PlannedLaunch]:
        return {node: self._launches[node] for node in self.graph.nodes if node in self._launches}

    def us_of(self, nodes: Iterable[Node]) -> float:
        """The predicted time of those that still run: our launches, the library's products, and sums."""
        total = 0.0
        for node in (x for x in nodes if not x._erased):
            if launch := self._launches.get(node):
                total += self.pricing(node).plan(launch.candidate, may_split=False).predicted_us
            elif op_name(node) in MATMUL_OPS or is_reduction(node):
                total += cost_of_node(node, self.pricing(node).target).us
        return total

    @property
    def has_changes(self) -> bool:
        """Whether the graph holds a launch, or a node that does part of another's work."""
        return any(x in self._origins and x not in self.scratch.originals for x in self.graph.nodes)

    def is_doubted(self, matmul: Node) -> bool:
        return not self._origins[matmul].isdisjoint(self._lessons.doubted)

    def disappointments(self) -> set[Node]:
        """The original graph's matmuls that a neighbour counted on, and that have stayed with Inductor."""
        return {each for node, _ in self.hopes if node in self.declined for each in self._origins[node]}

    def is_our_matmul(self, node: Node) -> bool:
        return node in self._launches and self._launches[node].spec.region.is_matmul

    def is_our_reduction(self, node: Node) -> bool:
        region = self._launches[node].spec.region if node in self._launches else None
        return region is not None and region.whole_rows and not region.merges_products

    def candidate_of(self, launch: Node) -> Candidate[Node]:
        """With its inputs as they are now."""
        candidate = self._launches[launch].candidate
        return replace(candidate, inputs=tuple(launch.args[1][: len(candidate.inputs)]))  # type: ignore[index,arg-type]
