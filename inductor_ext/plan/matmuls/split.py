"""Split K where a matmul's tiles are too few to fill the chip, as in decoding.

This comes after every fusion, so that the second stage does all that follows the product.
"""

import contextlib
from typing import cast

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.plan.workspace import INDUCTORS_US, Workspace
from inductor_ext.region.candidate import Candidate
from inductor_ext.transforms.compose import with_its_reader
from inductor_ext.transforms.splitting import Pieces, in_two_stages
from schedules.planning import PIECE_GRANULE


def split_products(workspace: Workspace) -> None:
    for node, launch in () if workspace.options.batch_invariant else workspace.launches.items():
        if workspace.kind_of(node) != "matmul":
            continue
        candidate = workspace.candidate_of(node)
        if (splits := workspace.pricing(node).plan(candidate).splits) > 1:
            axis = next(iter(candidate.region.dots.values())).axis
            pieces = Pieces.covering(candidate.region.extents[axis], splits, PIECE_GRANULE)
            stages = in_two_stages(candidate.region, axis, pieces)
            first = candidate.with_region(stages.first)
            with workspace.attempt():
                results = workspace.launch([node], first, None, node.meta[INDUCTORS_US], launch.priced_as)
                # What the loop along K stores comes last among a matmul's outputs.
                early, partials = dict(zip(stages.early, results, strict=False)), results[len(stages.early) :]
                if stored := [user for user in node.users if user.args[1] in early]:
                    workspace.surgeon.replace(stored, [early[cast(int, user.args[1])] for user in stored])
                _finish(workspace, node, candidate.with_region(stages.second, *partials))


def _finish(workspace: Workspace, matmul: Node, second: Candidate[Node]) -> None:
    """Launch the second stage, together with any reduction that reads its rows, such as the next norm."""
    pricing, results = workspace.pricing(matmul), {user: cast(int, user.args[1]) for user in matmul.users}
    for result, output in results.items():
        for reader in (user for user in result.users if workspace.kind_of(user) == "reduction"):
            rows = workspace.candidate_of(reader)
            others = (each for each in rows.inputs if each is not result and each.op != "placeholder")
            if not (workspace.fusion.together(matmul, reader) and all(each < matmul for each in others)):
                continue
            with contextlib.suppress(Unsupported):
                joined = with_its_reader(second, output, result, rows)
                if pricing.plan(joined).predicted_us < sum(
                    pricing.plan(x).predicted_us for x in (second, rows)
                ):
                    outputs = workspace.launch([matmul, reader], joined)
                    workspace.swap(reader, outputs[len(second.region.outputs) :])
                    workspace.swap(matmul, outputs)
                    return
    workspace.swap(matmul, workspace.launch([matmul], second))
