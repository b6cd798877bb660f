"""Put a kernel's text together: its header, its imports, its helpers and itself."""

from inductor_ext.emit import gluon, narrow
from inductor_ext.emit.source import Parameter, Source
from inductor_ext.emit.writer import Writer, indented
from inductor_ext.ir.program import Program, Type
from inductor_ext.region.printer import print_space, print_tensors
from inductor_ext.region.region import Region
from inductor_ext.transforms.rewrites import may_approximate, may_contract


def emit(name: str, program: Program, region: Region, schedule: object, converts_float8: bool) -> Source:
    """In Gluon if the program has a layout of its own, and otherwise in Triton."""
    writer = (gluon.GluonWriter if program.layout else Writer)(
        program, may_approximate(region), converts_float8
    )
    arguments = program.body.arguments
    body = indented(writer.block(program.body))
    functions = [f"def {helper}{text}" for text, helper in writer.helpers.items()]
    functions.append("\n".join([f"def {name}({', '.join(value.name for value in arguments)}):", *body]))
    code = "".join(f"\n\n@{writer.decorator}\n{function}\n" for function in functions)
    header = (f"# {line}" for line in (print_space(region), f"schedule: {schedule}", *print_tensors(region)))
    promises = [(tensor.aligned, tensor.in_place) for tensor in region.tensors] + [(False, False)] * len(
        arguments
    )
    parameters = tuple(
        Parameter(value.name, _signature(value.type, converts_float8), *promise, value.type.shape)
        for value, promise in zip(arguments, promises, strict=False)
    )
    return Source(
        name,
        "\n".join([*header, *writer.preamble(code), code]),
        "gluon" if program.layout else "triton",
        parameters,
        program.grid,
        program.warps,
        program.stages,
        may_contract(region),
        program.most_programs,
        program.counts,
        program.descriptors,
        program.first_blocks,
        any(op.opcode == "await_predecessor" for op in program.body.ops),
    )


def _signature(type: Type, converts_float8: bool) -> str:
    if type.dtype in narrow.FLOAT8_NAMES:
        return "*" * type.pointer + (narrow.FLOAT8_NAMES[type.dtype][1] if converts_float8 else "u8")
    short = type.dtype.name.replace("bool", "u1").replace("bfloat", "bf").replace("float", "fp")
    return "*" * type.pointer + short.replace("uint", "u").replace("int", "i")
