"""Spell a program in Triton: one line for each op."""

import collections
import math
import re
from collections.abc import Callable, Iterable, Iterator

from inductor_ext.emit.header import header
from inductor_ext.emit.source import Parameter, Source
from inductor_ext.ir.printer import print_bounds, print_expression
from inductor_ext.ir.program import Block, Op, Program, Type, Value
from inductor_ext.regions.dtypes import is_float
from inductor_ext.regions.ops import OPS
from inductor_ext.regions.region import Region

_INFIX = re.compile(r"\{0\} \S+ \{1\}")
_SMALLEST_NORMAL_FLOAT32 = 2.0**-126


def emit_triton(name: str, program: Program, region: Region, schedule: object) -> Source:
    writer = _Writer(program.body)
    body = list(writer.block(program.body))
    helpers = [
        line
        for text, helper in writer.helpers.items()
        for line in ("@triton.jit", f"def {helper}{text}", "", "")
    ]
    imports = ["import triton", "import triton.language as tl"]
    if any("libdevice." in line for line in helpers + body):
        imports.append("from triton.language.extra import libdevice")
    arguments = program.body.arguments
    definition = ["@triton.jit", f"def {name}({', '.join(value.name for value in arguments)}):"]
    lines = [*header(region, schedule), *imports, "", "", *helpers, *definition, *_indented(body)]
    aligned = [tensor.aligned for tensor in region.tensors] + [False] * region.sizes
    parameters = tuple(
        Parameter(value.name, _signature(value.type), promise)
        for value, promise in zip(arguments, aligned, strict=True)
    )
    text = "\n".join(lines) + "\n"
    return Source(name, text, parameters, program.grid, program.warps, program.stages, not region.exact)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _signature(type: Type) -> str:
    short = type.dtype.replace("bool", "u1").replace("bfloat", "bf").replace("float", "fp")
    return "*" * type.pointer + short.replace("uint", "u").replace("int", "i")


def _dtype(value: Value) -> str:
    return "tl.int1" if value.type.dtype == "bool" else f"tl.{value.type.dtype}"


class _Writer:
    def __init__(self, body: Block) -> None:
        self._uses = collections.Counter(value for op in body.ops for value in op.uses)
        self._names: dict[Value, str] = {}
        self._literals: dict[Value, str] = {}
        self._spelled_out: set[Value] = set()
        self.helpers: dict[str, str] = {}
        """The functions that reductions merge with: each one's name, by the rest of its text."""

    def _name(self, value: Value) -> str:
        self._spelled_out.add(value)
        return self._names.get(value, value.name)

    def _names_of(self, op: Op) -> list[str]:
        return [self._name(operand) for operand in op.operands]

    def block(self, block: Block) -> Iterator[str]:
        for op in block.ops:
            if op.opcode == "constant" and not op.results[0].type.shape:
                self._literals[op.results[0]] = op.attribute
            elif op.opcode == "loop":
                self._share_carried_names(op, block)
        written = [(op, list(self._statement(op))) for op in block.ops]
        for op, lines in written:
            # A constant that was written in place wherever it is used needs no line of its own.
            if (
                op.opcode != "constant"
                or op.results[0] in self._spelled_out
                or op.results[0] not in self._literals
            ):
                yield from lines

    def _share_carried_names(self, loop: Op, parent: Block) -> None:
        """Triton carries a value round a loop by assigning to one variable before it and inside it."""
        assert loop.body is not None
        local = {result for op in parent.ops if op.is_pure for result in op.results}
        for initial, argument, yielded, result in _carried(loop):
            name = initial.name if initial in local and self._uses[initial] == 1 else argument.name
            self._names[argument] = self._names[result] = name
            last_use = max((i for i, op in enumerate(loop.body.ops) if argument in set(op.uses)), default=0)
            if (
                argument not in loop.body.yields
                and loop.body.yields.count(yielded) == 1
                and any(yielded in op.results for op in loop.body.ops[last_use:])
            ):
                self._names.setdefault(yielded, name)

    def _statement(self, op: Op) -> Iterator[str]:
        if op.opcode == "loop":
            yield from self._loop(op)
        else:
            targets = ", ".join(self._names.get(result, result.name) for result in op.results)
            yield f"{targets} = " * bool(targets) + _EXPRESSIONS[op.opcode](self, op)

    def _loop(self, op: Op) -> Iterator[str]:
        assert op.body is not None
        carried = list(_carried(op))
        yield from self._assign([(argument, initial) for initial, argument, _, _ in carried])
        counter, stop = op.body.arguments[0], op.operands[0]
        limit = self._literals.get(stop) or self._name(stop)
        step, stages = op.attribute
        steps = (
            f"tl.range(0, {limit}, {step}, num_stages={stages})"
            if stages > 1
            else f"range(0, {limit}, {step})"
        )
        yield f"for {counter.name} in {steps}:"
        if counter.type.dtype == "int64":
            yield f"    {counter.name}_wide = tl.cast({counter.name}, tl.int64)"
            self._names[counter] = f"{counter.name}_wide"
        yield from _indented(self.block(op.body))
        yield from _indented(self._assign([(argument, yielded) for _, argument, yielded, _ in carried]))

    def _assign(self, pairs: list[tuple[Value, Value]]) -> Iterator[str]:
        names = [(self._name(target), self._name(value)) for target, value in pairs]
        if moves := [pair for pair in names if pair[0] != pair[1]]:
            yield " = ".join(", ".join(side) for side in zip(*moves, strict=True))

    def arange(self, op: Op) -> str:
        shape = op.results[0].type.shape
        subscript = ["None"] * len(shape)
        subscript[shape.index(max(shape))] = ":"
        return f"tl.arange(0, {max(shape)})[{', '.join(subscript)}]"

    def constant(self, op: Op) -> str:
        [result], literal = op.results, op.attribute
        number = f'float("{literal}")' if literal in ("inf", "-inf", "nan") else literal
        filled = f"tl.full({list(result.type.shape)}, {number}, {_dtype(result)})"
        return f"{filled} * -1.0" if literal == "-0.0" else filled  # tl.full drops the sign of zero.

    def apply(self, op: Op) -> str:
        spelling = OPS[op.attribute].spelling(op.operands[-1].type.dtype)
        assert spelling is not None
        plain = [self._plain_literal(operand) for operand in op.operands]
        if not _INFIX.fullmatch(spelling) or all(plain):
            return spelling.format(*self._names_of(op))
        return spelling.format(
            *(text or self._name(value) for text, value in zip(plain, op.operands, strict=True))
        )

    def _plain_literal(self, value: Value) -> str | None:
        """The literal itself, where Triton reads it as this very number beside a tile of its type."""
        literal = self._literals.get(value)
        if literal is None or value.type.dtype not in ("float32", "int32", "int64"):
            return None
        if not is_float(value.type.dtype):
            return literal
        return (
            literal
            if literal == "0.0" or _SMALLEST_NORMAL_FLOAT32 <= abs(float(literal)) < math.inf
            else None
        )

    def reduce(self, op: Op) -> str:
        assert op.body is not None
        count = len(op.operands)
        # Names that depend only on the body's structure let equal bodies share one function.
        self._names.update(
            (value, f"{'ab'[i // count]}{i % count}") for i, value in enumerate(op.body.arguments)
        )
        results = (result for inner in op.body.ops for result in inner.results)
        self._names.update((value, f"t{i}") for i, value in enumerate(results))
        lines = [*self.block(op.body), f"return {', '.join(map(self._name, op.body.yields))}"]
        text = "\n".join([f"({', '.join(map(self._name, op.body.arguments))}):", *_indented(lines)])
        label = "_".join(dict.fromkeys(result.name.split("_of")[0] for result in op.results))
        helper = self.helpers.setdefault(text, f"merge_{label}_{len(self.helpers)}")
        tiles = ", ".join(self._names_of(op))
        return f"tl.reduce({tiles if count == 1 else f'({tiles})'}, {op.attribute}, {helper}, keep_dims=True)"

    def halves(self, op: Op) -> str:
        rows, columns = op.results[0].type.shape
        return f"{self._name(op.operands[0])}.reshape({rows}, 2, {columns}).permute(0, 2, 1).split()"

    def dot(self, op: Op) -> str:
        options = {
            "float32": f', input_precision="{"tf32" if op.attribute else "ieee"}"',
            "int8": ", out_dtype=tl.int32",
        }
        return f"tl.dot({', '.join(self._names_of(op))}{options.get(op.operands[0].type.dtype, '')})"

    def offset(self, op: Op) -> str:
        names = self._names_of(op)
        elements = print_expression(op.attribute, names)
        return f"{names[0]} + " + (elements if op.attribute.is_Atom else f"({elements})")

    def load(self, op: Op) -> str:
        return f"tl.load({', '.join(self._names_of(op))}{', other=0' * (len(op.operands) > 1)})"


def _carried(loop: Op) -> Iterator[tuple[Value, Value, Value, Value]]:
    """For each carried value: its initial value, its name in the body, its next value, and its final one."""
    assert loop.body is not None
    return zip(loop.operands[1:], loop.body.arguments[1:], loop.body.yields, loop.results, strict=True)


_EXPRESSIONS: dict[str, Callable[[_Writer, Op], str]] = {
    "program_id": lambda writer, op: "tl.program_id(0)",
    "arange": _Writer.arange,
    "constant": _Writer.constant,
    "index": lambda writer, op: print_expression(op.attribute, writer._names_of(op)),
    "inside": lambda writer, op: print_bounds(op.attribute, writer._names_of(op)),
    "offset": _Writer.offset,
    "cast": lambda writer, op: f"{writer._name(op.operands[0])}.to({_dtype(op.results[0])})",
    "broadcast": lambda writer, op: (
        f"tl.broadcast_to({writer._name(op.operands[0])}, {list(op.results[0].type.shape)})"
    ),
    "apply": _Writer.apply,
    "reshape": lambda writer, op: (
        f"tl.reshape({writer._name(op.operands[0])}, {list(op.results[0].type.shape)})"
    ),
    "reduce": _Writer.reduce,
    "assert": lambda writer, op: f"tl.device_assert({writer._name(op.operands[0])}, {op.attribute!r})",
    "halves": _Writer.halves,
    "dot": _Writer.dot,
    "load": _Writer.load,
    "store": lambda writer, op: f"tl.store({', '.join(writer._names_of(op))})",
}
