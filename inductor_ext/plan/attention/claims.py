"""Decide between our attention and Inductor's, and split the keys where the rows are too few."""

from dataclasses import dataclass, replace

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.attention import Attention
from inductor_ext.fx.nodes import fake
from inductor_ext.fx.placement import BATCH, KEY, M
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.plan.attention.search import fused_attention, is_fused_attention, written_attentions
from inductor_ext.plan.attention.site import AttentionSite
from inductor_ext.plan.baseline import inductors_us
from inductor_ext.plan.calls import step_of_node
from inductor_ext.plan.pricing import MANY_ROWS, MOST_LOSS_AT_MANY_ROWS, Pricing, has_static_rows
from inductor_ext.plan.workspace import Decision, Leave, Workspace
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.region import Region
from inductor_ext.transforms.splitting import Pieces, in_two_stages
from schedules import attention as library
from schedules import attention_tiles
from schedules.attention_tiles import FusedAttention
from schedules.matmul import NothingFits
from schedules.target import Target

_WINNING_SHARE = 0.9
"""Of Inductor's predicted time. Ours rests on guesses, so it has to win clearly."""
_MANY_GROUPS = 1024


def take_attention(workspace: Workspace) -> None:
    for node in list(workspace.graph.nodes):
        if is_fused_attention(node):
            workspace.decide_each([node], lambda workspace, x: _decide(workspace, fused_attention(x)))
        elif not (node._erased or node in workspace.declined):
            _take_written(workspace, written_attentions(node, workspace.fusion))


def _take_written(workspace: Workspace, readings: list[Attention]) -> None:
    """If it is not taken, its products and its softmax are left for the later passes."""
    for attention in readings:
        with workspace.attempt():
            try:
                if workspace.fusion.rounds_every_op and not workspace.options.batch_invariant:
                    raise Unsupported("emulate_precision_casts keeps its probabilities' rounding in place")
                decision = _decide(workspace, attention)
                if isinstance(decision, Leave):
                    raise Unsupported(decision.reason)
                decision.apply(workspace)
                workspace.missed.pop(attention.result, None)
                return
            except (Unsupported, NothingFits) as reason:
                workspace.missed[attention.result] = "attention", str(reason)


def _decide(workspace: Workspace, attention: Attention) -> Decision:
    site = AttentionSite(attention, workspace.fusion).with_shared_heads()
    pricing, candidate = workspace.pricing(attention.first), site.candidate
    target, problem = pricing.target, pricing.problem(candidate)
    may_split = has_static_rows(candidate) and not workspace.options.batch_invariant
    pieces, ours_us = attention_tiles.plan(problem, target, may_split)
    if attention.is_fused:
        theirs_us = step_of_node(attention.first, target).us + site.unfused().us(target)
    else:
        theirs_us = inductors_us([attention.first, attention.result], site.unfused(), target)
    if not workspace.only_if_faster:
        return Take(site, pieces, theirs_us)
    if ours_us > _WINNING_SHARE * theirs_us:
        reason = f"predicted {ours_us:.1f} us, against {theirs_us:.1f} us with the library"
        return Leave(
            [attention.first], reason + ", which is too close" * (ours_us < theirs_us), (ours_us, theirs_us)
        )
    if attention.is_fused and fake(attention.result).element_size() > 2:
        return Leave([attention.first], "no recording says how fast torch's own attention is in float32")
    if attention.is_fused and _loses_when_large(candidate.region, problem, target):
        return Leave([attention.first], "its sizes are dynamic, and large ones are faster in the library")
    return Take(site, pieces, theirs_us)


def _loses_when_large(region: Region, problem: FusedAttention, target: Target) -> bool:
    """The library is credited with skipping as many keys as we do."""
    axes = {"groups": BATCH, "rows": M, "keys": KEY}
    grown = {
        name: max(getattr(problem, name), _MANY_GROUPS if axis == BATCH else MANY_ROWS)
        for name, axis in axes.items()
        if not region.extents[axis].is_Integer
    }
    if not grown:
        return False
    large = replace(problem, visited_share=1, **grown)  # type: ignore[arg-type]
    ours_us = attention_tiles.plan(large, target, may_split=region.extents[M].is_Integer)[1]
    return ours_us > MOST_LOSS_AT_MANY_ROWS * _unmasked_library_us(large, target)


def _unmasked_library_us(problem: FusedAttention, target: Target) -> float:
    return library.library_us(
        library.Attention(problem.groups, problem.rows, problem.keys, 1, 1, problem.width), target
    )


def beats_the_fused_op(candidate: Candidate[Node], pricing: Pricing) -> bool:
    """For attention with no mask, which Inductor could hand to torch's kernel."""
    problem, target = pricing.problem(candidate), pricing.target
    _, ours_us = attention_tiles.plan(problem, target, has_static_rows(candidate))
    wins = ours_us <= _WINNING_SHARE * _unmasked_library_us(problem, target)
    return wins and not _loses_when_large(candidate.region, problem, target)


@dataclass(frozen=True)
class Take:
    site: AttentionSite
    pieces: int
    inductors_us: float

    def apply(self, workspace: Workspace) -> None:
        site, attention, candidate = self.site, self.site.attention, self.site.candidate
        origins = [attention.result, attention.first, *filter(is_reduction, site.between)]
        origins = [attention.first] if attention.is_fused else origins
        if self.pieces == 1:
            results = workspace.launch(origins, candidate, inductors_us=self.inductors_us)
        else:
            pieces = Pieces.covering(candidate.region.extents[KEY], self.pieces, attention_tiles.KEY_GRANULE)
            stages = in_two_stages(candidate.region, KEY, pieces)
            first = candidate.with_region(stages.first)
            partials = workspace.launch(origins, first, inductors_us=self.inductors_us)
            results = workspace.launch(origins, candidate.with_region(stages.second, *partials))
        workspace.surgeon.replace(site.outputs, results)
