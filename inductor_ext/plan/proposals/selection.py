"""Find the top k of each row of a product without storing the product.

The top k columns lie in the k groups of columns whose maxima are the greatest. So the product's epilogue
stores only each group's maximum, and the columns of the k best groups are then computed again:

    topk(f(x @ w))  ->  groups = topk(maximum of each group);  topk(f(x @ w[:, the columns of those groups]))
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import matmul_op, operands_of
from inductor_ext.fx.nodes import arguments, element_count, fake, is_float, is_tensor, op_name, size_bytes
from inductor_ext.fx.placement import N
from inductor_ext.fx.pointwise import is_pointwise
from inductor_ext.fx.reductions import operand_of
from inductor_ext.plan.baseline import inductors_us
from inductor_ext.plan.growth.heads import Head
from inductor_ext.plan.proposal import Change, NewCall, Output, Price, Proposal, Result
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.candidate import hint
from inductor_ext.transforms.splitting import extremes_of_groups
from schedules import margins
from schedules.matmul import NothingFits
from schedules.planning import Unfused
from schedules.units import SECTOR_BYTES

aten, prims = torch.ops.aten, torch.ops.prims
_GROUPS = (128, 64, 32, 16)
"""Wide groups leave fewer maxima to store; narrow ones leave fewer columns to compute again."""
_RESHAPES = ("reshape", "view", "_unsafe_view")
_CONTINUOUS = (
    *("add", "sub", "mul", "neg", "abs", "relu", "clamp", "clamp_min", "clamp_max", "minimum", "maximum"),
    *("exp", "sigmoid", "tanh", "erf", "where", "clone", "convert_element_type", *_RESHAPES),
)
_LAUNCHES_AFTER = 4
"""Choosing the groups, computing their columns, choosing among those, and looking up their indices."""


def is_only_selected_from(head: Head) -> bool:
    return [op_name(x) for x in head.obstacles] == ["topk"] and not (head.statistics or head.gradients)


def selection(workspace: Workspace, head: Head) -> Proposal:
    [topk], pricing = head.obstacles, workspace.pricing(head.anchor)
    _check(head, topk, workspace)
    scores, k = operand_of(topk), _k(topk)
    candidate, width = head.candidate_for([scores]), fake(scores).shape[-1]
    between = Unfused(1, size_bytes(head.anchor) + size_bytes(scores))
    between = between if any(map(is_pointwise, head.members)) else Unfused()
    # The library's top-k is priced as one read of its input, which is the least that it can take.
    theirs_us = inductors_us([head.anchor], between + Unfused(1, size_bytes(scores)), pricing.target)

    def ways() -> Iterator[tuple[Change, int, float]]:
        for group in (each for each in _GROUPS if hint(width) // each > hint(k)):
            with contextlib.suppress(Unsupported, NothingFits):
                region = extremes_of_groups(candidate.region, N, group, arguments(topk)["largest"])
                change = Change()
                change.launch(candidate.with_region(region), [head.anchor], inductors_us=theirs_us)
                moved_bytes = size_bytes(scores) // group + _gathered_bytes(head.anchor, hint(k) * group)
                after_us = Unfused(_LAUNCHES_AFTER, moved_bytes).us(pricing.target)
                yield change, group, pricing.us(change) + after_us

    found = list(ways())
    least_us = min((us for *_, us in found), default=0)
    for change, group, ours_us in found:
        if ours_us <= margins.FEWER_LAUNCHES.share * least_us and guard_or_false(width // group > k):
            _choose(change, head, topk, *_best_columns(change, topk, group))
            margin = pricing.margin_for_not_storing(size_bytes(head.anchor), change)
            return Proposal(change, Price(ours_us, theirs_us, margin, "with its result stored"))
    raise Unsupported(f"its rows are too short for a top {hint(k)} by groups")


def _k(topk: Node) -> int | torch.SymInt:
    return cast(int, map_arg(arguments(topk)["k"], fake))


def _check(head: Head, topk: Node, workspace: Workspace) -> None:
    named, shape = arguments(topk), head.sizes.shape(head.anchor)

    def keeps_each_element_in_place(node: Node) -> bool:
        is_known = node is head.anchor or is_pointwise(node) or op_name(node) in _RESHAPES
        has_the_columns = is_known and head.sizes.shape(node)[-1] == shape[-1]
        return has_the_columns and head.sizes(fake(node).numel()) == head.sizes(fake(head.anchor).numel())

    if not (guard_or_false(_k(topk) > 0) and is_float(operand_of(topk))):
        raise Unsupported("k may be zero, or the scores are not floats")
    if named["dim"] not in (-1, fake(operand_of(topk)).ndim - 1):
        raise Unsupported("it selects along the rows")
    if not all(map(keeps_each_element_in_place, head.members)):
        raise Unsupported("more than one product and pointwise work make its scores")
    if not all(_is_continuous(node, head) for node in head.members - {head.anchor}):
        raise Unsupported("its scores may jump where the product changes by a rounding")
    if any(arguments(head.anchor).get(factor, 1) != 1 for factor in ("alpha", "beta")):
        raise Unsupported("the product has an alpha or a beta")
    if workspace.fusion.rounds_every_op or not workspace.fusion.together(head.anchor, topk):
        raise Unsupported("emulate_precision_casts, or a write to memory, forbids computing the scores twice")


def _is_continuous(node: Node, head: Head) -> bool:
    """In the product, which is added up twice. Otherwise a group could win by a score that it then loses."""
    match op_name(node), node.args:
        case "div", (_, divisor):
            return divisor not in head.members and not node.kwargs.get("rounding_mode")
        case "sqrt", (Node() as square,):
            return op_name(square) == "relu" or (op_name(square) == "clamp_min" and square.args[1:] == (0,))
    return is_float(node) and op_name(node) in _CONTINUOUS


def _gathered_bytes(product: Node, columns: int) -> int:
    """To compute this many columns of each row again. Along a stride, each element may cost a sector."""
    b = fake(operands_of(product)[1])
    rows = element_count(product) // hint(b.shape[-1])
    item_bytes = b.element_size() if hint(b.stride(-2)) == 1 else SECTOR_BYTES
    return rows * columns * hint(b.shape[-2]) * item_bytes


def _best_columns(change: Change, topk: Node, group: int) -> tuple[NewCall, int | torch.SymInt]:
    """Each row's k best whole groups and the few columns after its last group, and how many that makes."""
    call, named, scores = functools.partial(change.call, topk), arguments(topk), fake(operand_of(topk))
    (*rows, width), [launch], k = scores.shape, change.launches, _k(topk)
    whole, extremes = width // group, Output(launch, 0)
    rank = len(launch.candidate.region.outputs[0].shape)
    by_row = call(aten.permute.default, call(aten.slice.Tensor, extremes, 0, 0, whole), [*range(1, rank), 0])
    best = call(
        aten.topk.default, call(aten.reshape.default, by_row, [*rows, whole]), k, -1, named["largest"]
    )
    integers = {"dtype": torch.int64, "device": scores.device}
    last = call(aten.full.default, [*rows, 1], whole, **integers)
    groups = call(aten.cat.default, [call(operator.getitem, best, 1), last], -1)
    count = k * group + width - whole * group
    place = call(prims.iota.default, count, start=0, step=1, requires_grad=False, **integers)
    slot = call(
        aten.expand.default, call(aten.div.Tensor_mode, place, group, rounding_mode="floor"), [*rows, count]
    )
    start = call(aten.mul.Tensor, call(aten.gather.default, groups, -1, slot), group)
    return call(aten.add.Tensor, start, call(aten.remainder.Scalar, place, group)), count


def _choose(change: Change, head: Head, topk: Node, columns: NewCall, count: int | torch.SymInt) -> None:
    call = functools.partial(change.call, topk)
    best = call(
        aten.topk.default,
        _Again(change, head, columns, count).at(operand_of(topk)),
        *topk.args[1:],
        **topk.kwargs,
    )
    values, places = (call(operator.getitem, best, field) for field in range(2))
    results = values, call(aten.gather.default, columns, -1, places)
    change.replaced.update({user: results[cast(int, user.args[1])] for user in topk.users})


class _Again:
    """A head's members at some columns of each row. Inductor fuses all of this into one reduction."""

    def __init__(self, change: Change, head: Head, columns: NewCall, count: int | torch.SymInt) -> None:
        self._call = functools.partial(change.call, head.anchor)
        self._head, self._columns, self._count = head, columns, count
        self.at = functools.cache(self._at)

    def _at(self, node: Node) -> NewCall:
        if node is self._head.anchor:
            return self._product(node)
        if op_name(node) in _RESHAPES:
            return self._reshaped(self.at(operand_of(node)), node)
        inputs: dict[Node, Any] = {source: self._input(source, node) for source in node.all_input_nodes}
        args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
        return self._call(cast(Callable[..., Any], node.target), *args, **kwargs)

    def _input(self, source: Node, reader: Node) -> Result:
        if source in self._head.members:
            return self.at(source)
        if not is_tensor(source) or fake(source).ndim == 0:
            return source
        whole = self._call(aten.expand.default, source, list(fake(reader).shape))
        return self._call(aten.gather.default, whole, -1, self._reshaped(self._columns, reader))

    def _reshaped(self, result: Result, like: Node, *more: int) -> NewCall:
        return self._call(aten.reshape.default, result, [*fake(like).shape[:-1], self._count, *more])

    def _product(self, node: Node) -> NewCall:
        call, (a, b), (*rows, width) = self._call, operands_of(node), fake(node).shape
        depth, batch = fake(a).shape[-1], range(len(rows) - 1)
        every_column = call(aten.unsqueeze.default, call(aten.permute.default, b, [*batch, -1, -2]), -3)
        chosen = call(
            aten.gather.default,
            call(aten.expand.default, every_column, [*rows, width, depth]),
            -2,
            call(aten.expand.default, self._reshaped(self._columns, node, 1), [*rows, self._count, depth]),
        )
        factors = call(aten.unsqueeze.default, a, -2), chosen
        terms = call(
            aten.mul.Tensor, *(call(prims.convert_element_type.default, x, torch.float32) for x in factors)
        )
        total = call(aten.sum.dim_IntList, terms, [-1])
        if matmul_op(node).bare:
            total = call(aten.add.Tensor, total, self._input(operand_of(node), node))
        return call(prims.convert_element_type.default, total, fake(node).dtype)
