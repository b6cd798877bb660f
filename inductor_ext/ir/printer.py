"""The IR as text, for tests and error messages."""

from sympy import Expr

from inductor_ext.ir.program import Block, Bound, Op, placeholder
from inductor_ext.region.index import symbol
from inductor_ext.region.notation import spell


def print_expression(expr: Expr, names: list[str]) -> str:
    return spell(expr.xreplace({placeholder(position): symbol(name) for position, name in enumerate(names)}))


def print_bounds(bounds: tuple[Bound, ...], names: list[str]) -> str:
    texts = [
        print_expression(bound.index, names)
        + (" >= 0" if bound.limit is None else f" < {print_expression(bound.limit, names)}")
        for bound in bounds
    ]
    return texts[0] if len(texts) == 1 else " & ".join(f"({text})" for text in texts)


def print_op(op: Op) -> str:
    names = [operand.name for operand in op.operands]
    if op.opcode == "inside":
        arguments = [print_bounds(op.attribute, names)]
    elif op.opcode in ("index", "offset"):
        arguments = [*names[: op.opcode == "offset"], print_expression(op.attribute, names)]
    else:
        arguments = names + [str(op.attribute)] * (op.attribute is not None)
    results = ", ".join(f"{result.name}: {result.type}" for result in op.results)
    return f"{results} = " * bool(results) + f"{op.opcode}({', '.join(arguments)})"


def print_block(block: Block, indent: str = "") -> str:
    lines = [f"{indent}({', '.join(f'{value.name}: {value.type}' for value in block.arguments)})"]
    for op in block.ops:
        lines.append(indent + print_op(op))
        if op.body:
            lines.append(print_block(op.body, indent + "  "))
    if block.yields:
        lines.append(f"{indent}yield {', '.join(value.name for value in block.yields)}")
    return "\n".join(lines)
