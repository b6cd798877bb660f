"""What a GPU offers: its limits, its matrix instructions and its rates. The figures are in `targets/`."""

import functools
import re
import tomllib
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any


@dataclass(frozen=True)
class Chip:
    """The limits that a device reports about itself."""

    name: str
    backend: str
    arch: str
    multiprocessors: int
    warp_size: int
    shared_bytes_per_block: int
    shared_bytes_per_multiprocessor: int
    registers_per_multiprocessor: int
    threads_per_multiprocessor: int
    l2_bytes: int

    def registers_per_thread(self, warps: int) -> int:
        addressable = 255 if self.backend == "cuda" else 512
        return min(addressable, self.registers_per_multiprocessor // (warps * self.warp_size))


@dataclass(frozen=True)
class Instruction:
    """One way to multiply tiles."""

    name: str
    dtypes: tuple[str, ...]
    shape: tuple[int, int, int]
    """The smallest (m, n, k) that it multiplies."""
    warps: int
    """How many warps issue it together."""
    tflops: float
    """The whole chip's peak."""
    accumulators: int
    """How many results a thread should hold before the tile is spread over more warps."""
    largest_tile: tuple[int, int]
    asynchronous: bool = False
    """Reads its operands from shared memory while the warps run on, which occupies one more stage."""


@dataclass(frozen=True)
class Rates:
    """The cost model's constants. A time in `_ns` occupies a multiprocessor, and one in `_us` is a wait."""

    launch_us: float
    """What one more kernel costs in a stream, however little it does."""

    # Memory
    dram_gb_per_s: float
    dram_share: float
    """The share of that peak which a kernel reaches."""
    dram_partial_line_cost: float
    """The extra time, as a share, of reading less than a cache line from each row at a time."""
    load_latency_us: float
    l2_latency_share: float
    """How much of that is left when the load hits in L2."""
    l2_gb_per_s_per_multiprocessor: float
    l2_partial_line_cost: float
    """What the unread bytes of a requested line cost, as a share of those that are read."""
    l2_reach: float
    """The working set, in L2 sizes, at which half of the repeated reads miss."""
    drift_share: float
    """The share of a wave's common reads that come too far apart to meet in an overfull L2."""
    store_gb_per_s_per_multiprocessor: float
    partial_sector_cost: float
    """The extra time, as a share, of an epilogue whose rows start inside a sector."""
    shared_gb_per_s_per_multiprocessor: float

    # Arithmetic
    sustained_share: float
    """The share of their peak that the tensor cores keep up within the power limit, in anyone's kernel."""
    warp_step_ns: float
    """One warp's barrier and bookkeeping in one step along K."""
    vector_load_ns: float
    """One warp's load of 16 bytes a thread."""
    narrow_load_ns: float
    scalar_load_us: float
    """What each load that passes through a thread's registers adds to a step's latency."""
    fma_operand_ns: float
    """One warp's read of an operand from shared memory, without tensor cores."""
    bank_conflict_ns: float
    """What that read costs more when B lies along K."""
    convert_ns: float
    """Converting one element of an operand."""
    restage_ns: float
    """Writing one element back to shared memory."""
    transpose_ns: float
    """What that costs more if the element is transposed too."""
    spill_ns: float
    """One spilled register of one warp, in one step."""
    epilogue_access_ns: float
    """One warp's load or store in the epilogue."""
    epilogue_element_ns: float

    # A block's life
    dispatch_ns: float
    block_start_us: float
    step_us: float
    """The wait at a step's barrier."""
    stage_hold_share: float
    """The share of a step's arithmetic that passes before its stage can be refilled."""
    overlap_order: float
    """The norm in which a step's units combine: 1 if they took turns, and infinite if they never met."""

    # The vendor's library
    library_start_us: float
    library_tile_us: float
    library_split_us: float
    """Adding up the pieces of a split K."""
    library_gb_per_s_per_multiprocessor: float
    library_dram_share: float
    """Of the bandwidth that `dram_share` gives."""
    library_ramp_share: float
    """Filling and draining its pipeline, in stores of one tile. Large tiles start slowly."""
    library_tail_share: float
    """How much of a last wave's idle time is lost. It has more shapes of tile than are modelled."""
    library_fma_share: float
    library_narrow_share: float
    """Its speed on rows aligned to 4 or 8 bytes, as a share of that on aligned ones."""
    library_scalar_share: float
    """The same below 4 bytes."""

    # Timing a kernel alone. Only fitting uses these: they are in no prediction.
    timer_us: float
    """What a pair of events around a single launch adds."""
    flush_share: float
    """The share of the lines that it brings into a flushed L2 that have to wait for a write-back."""


@dataclass(frozen=True)
class Target:
    chip: Chip
    instructions: tuple[Instruction, ...]
    """The fastest first."""
    rates: Rates
    fitted: bool = False
    """Whether the rates were fitted to timings of this model of GPU."""

    def is_named_in(self, device_name: str) -> bool:
        """A GeForce RTX 4090 names the rtx4090, and an RTX A1000 does not name the a100."""
        return re.search(" ?".join(self.chip.name) + r"(?!\d)", device_name.lower()) is not None


class UnsupportedChip(ValueError):
    """No target is close enough to this device."""


@functools.cache
def targets() -> dict[str, Target]:
    files = sorted((resources.files(__package__) / "targets").iterdir(), key=lambda file: file.name)
    parsed = [tomllib.loads(file.read_text(encoding="utf-8")) for file in files]
    tables = {table["chip"]["name"]: table for table in parsed}
    return {name: _target(table, _rates(table, tables)) for name, table in tables.items()}


def _rates(table: dict[str, Any], tables: dict[str, dict[str, Any]]) -> dict[str, float]:
    """What was fitted comes before what is stated, and that before what is borrowed."""
    borrowed = _rates(tables[table["borrows"]], tables) if "borrows" in table else {}
    return borrowed | table["rates"] | table.get("fitted", {})


def _target(table: dict[str, Any], rates: dict[str, float]) -> Target:
    instructions = []
    for row in table["instructions"]:
        lists = {key: tuple(value) for key, value in row.items() if isinstance(value, list)}
        instructions.append(Instruction(**row | lists))
    return Target(Chip(**table["chip"]), tuple(instructions), Rates(**rates), "fitted" in table)


def target_named(name: str) -> Target:
    if not isinstance(name, str) or name not in targets():
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(targets())}")
    return targets()[name]


@functools.cache
def target_for(chip: Chip) -> Target:
    """A device's own limits, with the instructions and rates of the nearest target."""
    if chip.backend == "cuda" and int(chip.arch) < 80:
        raise UnsupportedChip(f"{chip.name} is sm_{chip.arch}, and the kernels need sm_80 or later")
    if chip.backend == "hip" and not chip.arch.startswith(("gfx94", "gfx95")):
        raise UnsupportedChip(f"{chip.name} is {chip.arch}, and the kernels need gfx942 or gfx950")

    def distance(known: Target) -> tuple[int, bool]:
        generations = abs(int(known.chip.arch) - int(chip.arch)) if chip.backend == "cuda" else 0
        return generations, not known.is_named_in(chip.name)

    nearest = min((known for known in targets().values() if known.chip.backend == chip.backend), key=distance)
    scale = chip.multiprocessors / nearest.chip.multiprocessors
    instructions = tuple(replace(each, tflops=each.tflops * scale) for each in nearest.instructions)
    return Target(chip, instructions, nearest.rates, nearest.fitted and nearest.is_named_in(chip.name))
