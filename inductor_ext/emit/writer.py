"""Spell a block of ops, one line for each, in what Triton and Gluon have in common."""

import collections
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from inductor_ext.emit import assembly, narrow
from inductor_ext.ir.barriers import BLOCK
from inductor_ext.ir.printer import print_bounds, print_expression
from inductor_ext.ir.program import Block, Op, Program, Value
from inductor_ext.region.dtypes import BOOL, E5M2, FLOAT8S, FLOAT32, INT8, INT32, INT64
from inductor_ext.region.ops import FUNCTIONS, OPS

_INFIX = re.compile(r"\{0\} \S+ \{1\}")
_MOST_JOINED = 8
_SMALLEST_NORMAL_FLOAT32 = 2.0**-126


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Writer:
    """Each opcode is spelled by the method of its name, which gives an expression or some whole lines."""

    tl, decorator = "tl", "triton.jit"
    """The namespace of the language's functions, and what marks a function as one of its own."""

    def __init__(self, program: Program, approximates: bool, converts_float8: bool) -> None:
        self._converts_float8 = converts_float8
        self._approximates, self._traps, body = approximates, program.uses_wgmma, program.body
        self._uses = collections.Counter(value for op in body.ops for value in op.uses)
        self._made_scalar = {
            op.operands[0] for op in body.walk() if op.opcode == "reshape" and not op.results[0].type.shape
        }
        self._names: dict[Value, str] = {}
        self._literals: dict[Value, str] = {}
        self._spelled_out: set[Value] = set()
        self.helpers: dict[str, str] = {}
        """The functions that the kernel calls: each one's name, by the rest of its text."""

    def preamble(self, code: str) -> list[str]:
        """What has to stand above the functions."""
        libdevice = ["from triton.language.extra import libdevice"] * ("libdevice." in code)
        return ["import triton", "import triton.language as tl", *libdevice]

    def dtype_of(self, value: Value) -> str:
        if (dtype := value.type.dtype) in FLOAT8S:
            return f"{self.tl}.{narrow.FLOAT8_NAMES[dtype][0] if self._converts_float8 else 'uint8'}"
        return f"{self.tl}.{'int1' if dtype == BOOL else dtype}"

    def in_layout(self, tile: str) -> str:
        """A matrix that has been reshaped, as the ops around it expect it. Triton sees to that itself."""
        return tile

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
            elif op.carried:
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
        """Triton carries a value through a loop or a branch in one variable, assigned before and inside."""
        assert loop.body is not None
        local = {result for op in parent.ops if op.is_pure for result in op.results}
        local.update(parent.arguments[-len(parent.yields) :] if parent.yields else ())
        for initial, argument, yielded, result in loop.carried:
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
        return f"{self.tl}.debug_barrier()"

    def await_loads(self, op: Op) -> str:
        return self.synchronise(replace(op, attribute=BLOCK)) + "  # The output may lie in an input's memory."

    def loop(self, op: Op) -> Iterator[str]:
        assert op.body is not None
        yield from self._assign([(argument, initial) for initial, argument, _, _ in op.carried])
        counter, stop = op.body.arguments[0], op.operands[0]
        # Triton gives the counter the type of its bound, and reads a literal below 2^32 as 32 bits.
        limit = self.name(stop) if counter.type.dtype == INT64 else self.literal_or_name(stop)
        how = op.attribute
        options = f", num_stages={how.stages}" * (how.stages > 1) + ", flatten=True" * how.flatten
        yield f"for {counter.name} in {f'{self.tl}.' * bool(options)}range(0, {limit}, {how.step}{options}):"
        if counter.type.dtype == INT64:
            yield f"    {counter.name}_wide = {self.tl}.cast({counter.name}, {self.tl}.int64)"
            self._names[counter] = f"{counter.name}_wide"
        yield from self._body(op)

    def when(self, op: Op) -> Iterator[str]:
        yield from self._assign([(argument, initial) for initial, argument, _, _ in op.carried])
        yield f"if {self.name(op.operands[0])}:"
        yield from self._body(op)

    def _body(self, op: Op) -> Iterator[str]:
        assert op.body is not None
        yield from indented(self.block(op.body))
        yield from indented(self._assign([(argument, yielded) for _, argument, yielded, _ in op.carried]))

    def _assign(self, pairs: list[tuple[Value, Value]]) -> Iterator[str]:
        names = [(self.name(target), self.name(value)) for target, value in pairs]
        if moves := [pair for pair in names if pair[0] != pair[1]]:
            yield " = ".join(", ".join(side) for side in zip(*moves, strict=True))

    def program_id(self, op: Op) -> str:
        return f"{self.tl}.program_id(0)"

    def index(self, op: Op) -> str:
        return print_expression(op.attribute, self.names_of(op))

    def inside(self, op: Op) -> str:
        return print_bounds(op.attribute, self.names_of(op))

    def cast(self, op: Op) -> str:
        name, old, new = self.name(op.operands[0]), op.operands[0].type.dtype, op.results[0].type.dtype
        if new in FLOAT8S and not self._converts_float8:
            return f"{self._function(f'to_{new}', 'x', narrow.to_byte(new))}({name})"
        if old in FLOAT8S and not self._converts_float8:
            return f"{self._function(f'from_{old}', 'x', narrow.FROM_BYTE[old])}({name})"
        if new == E5M2:
            return f"{self._function(f'to_{new}', 'x', narrow.TO_E5M2)}({name})"
        return f"{name}.to({self.dtype_of(op.results[0])})"

    def _function(self, name: str, parameters: Iterable[str], lines: Iterable[str]) -> str:
        return self.helper(name, parameters, (line.format(tl=self.tl) for line in lines))

    def repeat(self, op: Op) -> Iterator[str]:
        """After a short broadcast, Triton would move the tile through shared memory an element at a time."""
        [tile], dim, name = op.operands, op.attribute, self.targets(op)
        source, shape, final = self.name(tile), list(tile.type.shape), op.results[0].type.shape
        if (times := final[dim] // shape[dim]) > _MOST_JOINED:
            shape.insert(dim + 1, times)
            expanded = f"{source}[{':, :, None' if dim else ':, None, :'}]"
            yield f"{name} = {self.tl}.broadcast_to({expanded}, {shape}).reshape{final}"
            return
        while shape[dim] < final[dim]:
            shape[dim] *= 2
            pairs = f"{self.tl}.join({source}, {source})" + ".permute(0, 2, 1)" * (dim == 0)
            yield f"{name} = {pairs}.reshape{tuple(shape)}"
            source = name

    def from_code(self, op: Op) -> str:
        return f"{self._function('from_code', 'x', narrow.FROM_CODE)}({self.name(op.operands[0])})"

    def field(self, op: Op) -> str:
        [items], [result] = op.operands, op.results
        lines = narrow.from_field(op.attribute, items.type.dtype, result.type.dtype)
        low, bits, _ = op.attribute
        return f"{self.helper(f'bits_{low}_to_{low + bits - 1}', 'x', lines)}({self.name(items)})"

    def running_sum(self, op: Op) -> str:
        return f"{self.tl}.cumsum({self.name(op.operands[0])}, 1)"

    def broadcast(self, op: Op) -> str:
        return f"{self.tl}.broadcast_to({self.name(op.operands[0])}, {list(op.results[0].type.shape)})"

    def reshape(self, op: Op) -> str:
        shape = op.results[0].type.shape
        reshaped = f"{self.tl}.reshape({self.name(op.operands[0])}, {list(shape)})"
        return self.in_layout(reshaped) if len(shape) == 2 else reshaped

    def squeeze(self, op: Op) -> str:
        return f"{self.tl}.sum({self.name(op.operands[0])}, {len(op.results[0].type.shape)})"

    def assertion(self, op: Op) -> str:
        holds, word = self.name(op.operands[0]), f"{self.tl}.int32"
        if self._traps:
            return f"{assembly.TRAP_IF_ZERO.call(self.tl, f'{holds}.to({word})', word)}  # {op.attribute}"
        return f"{self.tl}.device_assert({holds}, {op.attribute!r})"

    def store(self, op: Op) -> str:
        return f"{self.tl}.store({', '.join(self.names_of(op))})"

    def arange(self, op: Op) -> str:
        shape = op.results[0].type.shape
        subscript = ["None"] * len(shape)
        subscript[shape.index(max(shape))] = ":"
        lanes = f"{self.tl}.arange(0, {max(shape)})"
        lanes = f"{self.tl}.max_contiguous({lanes}, {op.attribute})" if op.attribute else lanes
        return f"{lanes}[{', '.join(subscript)}]"

    def constant(self, op: Op) -> str:
        [result], literal = op.results, op.attribute
        number = f'float("{literal}")' if literal in ("inf", "-inf", "nan") else literal
        if literal == "-0.0":  # Before Triton 3.9, {self.tl}.full drops the sign of zero.
            return f"{self.full(result, '0.0')} * -1.0"
        return self.full(result, number)

    def full(self, like: Value, number: str) -> str:
        return f"{self.tl}.full({list(like.type.shape)}, {number}, {self.dtype_of(like)})"

    def apply(self, op: Op) -> str:
        spelling = OPS[op.attribute].spelling(op.operands[-1].type.dtype, self._approximates)
        assert spelling is not None
        for name, lines in FUNCTIONS.items():
            if f"{name}(" in spelling:
                self._function(name, "ab", lines)
        plain = [self._plain_literal(operand) for operand in op.operands]
        if not _INFIX.fullmatch(spelling) or all(plain):
            return spelling.format(*self.names_of(op), tl=self.tl)
        return spelling.format(
            *(text or self.name(value) for text, value in zip(plain, op.operands, strict=True))
        )

    def _plain_literal(self, value: Value) -> str | None:
        """The literal itself, where Triton reads it as this very number beside a tile of its type."""
        literal = self._literals.get(value)
        if literal is None or value.type.dtype not in (FLOAT32, INT32, INT64):
            return None
        if not value.type.dtype.is_float:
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
        tiles = tiles if count == 1 else f"({tiles})"
        kept = ", keep_dims=True" if self.keeps_dims(op) else ""
        return f"{self.tl}.reduce({tiles}, {op.attribute}, {helper}{kept})"

    def keeps_dims(self, reduce: Op) -> bool:
        """On its way to a scalar, Triton 3.6 would give a 1x1 tile's layout to all that it comes from."""
        return not all(x in self._made_scalar and self._uses[x] == 1 for x in reduce.results)

    def halves(self, op: Op) -> str:
        rows, columns = op.results[0].type.shape
        return f"{self.name(op.operands[0])}.reshape({rows}, 2, {columns}).permute(0, 2, 1).split()"

    def alternate(self, op: Op) -> str:
        rows, columns = op.results[0].type.shape
        return f"{self.name(op.operands[0])}.reshape({rows}, {columns}, 2).split()"

    def swap(self, op: Op) -> Iterator[str]:
        (rows, columns), name = op.results[0].type.shape, self.targets(op)
        pairs = f"{rows}, {columns // (2 * op.attribute)}, 2, {op.attribute}"
        tile = self.name(op.operands[0])
        yield f"{name}_low, {name}_high = {tile}.reshape({pairs}).permute(0, 1, 3, 2).split()"
        joined = f"{self.tl}.join({name}_high, {name}_low).permute(0, 1, 3, 2).reshape({rows}, {columns})"
        yield f"{name} = {self.in_layout(joined)}"

    def dot(self, op: Op) -> str:
        a = op.operands[0].type
        if op.attribute == "split":
            self._function("parts_of", "x", narrow.PARTS)
            function = self._function("dot_of_parts", ("a", "b", "acc"), narrow.DOT_OF_PARTS)
            return f"{function}({', '.join(self.names_of(op))})"
        options = {FLOAT32: f', input_precision="{op.attribute}"', INT8: f", out_dtype={self.tl}.int32"}.get(
            a.dtype, ""
        )
        if op.attribute == "promoted":  # Without this, Triton would fold the next addition into the product.
            options = f", max_num_imprecise_acc={a.shape[1]}"
        return f"{self.tl}.dot({', '.join(self.names_of(op))}{options})"

    def finished(self, op: Op) -> str:
        return assembly.MOVE.call(self.tl, self.name(op.operands[0]), self.dtype_of(op.results[0]))

    def offset(self, op: Op) -> str:
        names = self.names_of(op)
        elements = print_expression(op.attribute, names)
        return f"{names[0]} + " + (elements if op.attribute.is_Atom else f"({elements})")

    def load(self, op: Op) -> str:
        zero = "0.0" if op.results[0].type.dtype in FLOAT8S and self._converts_float8 else "0"
        options = f", other={zero}" * (len(op.operands) > 1)
        options += f', eviction_policy="{op.attribute}"' * bool(op.attribute)
        return f"{self.tl}.load({', '.join(self.names_of(op))}{options})"

    def transpose(self, op: Op) -> str:
        return f"{self.name(op.operands[0])}.T"

    def box_load(self, op: Op) -> str:
        descriptor, *at = op.operands
        return f"{self.name(descriptor)}.load([{', '.join(map(self.literal_or_name, at))}])"

    def box_store(self, op: Op) -> str:
        descriptor, tile, *at = op.operands
        return (
            f"{self.name(descriptor)}.store([{', '.join(map(self.literal_or_name, at))}], {self.name(tile)})"
        )

    def prefetch(self, op: Op) -> str:
        (pointer, mask), word = self.names_of(op), f"{self.tl}.int32"
        return assembly.PREFETCH.call(self.tl, f"{pointer}, {mask}.to({word})", word)

    def signal_successor(self, op: Op) -> Iterator[str]:
        yield f"if {self.name(op.operands[0])}:"
        yield "    tl.extra.cuda.gdc_launch_dependents()"

    def await_predecessor(self, op: Op) -> Iterator[str]:
        yield "tl.extra.cuda.gdc_wait()"
        yield "tl.extra.cuda.gdc_launch_dependents()"
