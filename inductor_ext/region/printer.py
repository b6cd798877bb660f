"""A region as text, for the docs, tests and error messages."""

from collections.abc import Iterable

from inductor_ext.region.index import Mask
from inductor_ext.region.notation import spell
from inductor_ext.region.region import Region, Tensor
from inductor_ext.region.values import (
    Apply,
    Cast,
    Constant,
    Dot,
    Group,
    Inside,
    Load,
    Position,
    Reduce,
    Store,
    Subscript,
    Swap,
    Value,
)


def print_space(region: Region) -> str:
    axes = (f"{axis.symbol} < {spell(axis.extent)}" for axis in region.axes if axis.extent != 1)
    return f"{region.kind} over {', '.join(axes) or 'one element'}"


def print_tensors(region: Region) -> list[str]:
    def describe(tensor: Tensor) -> str:
        shape, strides = (", ".join(map(spell, sizes)) for sizes in (tensor.shape, tensor.strides))
        notes = ", 16-byte aligned" * tensor.aligned + ", written in place" * tensor.in_place
        layout = "" if region.invariant else f"[{shape}], strides [{strides}]"
        return f"{tensor.dtype}{layout}{notes}"

    return [
        *(f"in{position}: {describe(tensor)}" for position, tensor in enumerate(region.inputs)),
        *(f"out{position}: {describe(tensor)}" for position, tensor in enumerate(region.outputs)),
    ]


def print_region(region: Region) -> str:
    lines = [print_space(region), *print_tensors(region)]
    for position, value in enumerate(region.values):
        axes = ", ".join(axis.name for axis in region.extents if axis in region.spans[position])
        lines.append(f"%{position}: {value.dtype}[{axes}] = {print_value(value)}")
    return "\n".join([*lines, *map(print_value, region.stores)])


def print_value(value: Value | Store) -> str:
    match value:
        case Load():
            return f"in{value.input}[{spell(value.address)}]{_under(value.mask)}"
        case Store():
            return f"out{value.output}[{spell(value.address)}] = %{value.value}{_under(value.mask)}"
        case Constant():
            return value.literal
        case Position():
            return spell(value.index)
        case Inside():
            return f"True{_under(value.mask)}"
        case Cast():
            return f"cast({names(value.args)})"
        case Apply():
            return f"{value.op}({names(value.args)})"
        case Swap():
            return f"{names(value.args)} at {value.axis} ^ {value.distance}"
        case Group():
            return f"the row's group along {value.axis}, between {names(value.args)}, as {value.name}"
        case Subscript():
            clamped = ", clamped," * value.clamped
            return f"%{value.args[0]}{clamped} as {value.name} < {spell(value.extent)}{_under(value.mask)}"
        case Dot():
            linked = {"added to": value.addend, "rescaled by": value.peak}
            notes = "".join(f", {how} %{other}" for how, other in linked.items() if other is not None)
            notes += (
                ", in the epilogue" * value.thin + ", promoted" * value.promoted + ", split" * value.split
            )
            notes += f", scaled by {names(value.scales)}" * bool(value.scales)
            return f"dot(%{value.left}, %{value.right}) along {value.axis}{_under(value.mask)}{notes}"
        case Reduce():
            call = f"{value.combiner}({names(value.elements)})" + f".{value.field}" * (value.field > 0)
            groups = f" in groups of {value.group}" if value.group else ""
            return f"{call} along {value.axis}{groups}{_under(value.mask)}"


def names(positions: Iterable[int]) -> str:
    return ", ".join(f"%{position}" for position in positions)


def _under(mask: Mask) -> str:
    conditions = " and ".join(f"{spell(each.index)} < {spell(each.extent)}" for each in mask)
    return f" if {conditions}" if mask else ""
