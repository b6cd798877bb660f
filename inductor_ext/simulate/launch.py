"""Run the text of a kernel on the CPU, for its values or only to see how it synchronises."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from inductor_ext.emit import assembly
from inductor_ext.emit.source import Call, Source
from inductor_ext.errors import SimulationError, SyncError
from inductor_ext.runtime.toolchain import load_module
from inductor_ext.simulate.block import Timing
from inductor_ext.simulate.gluon import Gluon
from inductor_ext.simulate.interpreter import current_line, interpreting, scalar
from inductor_ext.simulate.memory import Memory, TensorMemory
from inductor_ext.simulate.numerics import Libdevice, pick
from inductor_ext.simulate.tensor_map import TensorMap


def simulate(source: Source, call: Call, tensors: Sequence[torch.Tensor], inputs: int) -> None:
    """The first `inputs` tensors are read, and the rest must be written in full."""
    try:
        memory = TensorMemory(source.parameters, tensors, inputs)
        _run(source, call, memory, Timing())
        memory.check_written()
    except SimulationError as error:
        raise type(error)(f"{source.name}: {error}") from error.__cause__


def check_synchronisation(source: Source, call: Call) -> None:
    """Run a program from each branch on memory that holds only zeros, in each extreme of timing."""
    runs, timings = [(call.scalars, first) for first in call.first_blocks], [Timing()]
    if source.counts and source.most_programs:
        # The ring wraps twice, and the second tile starts in another slot and the other phase.
        # A K that is shorter than the ring is run as well.
        sizes, (_, *steps) = call.scalars[: -len(source.counts)], call.scalars[-len(source.counts) :]
        lengths, runs = {source.stages + 1, min(*steps, source.stages + 1)}, []
        for length, first in itertools.product(sorted(lengths), call.first_blocks):
            tiles = first + max(2 * source.stages // length + 1, 3) * source.most_programs
            runs.append(((*sizes, tiles, *[length] * len(steps)), first))
        timings = list(itertools.starmap(Timing, itertools.product((False, True), repeat=2)))
    for (scalars, first), timing in itertools.product(runs, timings):
        try:
            _run(source, replace(call, programs=1, scalars=scalars), Memory(source.parameters), timing, first)
        except SyncError as error:
            raise SyncError(f"{source.name}: {error}") from None


@functools.lru_cache(maxsize=256)
def _interpreted(text: str, name: str) -> tuple[dict[str, Any], Any]:
    module = load_module(text)
    module.update(tl=tl, libdevice=Libdevice())
    return module, interpreter.InterpretedFunction(module[name].fn)


def _run(source: Source, call: Call, memory: Memory, timing: Timing, first_block: int = 0) -> None:
    module, kernel = _interpreted(source.text, source.name)
    gluon, builder = Gluon(memory, timing), interpreter.interpreter_builder
    values = zip((*memory.addresses, *call.scalars), source.parameters, strict=False)
    arguments = [scalar(value, parameter.type) for value, parameter in values]
    arguments += (TensorMap(box, memory) for box in call.boxes)

    def end_program() -> None:
        gluon.next_block()
        if memory.must_wait:
            raise SyncError("a program exits without waiting for the kernel before this one")

    def next_program(block: int, *others: int) -> None:
        end_program()
        memory.barrier()
        memory.must_wait = source.dependent
        builder.grid_idx = first_block + block, *others

    methods = _memory_methods(memory)
    methods |= {"set_grid_idx": next_program, "create_barrier": memory.barrier}
    methods |= {name: _refusing_negatives(name) for name in ("create_sdiv", "create_srem")}
    waits: dict[str, Any] = {"gdc_wait": memory.await_predecessor, "gdc_launch_dependents": lambda: None}
    with interpreting(methods), mock.patch.multiple(tl.extra.cuda, **waits):
        if source.language == "gluon":
            module.update(gluon.names())
        try:
            kernel[(call.programs,)](*arguments)
        except InterpreterError as error:
            cause = error.__cause__
            raise (cause if isinstance(cause, SimulationError) else SimulationError(str(cause))) from cause
        end_program()


def _refusing_negatives(method: str) -> Callable[..., Any]:
    """Triton takes a quotient for constant along a run of integers, which for negative ones it is not."""
    builder = interpreter.interpreter_builder

    def divide(dividend: Any, divisor: Any) -> Any:
        if (dividend.data < 0).any():
            raise SimulationError(f"{current_line()} divides a negative number, {dividend.data.min()}")
        if (divisor.data == 0).any():
            raise SimulationError(f"{current_line()} divides by zero")
        return getattr(type(builder), method)(builder, dividend, divisor)

    return divide


def _memory_methods(memory: Memory) -> dict[str, Callable[..., Any]]:
    def spread(handle: Any, pointers: Any) -> np.ndarray:
        return np.broadcast_to(getattr(handle, "data", handle), pointers.data.shape)

    def load(pointers: Any, mask: Any, other: Any, *hints: Any, **named_hints: Any) -> Any:
        dtype = pointers.get_element_ty()
        fill = spread(np.zeros(1) if other is None else other, pointers).astype(
            interpreter._get_np_dtype(dtype)
        )
        return interpreter.TensorHandle(
            memory.load(pointers.data, spread(mask, pointers).astype(bool), fill), dtype
        )

    def store(pointers: Any, values: Any, mask: Any, *hints: Any) -> None:
        memory.store(pointers.data, spread(mask, pointers).astype(bool), spread(values, pointers))

    def inline_assembly(text: str, constraints: str, operands: list[Any], types: Any, *_: Any) -> Any:
        result = operands[-1]
        if picked := assembly.picked(text):
            result = pick(result, *picked, types[0])
        elif text == assembly.PREFETCH.text:
            memory.require_inside(operands[0].data[spread(operands[1], operands[0]) != 0], "prefetch")
        elif text not in (assembly.MOVE.text, assembly.TRAP_IF_ZERO.text):
            raise SimulationError(f"the assembly {text!r} cannot be simulated")
        elif text == assembly.TRAP_IF_ZERO.text and not operands[0].data.all():
            raise SimulationError(current_line().text.rpartition("# ")[2])
        return SimpleNamespace(get_result=lambda _: result)

    return {"create_masked_load": load, "create_masked_store": store, "create_inline_asm": inline_assembly}
