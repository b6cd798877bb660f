"""The comment that tells a reader what a kernel is for."""

from inductor_ext.regions.notation import spell
from inductor_ext.regions.region import Region, Tensor


def header(region: Region, schedule: object) -> list[str]:
    space = ", ".join(f"{axis.symbol} < {spell(axis.extent)}" for axis in region.axes if axis.extent != 1)
    return [
        f"# {region.kind} over {space or 'one element'}",
        f"# schedule: {schedule}",
        *(f"# in{position}: {_describe(x, region)}" for position, x in enumerate(region.inputs)),
        *(f"# out{position}: {_describe(x, region)}" for position, x in enumerate(region.outputs)),
    ]


def _describe(tensor: Tensor, region: Region) -> str:
    shape, strides = (", ".join(map(spell, sizes)) for sizes in (tensor.shape, tensor.strides))
    notes = ", 16-byte aligned" * tensor.aligned + ", written in place" * tensor.in_place
    layout = "" if region.invariant else f"[{shape}], strides [{strides}]"
    return f"{tensor.dtype}{layout}{notes}"
