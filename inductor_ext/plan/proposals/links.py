"""Take the small pointwise kernels that would break a chain of our launches, such as a rotary table's."""

import collections
import contextlib

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import element_count, fake, is_tensor, op_name, size_bytes
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import final_readers
from inductor_ext.plan.baseline import forced_into_memory, inductor_would_inline
from inductor_ext.plan.decision import decide
from inductor_ext.plan.growth.grower import Grower
from inductor_ext.plan.growth.neighbours import space_of
from inductor_ext.plan.growth.tiles import ELEMENTWISE
from inductor_ext.plan.proposal import Change, Price, Proposal
from inductor_ext.plan.proposals.reductions import candidate_of
from inductor_ext.plan.workspace import Workspace
from schedules import margins

_MOST_BYTES = 1 << 20
"""Beyond this a kernel's time is more than its launch, and Inductor's is as good as ours."""


def take_links(workspace: Workspace) -> None:
    """Those that only our launches read. Tensors of one shape that go to one launch share a kernel."""
    launches, fusion = workspace.launches, workspace.fusion
    for launch in list(launches)[1:] if workspace.only_if_faster else ():
        by_shape = collections.defaultdict(list)
        for node in dict.fromkeys(fusion.views_behind(launch, x)[0] for x in launch.all_input_nodes):
            is_small = is_tensor(node) and fake(node).ndim and size_bytes(node) <= _MOST_BYTES
            if is_small and fusion.joins(launch, node) and launches.keys() >= {*final_readers(node.users)}:
                by_shape[str(fake(node).shape)].append(node)
        for nodes in by_shape.values():
            with contextlib.suppress(Unsupported):
                decide(workspace, _proposal(workspace, sorted(nodes)))


def _proposal(workspace: Workspace, nodes: list[Node]) -> Proposal:
    anchor, sizes, change, pricing = nodes[-1], Sizes(), Change(), workspace.pricing(nodes[-1])
    space, index = space_of(anchor, [fake(anchor).ndim - 1], sizes)
    grown = Grower(anchor, space, sizes, workspace.fusion, ELEMENTWISE)
    grown.members.update(nodes)
    grown.placed.update(dict.fromkeys(nodes, (index, ())))
    producers = workspace.fusion.producers(anchor, nodes, None, repeats=lambda node: op_name(node) == "cat")
    candidate = grown.without_a_cycle(candidate_of(grown, producers))
    if forced_into_memory(candidate.inputs) or any(map(workspace.fusion.computable, candidate.inputs)):
        raise Unsupported("Inductor would launch a kernel for its inputs all the same")
    # Inductor computes pointwise ops of one input and one size in one kernel.
    sources = (workspace.fusion.views_behind(anchor, each)[0] for each in candidate.inputs)
    others = {x for source in sources for x in final_readers(source.users)}.difference(nodes, producers)
    if any(element_count(x) == element_count(anchor) and inductor_would_inline(x) for x in others):
        raise Unsupported("it shares a kernel of Inductor's")
    change.replace(grown.outputs(producers), change.launch(candidate, [anchor]))
    us = pricing.us(change)
    if not (overlap_us := pricing.overlap_us(us)):
        raise Unsupported("launches do not overlap")
    return Proposal(change, Price(us - overlap_us, us, margins.LEVEL))
