"""Spell a block of ops, one line for each, in what Triton and Gluon have in common."""

import collections
import math
import re
from collections.abc import Iterable, Iterator

from inductor_ext.emit import assembly
from inductor_ext.ir.printer import print_bounds, print_expression
from inductor_ext.ir.program import Block, Op, Program, Value
from inductor_ext.regions.dtypes import is_float
from inductor_ext.regions.ops import FUNCTIONS, OPS

_INFIX = re.compile(r"\{0\} \S+ \{1\}")
_SMALLEST_NORMAL_FLOAT32 = 2.0**-126


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def dtype_of(value: Value) -> str:
    return "tl.int1" if value.type.dtype == "bool" else f"tl.{value.type.dtype}"


class Writer:
    """Each opcode is spelled by the method of its name, which gives an expression or some whole lines."""

    def __init__(self, program: Program, approximates: bool) -> None:
        self._approximates, self._traps, body = approximates, program.uses_wgmma, program.body
        self._uses = collections.Counter(value for op in body.ops for value in op.uses)
        self._names: dict[Value, str] = {}
        self._literals: dict[Value, str] = {}
        self._spelled_out: set[Value] = set()
        self.helpers: dict[str, str] = {}
        """The functions that the kernel calls: each one's name, by the rest of its text."""

    def name(self, value: Value) -> str:
        self._spelled_out.add(value)
        return self._names.get(value, value.name)

    def literal_or_name(self, value: Value) -> str:
        return self._literals.get(value) or self.name(value)

    def targets(self, op: Op) -> str:
        return ", ".join(self._names.get(result, result.name) for result in op.results)

    def helper(self, name: str, parameters: Iterable[str], lines: Iterable[str]) -> str:
        """Equal functions are defined once."""
        text = "\n".join([f"({', '.join(parameters)}):", *indented(lines)])
        taken = name in self.helpers.values()
        return self.helpers.setdefault(text, f"{name}_{len(self.helpers)}" if taken else name)

    def names_of(self, op: Op) -> list[str]:
        return [self.name(operand) for operand in op.operands]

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
        local.update(parent.arguments[1:] if parent.yields else ())
        for initial, argument, yielded, result in _carried(loop):
            reusable = initial in local and self._uses[initial] == 1
            name = self._names.get(initial, initial.name) if reusable else argument.name
            self._names[argument] = self._names[result] = name
            last_use = max((i for i, op in enumerate(loop.body.ops) if argument in set(op.uses)), default=0)
            if (
                argument not in loop.body.yields
                and loop.body.yields.count(yielded) == 1
                and any(yielded in op.results for op in loop.body.ops[last_use:])
            ):
                self._names.setdefault(yielded, name)

    def _statement(self, op: Op) -> Iterator[str]:
        spelled = getattr(self, "assertion" if op.opcode == "assert" else op.opcode)(op)
        if isinstance(spelled, str):
            yield f"{self.targets(op)} = " * bool(op.results) + spelled
        else:
            yield from spelled

    def barrier(self, op: Op) -> Iterator[str]:
        """Its results are its operands under other names, so they need no variables."""
        self._names.update((result, self.name(x)) for result, x in zip(op.results, op.operands, strict=False))
        yield self.synchronise(op)

    def synchronise(self, op: Op) -> str:
        return "tl.debug_barrier()"

    def loop(self, op: Op) -> Iterator[str]:
        assert op.body is not None
        carried = list(_carried(op))
        yield from self._assign([(argument, initial) for initial, argument, _, _ in carried])
        counter, stop = op.body.arguments[0], op.operands[0]
        # Triton gives the counter the type of its bound, and reads a literal below 2^32 as 32 bits.
        limit = self.name(stop) if counter.type.dtype == "int64" else self.literal_or_name(stop)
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
        yield from indented(self.block(op.body))
        yield from indented(self._assign([(argument, yielded) for _, argument, yielded, _ in carried]))

    def _assign(self, pairs: list[tuple[Value, Value]]) -> Iterator[str]:
        names = [(self.name(target), self.name(value)) for target, value in pairs]
        if moves := [pair for pair in names if pair[0] != pair[1]]:
            yield " = ".join(", ".join(side) for side in zip(*moves, strict=True))

    def program_id(self, op: Op) -> str:
        return "tl.program_id(0)"

    def index(self, op: Op) -> str:
        return print_expression(op.attribute, self.names_of(op))

    def inside(self, op: Op) -> str:
        return print_bounds(op.attribute, self.names_of(op))

    def cast(self, op: Op) -> str:
        return f"{self.name(op.operands[0])}.to({dtype_of(op.results[0])})"

    def broadcast(self, op: Op) -> str:
        return f"tl.broadcast_to({self.name(op.operands[0])}, {list(op.results[0].type.shape)})"

    def reshape(self, op: Op) -> str:
        return f"tl.reshape({self.name(op.operands[0])}, {list(op.results[0].type.shape)})"

    def squeeze(self, op: Op) -> str:
        return f"tl.sum({self.name(op.operands[0])}, {len(op.results[0].type.shape)})"

    def assertion(self, op: Op) -> str:
        holds = self.name(op.operands[0])
        if self._traps:
            return f"{_inline(assembly.TRAP_IF_ZERO, f'{holds}.to(tl.int32)', 'tl.int32')}  # {op.attribute}"
        return f"tl.device_assert({holds}, {op.attribute!r})"

    def store(self, op: Op) -> str:
        return f"tl.store({', '.join(self.names_of(op))})"

    def arange(self, op: Op) -> str:
        shape = op.results[0].type.shape
        subscript = ["None"] * len(shape)
        subscript[shape.index(max(shape))] = ":"
        return f"tl.arange(0, {max(shape)})[{', '.join(subscript)}]"

    def constant(self, op: Op) -> str:
        [result], literal = op.results, op.attribute
        number = f'float("{literal}")' if literal in ("inf", "-inf", "nan") else literal
        if literal == "-0.0":  # Before Triton 3.9, tl.full drops the sign of zero.
            return f"{self.full(result, '0.0')} * -1.0"
        return self.full(result, number)

    def full(self, like: Value, number: str) -> str:
        return f"tl.full({list(like.type.shape)}, {number}, {dtype_of(like)})"

    def apply(self, op: Op) -> str:
        spelling = OPS[op.attribute].spelling(op.operands[-1].type.dtype, self._approximates)
        assert spelling is not None
        for name, lines in FUNCTIONS.items():
            if f"{name}(" in spelling:
                self.helper(name, "ab", lines)
        plain = [self._plain_literal(operand) for operand in op.operands]
        if not _INFIX.fullmatch(spelling) or all(plain):
            return spelling.format(*self.names_of(op))
        return spelling.format(
            *(text or self.name(value) for text, value in zip(plain, op.operands, strict=True))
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
        lines = [*self.block(op.body), f"return {', '.join(map(self.name, op.body.yields))}"]
        label = "_".join(dict.fromkeys(result.name.split("_of")[0] for result in op.results))
        helper = self.helper(f"merge_{label}", map(self.name, op.body.arguments), lines)
        tiles = ", ".join(self.names_of(op))
        return f"tl.reduce({tiles if count == 1 else f'({tiles})'}, {op.attribute}, {helper}, keep_dims=True)"

    def halves(self, op: Op) -> str:
        rows, columns = op.results[0].type.shape
        return f"{self.name(op.operands[0])}.reshape({rows}, 2, {columns}).permute(0, 2, 1).split()"

    def swap(self, op: Op) -> Iterator[str]:
        (rows, columns), name = op.results[0].type.shape, self.targets(op)
        pairs = f"{rows}, {columns // (2 * op.attribute)}, 2, {op.attribute}"
        tile = self.name(op.operands[0])
        yield f"{name}_low, {name}_high = {tile}.reshape({pairs}).permute(0, 1, 3, 2).split()"
        yield f"{name} = tl.join({name}_high, {name}_low).permute(0, 1, 3, 2).reshape({rows}, {columns})"

    def when(self, op: Op) -> Iterator[str]:
        assert op.body is not None
        yield f"if {self.name(op.operands[0])}:"
        yield from indented(self.block(op.body))

    def dot(self, op: Op) -> str:
        options = {
            "float32": f', input_precision="{"tf32" if op.attribute else "ieee"}"',
            "int8": ", out_dtype=tl.int32",
        }
        return f"tl.dot({', '.join(self.names_of(op))}{options.get(op.operands[0].type.dtype, '')})"

    def finished(self, op: Op) -> str:
        return _inline(assembly.MOVE, self.name(op.operands[0]), dtype_of(op.results[0]))

    def offset(self, op: Op) -> str:
        names = self.names_of(op)
        elements = print_expression(op.attribute, names)
        return f"{names[0]} + " + (elements if op.attribute.is_Atom else f"({elements})")

    def load(self, op: Op) -> str:
        return f"tl.load({', '.join(self.names_of(op))}{', other=0' * (len(op.operands) > 1)})"


def _inline(code: assembly.Assembly, operand: str, dtype: str) -> str:
    arguments = f'"{code.text}", "{code.constraints}", [{operand}], {dtype}'
    return f"tl.inline_asm_elementwise({arguments}, is_pure={code.is_pure}, pack=1)"


def _carried(loop: Op) -> Iterator[tuple[Value, Value, Value, Value]]:
    """For each carried value: its initial value, its name in the body, its next value, and its final one."""
    assert loop.body is not None
    return zip(loop.operands[1:], loop.body.arguments[1:], loop.body.yields, loop.results, strict=True)
