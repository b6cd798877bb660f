"""One attempt at planning a graph: the scratch copy that the passes edit, and what they have decided."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

import torch
from torch.fx import Graph, Node, map_arg

from inductor_ext.errors import Unsupported
from inductor_ext.fx.attention import FUSED_OPS
from inductor_ext.fx.matmuls import MATMUL_OPS
from inductor_ext.fx.nodes import fake, is_tensor, module_path, op_name, source_line
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.fx.translator import ASSEMBLING
from inductor_ext.options import Options
from inductor_ext.plan.calls import step_of_node
from inductor_ext.plan.declined import Declined, operands_described
from inductor_ext.plan.fusion import Fusion
from inductor_ext.plan.pricing import Pricing
from inductor_ext.plan.scratch import Scratch
from inductor_ext.plan.surgery import Surgeon
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.op import Spec
from inductor_ext.region.region import Region
from inductor_ext.transforms.invariance import for_any_row_count
from schedules.matmul import NothingFits
from schedules.planning import Unfused
from schedules.target import Target

INDUCTORS_US = "inductor_ext_inductors_us"
"""The key, in a launch's `meta`, of the predicted time of what it replaces."""
NOT_FUSED = "inductor_ext_not_fused"
"""The key of the neighbours that a reader might expect in it, each with the reason why it is not."""

_MOVE_ELEMENTS = ("index", "index_put", "scatter", "scatter_add")

TargetOf = Callable[[torch.device], Target]
"""The target to plan for on a device. Raises `Unsupported` where there is none."""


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
    skipped: set[Node] = field(default_factory=set)
    """The original graph's matmuls and reductions whose kernels the option `skip` names."""


class Decision(Protocol):
    """What is to become of a matmul or a reduction. Making one changes nothing."""

    def apply(self, workspace: "Workspace") -> None: ...


@dataclass(frozen=True)
class Leave:
    """The decision to leave some nodes to Inductor."""

    nodes: Sequence[Node]
    reason: str
    times_us: tuple[float, ...] = ()

    def apply(self, workspace: "Workspace") -> None:
        for node in self.nodes:
            ours_us, inductors_us = self.times_us or (None, None)
            declined = Declined(
                str(node.target), self.reason, source_line(node), ours_us, inductors_us, module_path(node)
            )
            with contextlib.suppress(Unsupported):  # Without a target there is no time.
                step = step_of_node(node, workspace.pricing(node).target)
                declined = replace(declined, predicted_us=step.us)
            workspace.declined[node] = replace(declined, **operands_described(map_arg(node.args, fake)))


@dataclass(frozen=True)
class Launch:
    candidate: Candidate[Node]
    spec: Spec
    origins: frozenset[Node]
    """The original graph's matmuls and reductions that it stands for."""
    priced_as: Region
    """The region whose price decided for it, before its operands were padded or its K was split."""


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
        self._skipped = [copy for copy, node in self.scratch.originals.items() if node in lessons.skipped]
        self.fusion = Fusion(self.graph, rounds_every_op, self._skipped, self.only_if_faster)
        self.surgeon = Surgeon(self.graph, self._is_pure)
        self.declined: dict[Node, Declined] = {}
        self.missed: dict[Node, tuple[str, str]] = {}
        """For a product that was not taken as part of something larger: what that is, and the reason."""
        self.wanted: set[Node] = set()
        """These spare memory, so a matmul needs no margin, and a reduction may cost Inductor a fusion."""
        self.copies: dict[object, tuple[Node, Node]] = {}
        """For each padded copy's region and input: the matmul that last asked for it, and its result."""
        self._launches: dict[Node, Launch] = {}
        self._origins = {copy: frozenset([node]) for copy, node in self.scratch.originals.items()}
        self._fresh: list[Node] = []
        self._apart: list[tuple[frozenset[Node], Node | None, str]] = []
        Leave(self._skipped, "the option skip names its kernel").apply(self)

    def _is_pure(self, node: Node) -> bool:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        is_known = op_name(source) in (*MATMUL_OPS, *FUSED_OPS, *ASSEMBLING, *_MOVE_ELEMENTS)
        return is_known or is_reduction(source) or self.fusion.computable(node)

    def pricing(self, node: Node) -> Pricing:
        """For the device that a node runs on."""
        target = self._target_of(fake(next(filter(is_tensor, node.all_input_nodes))).device)
        return Pricing(target, self.options, self._lessons.slowdowns)

    def decide_each(self, nodes: Iterable[Node], decide: Callable[["Workspace", Node], Decision]) -> None:
        """Each decision sees the graph as the earlier ones have left it."""
        for node in nodes:
            if not (node._erased or node in self.declined):
                with self.attempt():
                    try:
                        decide(self, node).apply(self)
                    except (Unsupported, NothingFits) as reason:
                        Leave([node], str(reason)).apply(self)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A change that may turn out to be unsupported. The launches that it has made by then are dropped."""
        self._fresh = []
        with contextlib.suppress(Unsupported):
            yield
        self.surgeon.erase_unused(self._fresh)

    def spec(self, anchor: Node, candidate: Candidate[Node], strategy: str | None = None) -> Spec:
        """Under the strategy that was priced. If none is named, under the preferred one."""
        pricing = self.pricing(anchor)
        if (region := pricing.as_run(candidate.region)) in self._lessons.failed:
            raise Unsupported(self._lessons.failed[region])
        if not candidate.inputs:
            raise Unsupported("it reads no tensor")
        strategy = strategy or pricing.strategy(candidate).name
        chip, calibration = pricing.target.chip, pricing.target.calibration
        return Spec(region, chip, candidate.hints, self.options, strategy, calibration=calibration)

    def launch(
        self,
        origins: Sequence[Node],
        candidate: Candidate[Node],
        strategy: str | None = None,
        inductors_us: float | None = None,
        priced_as: Region | None = None,
    ) -> list[Node]:
        """Put a launch where the first of the nodes that it stands for is, and return its outputs."""
        anchor = origins[0]
        if self.options.batch_invariant:
            candidate = for_any_row_count(candidate)
        spec = self.spec(anchor, candidate, strategy)
        outputs = self.surgeon.launch(anchor, candidate, spec)
        [node] = outputs[0].all_input_nodes
        node.meta[INDUCTORS_US] = inductors_us
        self.fusion.adopt(node, anchor)
        self._origins[node] = frozenset().union(*(self._origins[each] for each in origins))
        self._launches[node] = Launch(candidate, spec, self._origins[node], priced_as or candidate.region)
        self._fresh += outputs
        return outputs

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
        last = {origin: node for node, launch in self.launches.items() for origin in launch.origins}
        for origins, neighbour, text in self._apart:
            launches = [last[origin] for origin in origins if origin in last]
            if launches and not (neighbour and neighbour._erased):
                meta = max(launches).meta
                meta[NOT_FUSED] = tuple(dict.fromkeys((*meta.get(NOT_FUSED, ()), text)))

    def swap(self, launch: Node, results: Sequence[Node]) -> None:
        """Let whatever reads a launch's outputs read these instead."""
        if old := list(launch.users):
            self.surgeon.replace(old, [results[cast(int, each.args[1])] for each in old])

    def call(self, after: Node, like: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """A new node that does part of another's work, and that later decisions may take."""
        node = self.surgeon.call(after, target, *args, like=like, **kwargs)
        self.fusion.adopt(node, like)
        self._origins[node] = self._origins[like]
        return node

    @property
    def launches(self) -> dict[Node, Launch]:
        return {node: self._launches[node] for node in self.graph.nodes if node in self._launches}

    @property
    def has_changes(self) -> bool:
        """Whether the graph holds a launch, or a node that does part of another's work."""
        return any(x in self._origins and x not in self.scratch.originals for x in self.graph.nodes)

    def kind_of(self, node: Node) -> str | None:
        """If it is one of our launches."""
        return self._launches[node].spec.region.kind if node in self._launches else None

    def candidate_of(self, launch: Node) -> Candidate[Node]:
        """With its inputs as they are now."""
        candidate = self._launches[launch].candidate
        return replace(candidate, inputs=tuple(launch.args[1][: len(candidate.inputs)]))  # type: ignore[index,arg-type]
