"""The overloads of torch's ops that regions understand.

Overloads of one op may compute different things: flash attention's `quantized` has three scales,
`view.dtype` reinterprets bits, and `prims.div` truncates where `aten.div` does not. So the tables of ops are
keyed by a name that only these overloads have.
"""

import functools

from torch._ops import OpOverload

_KINDS_OF_OPERAND = {"default", "Tensor", "Scalar", "self"}
"""An overload that is named by these alone, as `pow.Tensor_Scalar` is, differs only in what is a number."""
_OTHER_OVERLOADS = {
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), ("dtype",)),
    **dict.fromkeys(("any", "all", "squeeze"), ("dim", "dims")),
    **dict.fromkeys(("max", "min", "mean"), ("dim",)),
    **dict.fromkeys(("var", "var_mean"), ("correction",)),
    **dict.fromkeys(("select", "unbind", "sym_size", "sym_stride"), ("int",)),
    "div": ("Tensor_mode", "Scalar_mode"),
    "empty": ("memory_format",),
    "prod": ("dim_int",),
    "scatter": ("src", "value"),
    "sum": ("dim_IntList",),
}
_PRIMS = {
    *("convert_element_type", "fma", "iota", "rev", "prepare_softmax_online"),
    *("inductor_random", "inductor_randint", "inductor_lookup_seed", "_low_memory_max_pool_with_offsets"),
}
"""Those that Inductor's decompositions leave in a graph."""


@functools.cache
def name_of(op: OpOverload) -> str:
    """`add` for `aten.add.Tensor`, but `view.dtype` for `aten.view.dtype`, which therefore no table has."""
    name, overload = op.overloadpacket.__name__, op._overloadname
    if op.namespace == "prims":
        return name if name in _PRIMS else f"prims.{name}"
    is_plain = _KINDS_OF_OPERAND.issuperset(overload.split("_"))
    return name if is_plain or overload in _OTHER_OVERLOADS.get(name, ()) else f"{name}.{overload}"
