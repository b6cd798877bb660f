"""Spell the explicit ops in Gluon, under the names that its own tutorials use."""

import re
from collections.abc import Iterator

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from inductor_ext.emit.writer import Writer
from inductor_ext.ir.program import MBARRIER, MmaLayout, Op, Program, RowLayout, Value

# Triton 3.8 renamed these.
_BLOCK_BARRIER = "barrier" if hasattr(gl, "barrier") else "thread_barrier"
_TMA_LOAD = "async_load" if hasattr(tma, "async_load") else "async_copy_global_to_shared"
_TMA_STORE = "async_store" if hasattr(tma, "async_store") else "async_copy_shared_to_global"

_HOPPER_NAMES = ("fence_async_shared", "mbarrier", "tma", "warpgroup_mma", "warpgroup_mma_wait")
_ADVANCE = (
    "wraps = slot == depth - 1",
    "return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)",
)


class GluonWriter(Writer):
    tl, decorator = "gl", "gluon.jit"

    def __init__(self, program: Program, approximates: bool, converts_float8: bool) -> None:
        super().__init__(program, approximates, converts_float8)
        self._program = program
        self._descriptors = {
            op.operands[0].type: next(x for x in op.operands if x.type.storage == "descriptor")
            for op in program.body.walk()
            if op.opcode in ("tma_load", "tma_store")
        }

    def preamble(self, code: str) -> list[str]:
        assert self._program.layout is not None
        hopper = [name for name in _HOPPER_NAMES if re.search(rf"\b{name}[.(]", code)]
        imports = {
            "import triton.language as tl": "tl." in code,
            "from triton.experimental import gluon": True,
            "from triton.experimental.gluon import language as gl": True,
            "from triton.experimental.gluon.language.extra import libdevice": "libdevice." in code,
            f"from triton.experimental.gluon.language.nvidia.hopper import {', '.join(hopper)}": hopper,
        }
        lines = [line for line, used in imports.items() if used]
        return [*lines, "", f"LAYOUT = gl.constexpr({self._layout(self._program.layout)})"]

    def _layout(self, layout: RowLayout | MmaLayout) -> str:
        warps = [self._program.warps, 1]
        if isinstance(layout, RowLayout):
            return f"gl.BlockedLayout([1, {layout.vector}], [1, 32], {warps}, [1, 0])"
        return f"gl.NVMMADistributedLayout([3, 0], {warps}, [16, {layout.width}, {layout.depth}])"

    # Tiles

    def arange(self, op: Op) -> str:
        rows, columns = op.results[0].type.shape
        if rows > 1:
            return f"gl.arange(0, {rows}, gl.SliceLayout(1, LAYOUT))[:, None]"
        return f"gl.arange(0, {columns}, gl.SliceLayout(0, LAYOUT))[None, :]"

    def full(self, like: Value, number: str) -> str:
        if not like.type.shape:
            return super().full(like, number)
        return f"gl.full({list(like.type.shape)}, {number}, {self.dtype_of(like)}, LAYOUT)"

    def broadcast(self, op: Op) -> str:
        tile, *like = self.names_of(op)
        zeros = f"gl.zeros({list(op.results[0].type.shape)}, gl.int32, LAYOUT)"
        return f"gl.broadcast({tile}, {like[0] if like else zeros})[0]"

    def reshape(self, op: Op) -> str:
        """Gluon has no reshape from one element to a scalar."""
        is_scalar = not op.results[0].type.shape
        return f"gl.sum(gl.sum({self.name(op.operands[0])}, 1), 0)" if is_scalar else super().reshape(op)

    def keeps_dims(self, reduce: Op) -> bool:
        return True

    def in_layout(self, tile: str) -> str:
        return f"gl.convert_layout({tile}, LAYOUT)"

    def relayout(self, op: Op) -> str:
        return self.in_layout(self.name(op.operands[0]))

    def accumulator(self, op: Op) -> str:
        [result] = op.results
        return f"gl.zeros({list(result.type.shape)}, {self.dtype_of(result)}, {self._layout(op.attribute)})"

    # Shared memory

    def allocate(self, op: Op) -> str:
        [buffer] = op.results
        if buffer.type.dtype == MBARRIER:
            dtype, layout = "gl.int64", "mbarrier.MBarrierLayout()"
        elif descriptor := self._descriptors.get(buffer.type):
            dtype, layout = self.dtype_of(buffer), f"{descriptor.name}.layout"
        else:
            dtype, layout = self.dtype_of(buffer), "gl.SwizzledSharedLayout(1, 1, 1, [1, 0])"
        return f"gl.allocate_shared_memory({dtype}, {list(buffer.type.shape)}, {layout})"

    def _slot(self, buffer: Value, slot: Value) -> str:
        return f"{self.name(buffer)}.index({self.literal_or_name(slot)})"

    def _matrix(self, buffer: Value, slot: Value) -> str:
        """A batched tensor's blocks have a leading dimension of one."""
        shape = buffer.type.shape
        return self._slot(buffer, slot) + f".reshape({list(shape[-2:])})" * (len(shape) > 3)

    def shared_store(self, op: Op) -> str:
        return f"{self._matrix(*op.operands[:2])}.store({self.name(op.operands[2])})"

    def shared_load(self, op: Op) -> str:
        """Lane i of every warp gets element i. Lanes past the last hold copies, and so need no padding."""
        return f"{self._matrix(*op.operands)}.permute((1, 0)).load({self._layout(RowLayout(1))})"

    def _copy(self, descriptor: Value, *coordinates: Value) -> str:
        return f"{self.name(descriptor)}, [{', '.join(map(self.literal_or_name, coordinates))}]"

    def tma_load(self, op: Op) -> str:
        buffer, slot, mbarriers, *source = op.operands
        signal, destination = self._slot(mbarriers, slot), self._slot(buffer, slot)
        return f"tma.{_TMA_LOAD}({self._copy(*source)}, {signal}, {destination})"

    def tma_store(self, op: Op) -> str:
        return f"tma.{_TMA_STORE}({self._copy(*op.operands[2:])}, {self._slot(*op.operands[:2])})"

    def mma(self, op: Op) -> str:
        *buffers, slot, accumulator = op.operands
        a, b = (
            self._matrix(buffer, slot) + ".permute((1, 0))" * transposed
            for buffer, transposed in zip(buffers, op.attribute, strict=True)
        )
        return f"warpgroup_mma({a}, {b}, {self.name(accumulator)}, is_async=True)"

    # Synchronisation

    def barrier(self, op: Op) -> Iterator[str]:
        if op.attribute.kind != "mma_wait":
            yield from super().barrier(op)
            return
        # Gluon has this barrier as a value too: the accumulator cannot be read until it has passed through.
        *accumulators, mbarriers = self.names_of(op)
        for result, name in zip(op.results, (*accumulators, mbarriers), strict=True):
            self._names.setdefault(result, name)
        results = ", ".join(map(self.name, op.results[:-1]))
        yield f"{results} = warpgroup_mma_wait({op.attribute.pending}, deps=[{', '.join(accumulators)}])"

    def synchronise(self, op: Op) -> str:
        if op.attribute.kind == "mbarrier_wait":
            return f"mbarrier.wait({self._slot(*op.operands[-3:-1])}, {self.name(op.operands[-1])})"
        spellings = {
            "block": f"gl.{_BLOCK_BARRIER}()",
            "fence": "fence_async_shared()",
            "store_wait": f"tma.store_wait({op.attribute.pending})",
        }
        return spellings[op.attribute.kind]

    def init(self, op: Op) -> Iterator[str]:
        yield f"for i in gl.static_range({op.operands[0].type.shape[0]}):"
        yield f"    mbarrier.init({self.name(op.operands[0])}.index(i), count=1)"

    def expect(self, op: Op) -> str:
        return f"mbarrier.expect({self._slot(*op.operands)}, {op.attribute})"

    def arrive(self, op: Op) -> str:
        condition = "".join(f", pred={self.name(value)}" for value in op.operands[2:])
        return f"mbarrier.arrive({self._slot(*op.operands[:2])}{condition})"

    def phase(self, op: Op) -> str:
        """Only here does a phase become an integer."""
        return f"gl.full([], {('even', 'odd').index(op.attribute)}, gl.int32)"

    def flip(self, op: Op) -> str:
        return f"{self.name(op.operands[0])} ^ 1"

    def advance(self, op: Op) -> str:
        advance = self.helper("advance", ("slot", "phase", "depth: gl.constexpr"), _ADVANCE)
        return f"{advance}({', '.join(self.names_of(op))}, {op.attribute})"

    def specialize(self, op: Op) -> Iterator[str]:
        """Each partition becomes a function of the values that it uses from outside."""
        assert op.body is not None
        yield "gl.warp_specialize("
        yield "    ["
        for partition in op.body.ops:
            assert partition.body is not None
            inner = {x for each in partition.body.walk() for x in each.results}
            inner.update(x for each in partition.body.walk() if each.body for x in each.body.arguments)
            names = sorted({self.name(value) for value in partition.uses if value not in inner})
            function = self.helper(partition.attribute.name, names, list(self.block(partition.body)))
            yield f"        ({function}, ({', '.join(names)})),"
        yield "    ],"
        workers = [partition.attribute for partition in op.body.ops[1:]]
        yield f"    worker_num_warps={[each.warps for each in workers]},"
        yield f"    worker_num_regs={[each.registers for each in workers]},"
        yield ")"
