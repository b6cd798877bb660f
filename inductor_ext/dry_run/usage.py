"""Count a call's launches, and follow its memory."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from inductor_ext.plan.calls import Cost, cost_of
from inductor_ext.region.op import Spec
from schedules.target import Target

_LAUNCH_NOTHING = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("_local_scalar_dense", "_unsafe_view", "set_", "resize_", "resize_storage_bytes_", "wait_tensor"),
}


class OurLaunch(NamedTuple):
    spec: Spec
    sizes: tuple[int, ...]
    precedes_ours: bool = False


class _Block:
    """An allocation. It is freed when the last storage that holds it goes."""


class Usage:
    """For one way of running a call. Its inputs were allocated before, and are not counted."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.costs: list[Cost] = []
        self.ours: list[OurLaunch] = []
        self.peak_bytes = self._live_bytes = 0
        self._blocks: weakref.WeakKeyDictionary[Any, _Block] = weakref.WeakKeyDictionary()

    def allocate(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        self._blocks[storage] = block = _Block()
        self._change(storage.nbytes())
        weakref.finalize(block, self._change, -storage.nbytes())
        return tensor

    def _change(self, size_bytes: int) -> None:
        self._live_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def strike(self, cost: Cost) -> None:
        """Take out the launch most like one that is in the graph only because of this backend."""
        self.costs.remove(min(self.costs, key=lambda each: abs(each.us - cost.us)))

    def share(self, tensor: Tensor, stand_in: Tensor) -> Tensor:
        """Let another tensor keep a tensor's allocation alive."""
        if block := self._blocks.get(tensor.untyped_storage()):
            self._blocks[stand_in.untyped_storage()] = block
        return stand_in

    def note_call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Cost | None:
        """Note an op's new tensors, and its launch if it makes one."""
        if op.is_view:
            return None
        results = _strided(result)
        given = {id(tensor.untyped_storage()) for tensor in _strided((args, kwargs))}
        fresh = {id(each.untyped_storage()): each for each in results}
        for tensor in (tensor for storage, tensor in fresh.items() if storage not in given):
            self.allocate(tensor)
        only_views = given.issuperset(fresh) and not op._schema.is_mutable
        if only_views or op.overloadpacket.__name__ in _LAUNCH_NOTHING or torch.Tag.inplace_view in op.tags:
            return None
        self.costs.append(cost_of(op, args, kwargs, result, self.target))
        return self.costs[-1]


def _strided(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.layout == torch.strided]
