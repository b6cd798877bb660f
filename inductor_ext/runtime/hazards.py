"""Faults that show in a binary, and in no simulation of its text.

A wgmma runs on after its instruction, until a wait retires its group. Until then it may still read its
operands, so nothing may overwrite them. Neither Triton nor ptxas makes sure of that.

Some releases of Triton miscompile an mma.sync of converted operands whose K is short (pull request 11691).

Before 3.9, Triton takes an accumulator in tensor memory for dead once it has been sliced, and may give its
columns to a later product, such as an adapter's in the epilogue.

A dependent kernel starts before the one ahead of it has ended. Every path has to wait before it touches
global memory, and before it exits, or the kernel after it could overtake the one before. Nor may it
take tensor memory before it has waited, since the kernel ahead may still need that. Triton allocates it
as a kernel starts, so a kernel that has any is not launched as a dependent one.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from inductor_ext.runtime.toolchain import TRITON_KEEPS_SLICES_ALIVE, sass_of

OVERWRITES_REGISTERS = "an instruction overwrites registers that a wgmma is still reading"
REFILLS_A_STAGE = "a load overwrites a tile in shared memory that a wgmma is still reading"
SERIALISED = "ptxas made each wgmma wait for the one before it"
RUNS_AHEAD = "a path touches global or tensor memory, or exits, before it has waited for the kernel ahead"
TOO_SHALLOW = "a step is shallower than the run of K that Triton gives the threads of an mma.sync"
REUSES_TENSOR_MEMORY = "a product may overwrite an accumulator whose slices are still to be read"

_FRAGMENT_REGISTERS = 4
"""A wgmma reads A from an aligned run of this many. No wider write crosses the boundary of such a run."""
_MOST_GROUPS = 8
"""A wait leaves fewer groups than this running."""

_LINE = re.compile(r"^(?P<label>\.\w+):|/\*[0-9a-f]{4,}\*/\s+(?P<instruction>.*?)\s*;", re.MULTILINE)
_WGMMA = re.compile(r"GMMA\.\d+x(?P<columns>\d+)x\S+ R(?P<accumulator>\d+), (?:R(?P<a>\d+))?")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(?P<pending>\w+)")
_DESTINATION = re.compile(r"(?:@\S+\s+)?\S+ (?:U?P\w, )*R(?P<register>\d+)")
_TARGET = re.compile(r"`\((\.\w+)\)")
_NEVER_FALLS_THROUGH = re.compile(r"EXIT|BRA `")
_WAITS_FOR_GRID = "ACQBULK"
_MUST_WAIT = re.compile(
    r"(?:@\S+\s+)?(?:LDG|STG|LD\b|ST\b|ATOMG|ATOM\b|REDG|RED\b|UTMA(?:LDG|STG|REDG)|UBLK(?:CP|RED)|EXIT)"
)

State = TypeVar("State")


def fault_of(compiled: Any) -> str | None:
    """What is wrong with a compiled kernel, if anything."""
    ptx = compiled.asm["ptx"]
    if _is_too_shallow(compiled.asm.get("ttgir", "")):
        return TOO_SHALLOW
    if not TRITON_KEEPS_SLICES_ALIVE and _allocates_over_slices(compiled.asm.get("ttgir", "")):
        return REUSES_TENSOR_MEMORY
    has_wgmma = "wgmma.mma_async" in ptx
    if has_wgmma and _refills_a_stage(compiled):
        return REFILLS_A_STAGE
    if compiled.metadata.launch_pdl and (_allocates_ahead(ptx) or runs_ahead(compiled)):
        return RUNS_AHEAD
    fault = fault_in_sass(sass_of(compiled), ptx) if has_wgmma else None
    # Triton's sanitiser adds calls, beside which ptxas serialises. Such a binary need not be fast.
    return None if fault == SERIALISED and compiled.metadata.instrumentation_mode else fault


def _allocates_ahead(ptx: str) -> bool:
    return "tcgen05.alloc" in ptx.partition("griddepcontrol.wait")[0]


def runs_ahead(compiled: Any) -> bool:
    states = _walk(sass_of(compiled), False, lambda waited, step: waited or step.startswith(_WAITS_FOR_GRID))
    return any(_MUST_WAIT.match(instruction) for instruction, waited in states if not waited)


def fault_in_sass(sass: str, ptx: str) -> str | None:
    overlaps = False
    for instruction, running in _walk(sass, _Running(), _Running.after):
        if not running.fragments.isdisjoint(_written_fragments(instruction)):
            return OVERWRITES_REGISTERS
        overlaps |= bool(_WGMMA.search(instruction)) and running.any
    return SERIALISED if _asks_for_overlap(ptx) and not overlaps else None


class _Running(NamedTuple):
    """The wgmmas in flight. Each is known by the fragment that it reads, or None if A is in shared memory."""

    groups: tuple[frozenset[int | None], ...] = ()
    uncommitted: frozenset[int | None] = frozenset()

    @property
    def fragments(self) -> frozenset[int | None]:
        return self.uncommitted.union(*self.groups)

    @property
    def any(self) -> bool:
        return bool(self.fragments)

    def after(self, instruction: str) -> "_Running":
        if wgmma := _WGMMA.search(instruction):
            group = self.uncommitted | {int(wgmma["a"]) // _FRAGMENT_REGISTERS if wgmma["a"] else None}
            if "gsb0" not in instruction:
                return _Running(self.groups, group)
            groups = (*self.groups, group)
            if len(groups) > _MOST_GROUPS:  # The next wait retires the two oldest together.
                groups = (groups[0] | groups[1], *groups[2:])
            return _Running(groups)
        if wait := _WAIT.search(instruction):
            retired = max(len(self.groups) - int(wait["pending"], 16), 0)
            return _Running(self.groups[retired:], self.uncommitted)
        return self


def _walk(sass: str, start: State, after: Callable[[State, str], State]) -> Iterator[tuple[str, State]]:
    """Each instruction, once for each state that some path reaches it in."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    for line in _LINE.finditer(sass):
        if line["label"]:
            labels[line["label"]] = len(instructions)
        else:
            instructions.append(line["instruction"])
    seen, pending = set(), [(0, start)]
    while pending:
        position, state = visit = pending.pop()
        if visit in seen or position == len(instructions):
            continue
        seen.add(visit)
        instruction = instructions[position]
        yield instruction, state
        successors = [labels[name] for name in _TARGET.findall(instruction) if "BRA" in instruction]
        if not _NEVER_FALLS_THROUGH.match(instruction):
            successors.append(position + 1)
        pending += ((successor, after(state, instruction)) for successor in successors)


def _written_fragments(instruction: str) -> Sequence[int]:
    if wgmma := _WGMMA.search(instruction):
        first, count = int(wgmma["accumulator"]), int(wgmma["columns"]) // 2
        return range(first // _FRAGMENT_REGISTERS, (first + count) // _FRAGMENT_REGISTERS)
    destination = _DESTINATION.match(instruction)
    return [int(destination["register"]) // _FRAGMENT_REGISTERS] if destination else []


def _asks_for_overlap(ptx: str) -> bool:
    """Whether some wgmma follows another with no wait for all of them in between."""
    stretches = ptx.split("wgmma.wait_group.sync.aligned 0")
    return any(stretch.count("wgmma.mma_async") > 1 for stretch in stretches)


def _refills_a_stage(compiled: Any) -> bool:
    """Whether a wgmma in flight reads a ring of tiles that has a slot fewer than the loop has stages.

    Triton saves that slot when a tile is also loaded into registers, as if the wgmma had finished.
    """
    text = compiled.asm["ttgir"] if "ttir" in compiled.asm else ""
    if not re.search(r"warp_group_dot_wait.*pendings = [1-9]", text):
        return False
    views = dict(re.findall(r"(%\S+) = ttg.memdesc_(?:index|trans) (%[\w.]+)", text))
    slots = dict(re.findall(r"(%\S+) = ttg.local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", text))

    def ring(name: str) -> str:
        return ring(views[name]) if name in views else name

    multiplied = {ring(x) for pair in re.findall(r"warp_group_dot (%[\w.]+), (%[\w.]+),", text) for x in pair}
    loaded = {ring(name) for name in re.findall(r"ttg.local_load (%[\w.]+)", text)}
    return any(int(slots[name]) < compiled.metadata.num_stages for name in multiplied & loaded & slots.keys())


def _allocates_over_slices(ttgir: str) -> bool:
    """Whether tensor memory is allocated between the slicing of an accumulator and the load of a slice."""
    for found in re.finditer(r"(%[\w.]+) = ttng\.tmem_subslice", ttgir):
        # A name may be used again in another branch, so this stops at its next definition.
        rest = ttgir[found.end() :].partition(f"{found[1]} = ")[0]
        if "tmem_alloc" in rest.rpartition(f"tmem_load {found[1]} ")[0]:
            return True
    return False


def _is_too_shallow(ttgir: str) -> bool:
    """Four threads share a row of A. Triton lengthens their runs for a converted operand, whatever K is."""
    operands = re.findall(r"tt\.dot [^\n]*? : tensor<\d+x(\d+)x\w+, #ttg.dot_op<[^>]*kWidth = (\d+)", ttgir)
    return any(int(depth) < 4 * int(run) for depth, run in operands)
