"""Propose nested products, attention among them, and split their loop where the rows are too few."""

import functools
from dataclasses import replace

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.attention import is_fused_attention, result_of
from inductor_ext.fx.matmuls import MATMUL_OPS, is_matmul, is_plain_product, operands_of
from inductor_ext.fx.nodes import fake, op_name, size_bytes
from inductor_ext.fx.placement import BATCH, KEY, M
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.fx.views import final_readers, view_source
from inductor_ext.plan.adjacency import Adjacency
from inductor_ext.plan.baseline import inductors_us
from inductor_ext.plan.calls import cost_of_node
from inductor_ext.plan.decision import decide, objection
from inductor_ext.plan.growth.chains import Chain, GrownChain, chains_into
from inductor_ext.plan.growth.fusion import Fusion
from inductor_ext.plan.growth.operands import thin_among
from inductor_ext.plan.growth.weights import unpacking_of
from inductor_ext.plan.pricing import MANY_ROWS, Pricing, has_static_rows
from inductor_ext.plan.proposal import Change, Price, Proposal
from inductor_ext.plan.proposals.choices import Chooser
from inductor_ext.plan.proposals.spans import Spans
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.candidate import Candidate, hint
from inductor_ext.transforms.nest import nest_of
from inductor_ext.transforms.splitting import Pieces
from schedules import margins, nested
from schedules.matmul import NothingFits
from schedules.nested import Nested
from schedules.vendor import attention

_MANY_BATCHES = 1024


def take_attention(workspace: Workspace) -> None:
    """If one that is written out is not taken, its products and its softmax are left for the later passes."""
    keeps_roundings = workspace.fusion.rounds_every_op and not workspace.options.batch_invariant
    spans = Spans(workspace)
    for node in filter(workspace.is_open, list(workspace.graph.nodes)):
        if is_fused_attention(node):
            with workspace.or_leaving(node):
                grown = GrownChain(Chain(node, result_of(node)), workspace.fusion)
                proposal = proposal_for(workspace, grown)
                is_unpriced = fake(result_of(node)).element_size() > 2 and workspace.only_if_faster
                if is_unpriced and not objection(proposal.price, workspace.pricing(node).target):
                    raise Unsupported("no recording says how fast torch's own attention is in float32")
                _take_attention(workspace, grown, proposal, spans)
        for chain in chains_into(node, workspace.fusion):
            if chain.maxima and not node._erased:
                with workspace.or_missing(node, "attention"):
                    if keeps_roundings:
                        raise Unsupported("emulate_precision_casts keeps its probabilities' rounding")
                    grown = GrownChain(chain, workspace.fusion)
                    _take_attention(workspace, grown, proposal_for(workspace, grown), spans)


def _take_attention(workspace: Workspace, grown: GrownChain, proposal: Proposal, spans: Spans) -> None:
    """What a mask in memory lets it skip is not known, so it has to win without that."""
    is_refused = workspace.only_if_faster and objection(
        proposal.price, workspace.pricing(grown.anchor).target
    )
    if not is_refused and spans.add_to(grown):
        proposal = replace(
            proposal_for(workspace, GrownChain(grown.chain, workspace.fusion)), price=proposal.price
        )
    decide(workspace, proposal)


def take_chains(workspace: Workspace) -> None:
    """Those with no softmax. Each product could also be a launch of ours, so a chain has to beat that too.

    A thin product stays out, since a deeper one may take it into its epilogue.
    """
    products = [] if workspace.options.batch_invariant else [*filter(is_plain_product, workspace.graph.nodes)]
    thin = thin_among(node for node in workspace.graph.nodes if op_name(node) in MATMUL_OPS)
    narrow = (
        x for x in products if min(map(hint, fake(x).shape[-2:])) <= nested.WIDEST_TILE and x not in thin
    )
    chains = [chain for outer in narrow for chain in chains_into(outer, workspace.fusion) if not chain.maxima]
    # Along a residual stream, one product is part of many chains.
    unpacks = functools.cache(functools.partial(_unpacks_an_operand, workspace.fusion))
    for chain in sorted(chains, key=lambda chain: -len(chain.inners)):
        if _may_join(workspace, chain) and not any(map(unpacks, chain.products)):
            _take_chain(workspace, chain)


def _may_join(workspace: Workspace, chain: Chain) -> bool:
    """No product has siblings, with which it would share a launch, or which need what lies between."""
    products = chain.products
    if chain.width > nested.WIDEST_TILE or not all(map(workspace.is_open, [chain.outer, *chain.inners])):
        return False
    middle, _ = workspace.fusion.views_behind(chain.outer, operands_of(chain.outer)[chain.side])
    readers = [user for product in products[:-1] for user in operands_of(product)[0].users]
    readers += final_readers(middle.users)
    return not any(is_matmul(x) and x not in products for x in readers)


def _unpacks_an_operand(fusion: Fusion, product: Node) -> bool:
    """Alone, it would read a narrow weight where that lies."""
    bases = (fusion.views_behind(product, operand)[0] for operand in operands_of(product))
    unpacking = (node for base in bases for node in unpacking_of(product, base, fusion))
    return not all(view_source(node) or op_name(node) == "clone" for node in unpacking)


def _take_chain(workspace: Workspace, chain: Chain) -> None:
    try:
        grown = GrownChain(chain, workspace.fusion)
    except (Unsupported, NothingFits):
        return  # As along a residual stream, where nobody would expect one kernel.
    with workspace.or_missing(chain.outer, "chain of products"):
        proposal = proposal_for(workspace, grown)
        price, target = proposal.price, workspace.pricing(chain.outer).target
        if workspace.only_if_faster and not objection(price, target):
            choosers = (Chooser(workspace, product) for product in chain.products)
            apart_us = price.inductors_us - sum(chooser.gain_us(chooser.best()) for chooser in choosers)
            is_worth_memory = price.margin is margins.SPARES_MEMORY
            margin = price.margin if is_worth_memory else margins.LEVEL
            proposal = replace(proposal, price=Price(price.ours_us, apart_us, margin, "apart"))
        decide(workspace, proposal)


def proposal_for(workspace: Workspace, grown: GrownChain) -> Proposal:
    chain, candidate, change = grown.chain, grown.candidate(), Change()
    pricing, unfused = workspace.pricing(chain.inner), grown.unfused(candidate.inputs)
    target, problem = pricing.target, pricing.problem(candidate)
    # With no softmax, a split would be two launches again, and store more than the inner product.
    [loop] = nest_of(candidate.region)[0].loops
    may_split = len(loop.statistics) == 1 and problem.has_softmax and not grown.statistics
    may_split &= has_static_rows(candidate) and not workspace.options.batch_invariant
    count, ours_us = nested.plan(problem, target, may_split)
    if chain.is_fused:
        theirs_us, origins = cost_of_node(chain.inner, target).us + unfused.us(target), [chain.inner]
    else:
        theirs_us = inductors_us(chain.products, unfused, target)
        origins = [chain.outer, *chain.inners, *filter(is_reduction, grown.between)]
    if count == 1:
        results = change.launch(candidate, origins, inductors_us=theirs_us)
    else:
        pieces = Pieces.covering(candidate.region.extents[KEY], count, nested.KEY_GRANULE)
        results = change.split(candidate, KEY, pieces, origins, inductors_us=theirs_us)
    change.replace([*grown.outputs(), *grown.statistics], results)
    spares_memory = not chain.is_fused and max(map(size_bytes, chain.inners)) > target.chip.l2_bytes
    margin = margins.SPARES_MEMORY if spares_memory else margins.NESTED
    large = functools.partial(_price_at_large_sizes, candidate, pricing) if chain.is_fused else lambda: None
    price = Price(ours_us, theirs_us, margin, at_large_sizes=large)
    if problem.has_softmax:  # Any other chain's rival is two launches, which may be ours and overlap too.
        price = Adjacency(workspace, grown.members, candidate.inputs).priced_in(
            price, pricing.overlap_us(ours_us)
        )
    return Proposal(change, price)


def _price_at_large_sizes(candidate: Candidate[Node], pricing: Pricing) -> Price | None:
    """Only torch's fused attention gains on us with size. It is taken to skip as many keys as we do."""
    problem, extents = pricing.problem(candidate), candidate.region.extents
    large = {"batches": (BATCH, _MANY_BATCHES), "rows": (M, MANY_ROWS), "keys": (KEY, MANY_ROWS)}
    grown = {
        name: max(getattr(problem, name), count)
        for name, (axis, count) in large.items()
        if not extents[axis].is_Integer
    }
    if not grown:
        return None
    problem = replace(problem, visited_share=1, **grown)
    _, ours_us = nested.plan(problem, pricing.target, has_static_rows(candidate))
    return Price(ours_us, _unmasked_library_us(problem, pricing), margins.AT_LARGE_SIZES)


def _unmasked_library_us(problem: Nested, pricing: Pricing) -> float:
    sizes = problem.batches, problem.rows, problem.keys, 1, 1, problem.width
    return attention.library_us(attention.Attention(*sizes), pricing.target)


def price_beside_the_fused_op(candidate: Candidate[Node], pricing: Pricing) -> Price:
    """For attention with no mask, which Inductor could hand to torch's kernel."""
    problem, large = pricing.problem(candidate), functools.partial(_price_at_large_sizes, candidate, pricing)
    _, ours_us = nested.plan(problem, pricing.target, has_static_rows(candidate))
    return Price(ours_us, _unmasked_library_us(problem, pricing), margins.NESTED, at_large_sizes=large)
