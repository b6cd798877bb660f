"""Split K where a matmul's tiles are too few to fill the chip, as in decoding.

This comes after every fusion, so that the second stage does all that follows the product.
"""

import contextlib
from typing import cast

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.plan.decision import decide
from inductor_ext.plan.joint.heads import RECOMPUTED
from inductor_ext.plan.proposal import Change, Output, Proposal, against_ours
from inductor_ext.plan.workspace import INDUCTORS_US, Workspace
from inductor_ext.transforms.compose import with_its_reader
from inductor_ext.transforms.splitting import Pieces
from schedules.margins import Margin
from schedules.planning import PIECE_GRANULE


def split_products(workspace: Workspace) -> None:
    for node, launch in () if workspace.options.batch_invariant else workspace.launches.items():
        # A head that both passes compute is added up in one order, so that they round it alike.
        if not workspace.is_our_matmul(node) or any(RECOMPUTED in x.meta for x in launch.origins):
            continue
        candidate, change, pricing = workspace.candidate_of(node), Change(), workspace.pricing(node)
        if (plan := pricing.plan(candidate)).splits > 1:
            axis = next(iter(candidate.region.dots.values())).axis
            pieces = Pieces.covering(candidate.region.extents[axis], plan.splits, PIECE_GRANULE)
            details = {"inductors_us": node.meta[INDUCTORS_US], "priced_as": launch.priced_as}
            change.replace_launch(node, change.split(candidate, axis, pieces, [node], **details))
            whole = pricing.plan(candidate, may_split=False)
            price = against_ours(plan.predicted_us, whole.predicted_us, Margin(plan.share / whole.share))
            with contextlib.suppress(Unsupported):
                nodes = decide(workspace, Proposal(change, price))
                _join_a_reduction(workspace, nodes[Output(change.launches[-1], 0)].args[0])  # type: ignore[arg-type]


def _join_a_reduction(workspace: Workspace, second: Node) -> None:
    """Do a second stage's work in a reduction that reads its rows, such as the next norm."""
    pricing, merging = workspace.pricing(second), workspace.candidate_of(second)
    for result in second.users:
        for reader in filter(workspace.is_our_reduction, result.users):
            rows, change = workspace.candidate_of(reader), Change()
            others = (each for each in rows.inputs if each is not result and each.op != "placeholder")
            if not (workspace.fusion.together(second, reader) and all(each < second for each in others)):
                continue
            with contextlib.suppress(Unsupported):
                joined = with_its_reader(merging, cast(int, result.args[1]), result, rows)
                outputs = change.launch(joined, [second, reader])
                change.replace_launch(reader, outputs[len(merging.region.outputs) :])
                change.replace_launch(second, outputs)
                times_us = (pricing.plan(each).predicted_us for each in (joined, merging, rows))
                joined_us, *apart_us = (us - pricing.overlap_us(us) for us in times_us)
                decide(workspace, Proposal(change, against_ours(joined_us, sum(apart_us))))
                return
