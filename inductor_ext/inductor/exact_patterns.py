"""Keep Inductor's patterns for attention from changing a result, in the compiles that have our passes.

A pattern first matches ops and ignores their constants: scales, permutations, dimensions and shapes. Torch
2.16 then traces it again at the real arguments and compares those too. Older releases skip that for the
patterns that they ship traced, so `q @ k.mT / 2 + bias` gets the scale 1/sqrt(width).
"""

import itertools
import math
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch._inductor.fx_passes.joint_graph import pass_patterns
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from inductor_ext.fx.nodes import fake, is_tensor, op_name

Check = Callable[[Any], bool]


@dataclass(frozen=True)
class _Recheck:
    inductors: Check
    exact: Check
    applies: Callable[[], bool]

    def __call__(self, match: Any) -> bool:
        if not self.applies():
            return self.inductors(match)
        # A scale that is an integer would be traced as a size, and leave a guard that cannot hold.
        match.kwargs.update(
            {name: float(value) for name, value in match.kwargs.items() if type(value) is int}
        )
        return not any(map(_is_overlooked, match.nodes)) and self.exact(match) and _keeps_its_types(match)


def recheck_attention_patterns(applies: Callable[[], bool]) -> None:
    """Inductor registers its patterns as it meets each device, so this is called for every graph."""
    for entry in itertools.chain.from_iterable(pass_patterns[0].patterns.values()):
        check: Any = entry.extra_check
        if isinstance(check, types.FunctionType) and check.__closure__:
            cells = dict(zip(check.__code__.co_freevars, check.__closure__, strict=True))
            if "search_fn" in cells and "_sfdp_" in getattr(cells["search_fn"].cell_contents, "__name__", ""):
                closure = (types.CellType(None) if x == "search_fn_pattern" else cells[x] for x in cells)
                exact = types.FunctionType(check.__code__, check.__globals__, closure=tuple(closure))
                entry.extra_check = _Recheck(check, exact, applies)


def _is_overlooked(node: Node) -> bool:
    """No release compares these keywords. A finite fill becomes -inf, which differs in a row with no key."""
    if node.kwargs.get("alpha", 1) != 1 or node.kwargs.get("rounding_mode"):
        return True
    fills = (x.args[1] for x in node.all_input_nodes if op_name(node) == "where" and op_name(x) == "full")
    return any(fill not in (0, -math.inf) for fill in fills)


def _keeps_its_types(match: Any) -> bool:
    [old, *_] = match.output_nodes()
    [new, *_] = tree_leaves(match.replacement_graph.graph.output_node().args)
    return is_tensor(new) and fake(old).dtype == fake(new).dtype
