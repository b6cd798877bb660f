"""Let each reader of a matrix of all pairs compute it again, so that it is never stored.

    o = softmax(q @ k.mT) @ v, and its gradients
      ->  o, with the rows' statistics;  the row sums of `p * dp`;  dq;  dk;  dv

That takes several launches, and pays only if all are made. So it is first tried on a copy of the graph.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_matmul, operands_of
from inductor_ext.fx.nodes import ROUNDS, fake, is_of_the_backward_pass, size_bytes
from inductor_ext.plan.decision import decide, objection
from inductor_ext.plan.graph.surgery import dependants
from inductor_ext.plan.growth.chains import Chain, GrownChain, chains_into
from inductor_ext.plan.growth.heads import SHARED, Head
from inductor_ext.plan.growth.matrices import Matrix, is_narrow, is_of_pairs
from inductor_ext.plan.proposal import Price
from inductor_ext.plan.proposals.chains import proposal_for
from inductor_ext.plan.proposals.heads import scoring
from inductor_ext.plan.proposals.pieces import take_in_pieces
from inductor_ext.plan.workspace import Workspace
from schedules import margins
from schedules.matmul import NothingFits

UNSTORED = "inductor_ext_unstored"
"""A key in a product's `meta`. The joint graph has been tried, and both passes are to follow that."""
WHY_STORED = "inductor_ext_why_stored"
_PIECES = 32
"""Twice a vocabulary's, since both gradients are about as large as a piece would then be."""


def take_unstored(workspace: Workspace) -> None:
    products = [node for node in workspace.graph.nodes if is_of_pairs(node) and workspace.is_open(node)]
    untried = [x for x in products if not {UNSTORED, WHY_STORED} & x.meta.keys()]
    mark_unstored(
        workspace, [matrix for matrix in matrices_of(untried, workspace) if len(matrix.readers) > 1]
    )
    for product in filter(workspace.is_open, products):
        if WHY_STORED in product.meta:
            workspace.missed[product] = "readers", product.meta[WHY_STORED]
        elif UNSTORED in product.meta:
            with workspace.or_missing(product, "readers"):
                _take(workspace, Matrix(product, workspace.fusion))


def matrices_of(products: Iterable[Node], workspace: Workspace) -> Iterator[Matrix]:
    seen = set[Node]()
    is_allowed = not (workspace.options.batch_invariant or workspace.fusion.rounds_every_op)
    for product in (x for x in products if is_allowed and x not in seen):
        with contextlib.suppress(Unsupported):
            matrix = Matrix(product, workspace.fusion)
            seen.update(matrix.products)
            yield matrix


def mark_unstored(workspace: Workspace, matrices: list[Matrix], across_writes: bool = False) -> None:
    """Try each on one copy of the graph, and note the outcome on its products."""
    if not matrices:
        return
    trial = workspace.for_a_trial()
    if across_writes:
        trial.fusion.set_apart(*trial.graph.nodes)
    copies = {node: copy for copy, node in trial.scratch.originals.items()}
    for matrix in matrices:
        try:
            target, start = trial.pricing(matrix.anchor).target, len(trial.added)
            _take(trial, Matrix(copies[matrix.anchor], trial.fusion))
            if not all(copies[product]._erased for product in matrix.products):
                raise Unsupported("one of its readers would still need it stored")
            margin = (
                margins.SPARES_MEMORY if size_bytes(matrix.anchor) > target.chip.l2_bytes else margins.NESTED
            )
            price = Price(
                trial.us_of(trial.added[start:]), matrix.inductors_us(target), margin, "with it stored"
            )
            is_wanted = workspace.options.chunk_loss and matrix.is_a_loss
            if workspace.only_if_faster and not is_wanted and (too_slow := objection(price, target)):
                raise too_slow
        except (Unsupported, NothingFits) as reason:
            for product in matrix.products:
                product.meta[WHY_STORED] = str(reason)
        else:
            for key, nodes in ((UNSTORED, matrix.products), (ROUNDS, matrix.rounded)):
                for node in nodes:
                    node.meta[key] = True


def _take(workspace: Workspace, matrix: Matrix) -> None:
    """A softmax and its product share a launch. Any other statistic is stored, and later readers load it."""
    for node in matrix.rounded:
        node.meta[ROUNDS] = True
    take = functools.partial(decide, workspace, is_wanted=True)
    products = [reader for reader in matrix.readers if is_matmul(reader)]
    for outer in (x for x in products if is_narrow(x) and not is_of_the_backward_pass(x)):
        for chain in (x for x in chains_into(outer, workspace.fusion) if x.maxima and not outer._erased):
            with contextlib.suppress(Unsupported, NothingFits):
                take(proposal_for(workspace, GrownChain(replace(chain, is_shared=True), workspace.fusion)))
    in_pieces = not all(map(is_narrow, products))
    for reader in (x for x in matrix.readers if not x._erased):
        behind = matrix.products_behind(matrix.read_by(reader))
        if not is_matmul(reader):
            head = _head_with(reader, behind, workspace)
            take(scoring(workspace, head, _ready_with(reader, head), may_repeat=True))
        elif not in_pieces:
            side = int(operands_of(reader)[0] not in matrix.wide)
            chain = Chain(behind[0], reader, side, gates=tuple(behind[1:]), is_shared=True)
            take(proposal_for(workspace, GrownChain(chain, workspace.fusion)))
    if in_pieces:
        if not (workspace.options.chunk_loss or isinstance(fake(matrix.anchor).shape[-1], int)):
            raise Unsupported("its gradients are wide, and only chunk_loss cuts a dynamic size into pieces")
        head = Head([x for x in matrix.products if not x._erased], workspace.fusion)
        if head.obstacles or head.statistics:
            raise Unsupported("not all of its gradients can be put together from pieces")
        take_in_pieces(workspace, head, _PIECES)


def _head_with(statistic: Node, products: list[Node], workspace: Workspace) -> Head:
    """Its rows are the products' rows or their columns, whichever the statistic runs along."""
    for transposed in (False, True):
        if statistic in (head := Head(products, workspace.fusion, SHARED, transposed)).members:
            return head
    raise Unsupported(f"{statistic.target} runs along neither its rows nor its columns")


def _ready_with(statistic: Node, head: Head) -> set[Node]:
    """The narrow members of the same pass that wait for no reader outside the head."""
    late = dependants([*head.obstacles, *head.gradients], before=max(head.members).next)
    if not is_of_the_backward_pass(statistic):
        backward = [*filter(is_of_the_backward_pass, head.members)]
        late |= dependants(backward, before=max(head.members).next).union(backward)
    return head.members - head.wide - late
