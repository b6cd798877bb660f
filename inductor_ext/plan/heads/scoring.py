"""Reduce a head's rows in its own epilogue, so that it is never stored.

z = x @ w; logsumexp(z) - z[label]  ->  the states of each group of columns; merge them for each row
"""

import contextlib
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import operand_dtype, operands_of
from inductor_ext.fx.nodes import is_tensor, size_bytes
from inductor_ext.fx.placement import BATCH, K, M, N, Placements
from inductor_ext.fx.products import Operand, Product
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.fx.scores import ScoreTranslator
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import final_readers
from inductor_ext.plan.baseline import inductors_us
from inductor_ext.plan.heads.flat import Flat
from inductor_ext.plan.heads.head import Head
from inductor_ext.plan.matmuls.choices import NOISE_SHARE
from inductor_ext.plan.pricing import Pricing
from inductor_ext.plan.surgery import dependants
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.index import ONE, Space, symbol
from inductor_ext.transforms.online import in_fewest_passes, with_linear_sums
from inductor_ext.transforms.rewrites import canonical
from inductor_ext.transforms.splitting import Pieces, TwoStages, in_two_stages, takes_one_pass
from schedules.matmul import NothingFits
from schedules.planning import Plan, Unfused, worth_taking

_GROUPS = (256, 128)
"""How many columns one state covers. Wide groups leave fewer states; narrow ones allow smaller tiles."""
_MOST_LOSS_FOR_MEMORY = 1.1
"""A product that outgrows L2 is likely the call's largest tensor. Sparing it is worth this factor in time."""


@dataclass(frozen=True)
class _Way:
    stages: TwoStages
    first: Plan
    us: float


def score(head: Head, workspace: Workspace, flat: Flat) -> None:
    """Raises `Unsupported` if that cannot be done, or would not pay."""
    flat.in_one_region, derived = True, head.derived()
    inside = {*head.members, *head.readers, *derived}
    frames = {x: frame for x, frame in derived.items() if is_tensor(x) and not inside.issuperset(x.users)}
    outputs = {node: flat.narrow(node, frame.cuts) for node, frame in frames.items()}
    for total in (node for node in head.readers if node not in derived):
        frames[total], outputs[total] = head.frame_read_by(total), flat.by_rows(total)
    if not outputs:
        raise Unsupported("nothing reads its rows' statistics")

    products = [x for x in flat.products if inside.issuperset(set(final_readers(x.users)) - {*flat.nodes})]
    distinct = list(dict.fromkeys(outputs.values()))
    candidate = _candidate(head, workspace, flat, products, distinct)
    if not dependants([head.root], before=max(candidate.inputs).next).isdisjoint(candidate.inputs):
        raise Unsupported("its rows' statistics need something else that comes from it")
    pricing = workspace.pricing(head.root)
    ways = list(_ways(candidate, pricing))
    if not ways:
        raise Unsupported("no tile holds a group of its columns")
    best = next(way for way in ways if way.us <= (1 + NOISE_SHARE) * min(each.us for each in ways))
    theirs_us = inductors_us(products, Unfused(1, sum(map(size_bytes, products))), pricing.target)
    if workspace.only_if_faster and not (
        workspace.options.chunk_loss or _pays(best, theirs_us, head, pricing)
    ):
        raise Unsupported(f"predicted {best.us:.1f} us, against {theirs_us:.1f} us with its result stored")

    origins = [head.root, *products, *filter(is_reduction, head.readers)]
    first = candidate.with_region(best.stages.first)
    states = workspace.launch(origins, first, best.first.main_loop, theirs_us)
    results = dict(
        zip(
            distinct,
            workspace.launch(origins, candidate.with_region(best.stages.second, *states)),
            strict=True,
        )
    )
    workspace.surgeon.replace(
        list(outputs), [flat.result(results[outputs[x]], x, frames[x]) for x in outputs]
    )


def _candidate(
    head: Head, workspace: Workspace, flat: Flat, products: Collection[Node], outputs: Collection[Node]
) -> Candidate[Node]:
    """One region, whose loop along the columns holds the product's loop."""
    sizes, fusion = Sizes(), workspace.fusion
    *batch, m, n = sizes.shape(head.root)
    if len(set(map(operand_dtype, products))) > 1:
        raise Unsupported("the products differ in dtype")
    described = {}
    for number, node in enumerate(products):
        a, b = (Operand(x, *fusion.views_behind(node, x)) for x in operands_of(node))
        described[node] = Product(a, b, symbol(f"{K}{number or ''}"))
    depths = {product.depth: sizes.shape(product.a.node)[-1] for product in described.values()}
    space = Space({BATCH: batch[0] if batch else ONE, M: m, N: n} | depths)
    if 0 in space.extents.values():
        raise Unsupported("the product is empty, or has nothing to sum")
    point = space.index[not batch : 3]
    inside = {
        x for x in flat.nodes if fusion.computable(x) or is_reduction(x) or x.target is operator.getitem
    }
    bases = [operand.base for product in described.values() for operand in (product.a, product.b)]
    inside |= fusion.producers(head.root, {*inside, *products}, None, [*bases, *flat.products])
    placements = Placements(space, dict.fromkeys(products, (point, ())))
    translator = ScoreTranslator(
        space, sizes, placements, described, inside - {*bases}, fusion.rounds_every_op, {}
    )
    for node in outputs:
        translator.store_for_each_row(node)
    written = translator.candidate("matmul")
    region = with_linear_sums(in_fewest_passes(canonical(written.region)), N)
    if not takes_one_pass(region, N):
        raise Unsupported("one statistic of its rows needs another in every column")
    return written.with_region(region)


def _ways(candidate: Candidate[Node], pricing: Pricing) -> Iterator[_Way]:
    for group in _GROUPS:
        with contextlib.suppress(Unsupported, NothingFits):
            stages = in_two_stages(candidate.region, N, Pieces.in_groups(candidate.region.extents[N], group))
            stand_ins = candidate.inputs[:1] * len(stages.first.outputs)
            first = pricing.plan(candidate.with_region(stages.first), may_split=False)
            second = pricing.plan(candidate.with_region(stages.second, *stand_ins))
            yield _Way(stages, first, first.predicted_us + second.predicted_us)


def _pays(way: _Way, theirs_us: float, head: Head, pricing: Pricing) -> bool:
    if size_bytes(head.root) > pricing.target.chip.l2_bytes:
        return way.us <= _MOST_LOSS_FOR_MEMORY * theirs_us
    return worth_taking(Plan(way.us, bound=way.first.bound), theirs_us, True, pricing.target)
