"""Give attention whose mask lies in memory the span of keys that each row sees, so that it skips the rest.

    softmax(z + bias)  ->  softmax(where(first <= key < stop, z + bias, -inf))

One reduction finds each row's first and last key, and serves all the heads and layers that read the mask.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from inductor_ext.fx.attention import FUSED_OPS
from inductor_ext.fx.nodes import arguments, element_count, fake, is_tensor, op_name, tensor_inputs
from inductor_ext.fx.pointwise import FILLS
from inductor_ext.fx.reductions import operand_of, reduced_dims
from inductor_ext.fx.views import view_source
from inductor_ext.plan.growth.chains import GrownChain
from inductor_ext.plan.growth.fusion import MOST_NODES
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.candidate import hint
from inductor_ext.region.reach import reachable

aten, prims = torch.ops.aten, torch.ops.prims
_FEWEST_KEYS = 1024
"""With fewer, the launch that finds the spans costs more than skipping can save."""
_NEGLIGIBLE = -(2.0**100)
"""Beside a key whose bias is above this, one whose bias is not has a weight of exactly zero."""
_CUDNNS_FILL = -65504.0
"""What torch 2.11 writes for False on its way to cuDNN."""


class _Mask(NamedTuple):
    source: Node
    """A bias, or the test of a `where`."""
    fills: tuple[float, float] | None = None
    """For a test: the bias where it is true, and where it is false."""
    negligible: float = _NEGLIGIBLE


class Spans:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._spans = workspace, dict[_Mask, list[tuple[Node, Node]]]()

    def add_to(self, grown: GrownChain) -> bool:
        """Returns whether the graph has changed."""
        chain, fusion = grown.chain, self._workspace.fusion
        masked, mask = _of_a_fused_op(chain.inner) if chain.is_fused else _of_scores(grown)
        if not (masked and mask and fake(mask.source).ndim):
            return False
        if _may_be_masked_already(grown, masked):
            # That could leave a row no key of its span, and then the keys behind a finite fill would count.
            mask = mask._replace(negligible=-math.inf)
            if mask.fills and -math.inf not in mask.fills:
                return False
        keys, scores = fake(mask.source).shape[-1], fake(chain.outer).shape[:-1].numel()
        is_by_keys = not chain.side and grown.sizes(keys) == grown.sizes.shape(chain.operands[-1])[-2]
        is_shared = 2 * element_count(mask.source) <= hint(scores) * hint(keys)
        behind = reachable([mask.source], lambda x: tensor_inputs(x) if fusion.computable(x) else ())
        leaves = (
            x for x in itertools.islice(behind, MOST_NODES) if is_tensor(x) and not fusion.computable(x)
        )
        is_in_memory = any(grown.sizes(keys) in grown.sizes.shape(leaf) for leaf in leaves)
        is_opaque = is_in_memory or mask.negligible == _CUDNNS_FILL
        if not (is_by_keys and hint(keys) >= _FEWEST_KEYS and is_shared and is_opaque):
            return False
        call = functools.partial(self._workspace.insert, masked, chain.outer)
        count, device = self._workspace.surgeon.size(keys, masked, [mask.source]), fake(masked).device
        key = call(
            prims.iota.default, count, start=0, step=1, dtype=torch.int32, device=device, requires_grad=False
        )
        if mask not in self._spans:
            self._spans[mask] = _spans(
                mask, count, functools.partial(self._workspace.insert, mask.source, chain.outer)
            )
        from_the_end, stop = (
            call(aten.where.self, call(aten.gt.Scalar, seen, 0), seen, present)
            for seen, present in self._spans[mask]
        )
        has_begun = call(
            aten.ge.Tensor, call(aten.sub.Tensor, key, count), call(aten.neg.default, from_the_end)
        )
        inside = call(aten.logical_and.default, has_begun, call(aten.lt.Tensor, key, stop))
        absent = call(aten.full.default, [], -math.inf, dtype=fake(masked).dtype, device=device)
        readers = [chain.inner] if chain.is_fused else list(masked.users)
        bounded = call(aten.where.self, inside, masked, absent)
        for reader in readers:
            reader.replace_input_with(masked, bounded)
        return True


def _spans(mask: _Mask, count: Any, call: Callable[..., Node]) -> list[tuple[Node, Node]]:
    """Each row's first key, counted from the end, and its stop. So zeros, as beyond the last row, are empty.

    Each is given among the keys that count, and among those above -inf, for a row in which none counts.
    """
    bias, device = mask.source, fake(mask.source).device
    if mask.fills:
        fills = (call(aten.full.default, [], x, dtype=torch.float32, device=device) for x in mask.fills)
        bias = call(aten.where.self, bias, *fills)
    bias = call(prims.convert_element_type.default, bias, torch.float32)
    key = call(
        prims.iota.default, count, start=0, step=1, dtype=torch.int32, device=device, requires_grad=False
    )
    zero = call(aten.full.default, [], 0, dtype=torch.int32, device=device)
    is_negligible, is_absent = (
        call(aten.le.Scalar, bias, mask.negligible),
        call(aten.eq.Scalar, bias, -math.inf),
    )

    def furthest(distance: Node, is_excluded: Node) -> Node:
        return call(aten.amax.default, call(aten.where.self, is_excluded, zero, distance), [-1], True)

    distances = call(aten.add.Tensor, call(aten.neg.default, key), count), call(aten.add.Tensor, key, 1)
    return [(furthest(each, is_negligible), furthest(each, is_absent)) for each in distances]


def _of_a_fused_op(node: Node) -> tuple[Node | None, _Mask | None]:
    name = FUSED_OPS[op_name(node)].bias
    if not (bias := name and arguments(node)[name]) or not fake(bias).is_floating_point():
        return None, None
    mask = _as_a_mask(bias)
    is_cudnns = "cudnn" in op_name(node) and mask.fills == (0, _CUDNNS_FILL)
    return bias, mask._replace(negligible=_CUDNNS_FILL) if is_cudnns else mask


def _of_scores(grown: GrownChain) -> tuple[Node | None, _Mask | None]:
    """The mask has to be the last thing that happens to the scores, and they must not be split."""
    [maximum, *others] = grown.chain.maxima
    scores = operand_of(maximum)
    if others or reduced_dims(maximum) != [fake(scores).ndim - 1]:
        return None, None
    while op_name(scores) == "convert_element_type" and fake(scores).dtype == torch.float32:
        scores = operand_of(scores)
    is_inside = [isinstance(x, Node) and x in grown.between for x in scores.args]
    match op_name(scores), is_inside, scores.args:
        case "add", [True, False], (_, Node() as bias) if is_tensor(bias) and not scores.kwargs:
            return scores, _as_a_mask(bias)
        case "where", [False, True, False], (Node() as test, _, Node() as fill) if _is_negligible(fill):
            return scores, _Mask(_unexpanded(test), (0, _number(fill)))
        case "where", [False, False, True], (Node() as test, Node() as fill, _) if _is_negligible(fill):
            return scores, _Mask(_unexpanded(test), (_number(fill), 0))
    return None, None


def _may_be_masked_already(grown: GrownChain, masked: Node) -> bool:
    """Whether more than scales and a soft cap lie between the product and the mask."""
    if grown.chain.is_fused:
        return bool(arguments(grown.chain.inner).get("is_causal"))

    def is_a_scale(node: Node) -> bool:
        return op_name(node) in ("mul", "div") and isinstance(node.args[1], int | float)

    earlier = reachable([masked], lambda node: (x for x in node.all_input_nodes if x in grown.between))
    return not all(
        x is masked or view_source(x) or is_a_scale(x) or op_name(x) in ("convert_element_type", "tanh")
        for x in earlier
    )


def _as_a_mask(bias: Node) -> _Mask:
    """Each layer makes its own bias of a shared tensor of truths, and may pad it."""
    bias = _unexpanded(bias)
    if op_name(bias) == "slice" and op_name(padded := operand_of(bias)) == "constant_pad_nd":
        is_undone = arguments(bias)["start"] in (0, None) and arguments(bias)["step"] == 1
        is_undone &= not any(arguments(padded)["pad"][::2]) and _shape(bias) == _shape(operand_of(padded))
        bias = operand_of(padded) if is_undone else bias
    if op_name(bias) == "where" and not any(map(math.isnan, fills := tuple(map(_number, bias.args[1:])))):
        return _Mask(_unexpanded(operand_of(bias)), (fills[0], fills[1]))
    return _Mask(bias)


def _unexpanded(node: Node) -> Node:
    return _unexpanded(operand_of(node)) if op_name(node) == "expand" else node


def _shape(node: Node) -> str:
    return str(fake(node).shape)


def _number(node: Any) -> float:
    """What a constant is filled with, and NaN for anything else."""
    fill = arguments(node)[FILLS[op_name(node)]] if op_name(node) in FILLS else None
    return float(fill) if isinstance(fill, int | float) else math.nan


def _is_negligible(fill: Node) -> bool:
    return _number(fill) <= _NEGLIGIBLE
