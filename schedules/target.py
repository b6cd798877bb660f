"""What a GPU offers: its limits, its matrix instructions and its rates. The figures are in `targets/`."""

import functools
import re
from collections.abc import Set
from dataclasses import dataclass, fields, replace
from importlib import resources
from importlib.resources.abc import Traversable

from schedules.loading.bounds import Cost, Count, Efficiency, Flag, Name, Order, Positive, Share
from schedules.loading.files import Table, read_folder


@dataclass(frozen=True)
class Chip:
    """The limits that a device reports about itself."""

    name: Name
    backend: str
    arch: str
    multiprocessors: Count
    warp_size: Count
    shared_bytes_per_block: Count
    shared_bytes_per_multiprocessor: Count
    registers_per_multiprocessor: Count
    threads_per_multiprocessor: Count
    l2_bytes: Count

    @property
    def converts_float8(self) -> bool:
        """Whether it has instructions that convert to and from both e4m3 and e5m2."""
        return self.backend == "cuda" and int(self.arch) >= 89

    def registers_per_thread(self, warps: int) -> int:
        addressable = 255 if self.backend == "cuda" else 512
        return min(addressable, self.registers_per_multiprocessor // (warps * self.warp_size))


@dataclass(frozen=True)
class Instruction:
    """One way to multiply tiles."""

    name: Name
    dtypes: tuple[str, ...]
    shape: tuple[Count, Count, Count]
    """The smallest (m, n, k) that it multiplies."""
    warps: Count
    """How many warps issue it together."""
    tflops: Positive
    """The whole chip's peak."""
    accumulators: Count
    """How many results a thread should hold before the tile is spread over more warps."""
    largest_tile: tuple[Count, Count]
    asynchronous: Flag = False
    """Reads its operands from shared memory while the warps run on, which occupies one more stage."""


@dataclass(frozen=True)
class Rates:
    """The cost model's constants. A time in `_ns` occupies a multiprocessor, and one in `_us` is a wait."""

    launch_us: Positive
    """What one more kernel costs in a stream, however little it does."""

    # Memory
    dram_gb_per_s: Positive
    dram_share: Efficiency
    """The share of that peak which a kernel reaches."""
    dram_partial_line_cost: Cost
    """The extra time, as a share, of reading less than a cache line from each row at a time."""
    load_latency_us: Cost
    l2_latency_share: Share
    """How much of that is left when the load hits in L2."""
    l2_gb_per_s_per_multiprocessor: Positive
    l2_partial_line_cost: Cost
    """What the unread bytes of a requested line cost, as a share of those that are read."""
    l2_reach: Positive
    """The working set, in L2 sizes, at which half of the repeated reads miss."""
    drift_share: Share
    """The share of a wave's common reads that come too far apart to meet in an overfull L2."""
    store_gb_per_s_per_multiprocessor: Positive
    partial_sector_cost: Cost
    """The extra time, as a share, of an epilogue whose rows start inside a sector."""
    shared_gb_per_s_per_multiprocessor: Positive

    # Arithmetic
    sustained_share: Efficiency
    """The highest share of their peak that the tensor cores reach, in anyone's kernel."""
    warp_step_ns: Cost
    """One warp's barrier and bookkeeping in one step along K."""
    vector_load_ns: Cost
    """One warp's load of 16 bytes a thread."""
    narrow_load_ns: Cost
    scalar_load_us: Cost
    """What each load that passes through a thread's registers adds to a step's latency."""
    fma_operand_ns: Cost
    """One warp's read of an operand from shared memory, without tensor cores."""
    bank_conflict_ns: Cost
    """What that read costs more when B lies along K."""
    convert_ns: Cost
    """Converting one element of an operand."""
    restage_ns: Cost
    """Writing one element back to shared memory."""
    transpose_ns: Cost
    """What that costs more if the element is transposed too."""
    spill_ns: Cost
    """One spilled register of one warp, in one step."""
    epilogue_access_ns: Cost
    """One warp's load or store in the epilogue."""
    epilogue_element_ns: Cost

    # A block's life
    dispatch_ns: Cost
    block_start_us: Cost
    step_us: Cost
    """The wait at a step's barrier."""
    stage_hold_share: Share
    """The share of a step's arithmetic that passes before its stage can be refilled."""
    overlap_order: Order
    """The norm in which a step's units combine: 1 if they took turns, and infinite if they never met."""

    # The most that a kernel of ours is credited with, as shares of the library's speed on aligned operands
    streaming_speed_share: Positive
    """Where memory is the bound."""
    pointers_speed_share: Positive
    """Where arithmetic is, and the operands are loaded through pointers."""
    ring_speed_share: Positive
    """Where arithmetic is, and they arrive by TMA in the Gluon ring."""
    tma_speed_share: Positive
    """Where arithmetic is, and they arrive by TMA in plain Triton."""

    # The vendor's library
    library_start_us: Cost
    library_loop_us: Cost
    """What a very long K adds to that, however small the output."""
    library_split_k: Positive
    """The K that adds half as much."""
    library_dram_share: Efficiency
    """Of the bandwidth that `dram_share` gives."""
    library_short_share: Positive
    """Of the rate that `sustained_share` gives, in a short launch: the clock is high, but waves are few."""
    library_long_share: Positive
    """The same in a long launch."""
    library_settle_us: Positive
    """The length of a launch that lies halfway between the two, at the tensor cores' peak."""
    library_ending_k: Cost
    """Starting and storing a tile takes as long as this many more elements along K."""
    library_overlap_order: Order
    """The norm in which its memory's time and its arithmetic's combine."""
    library_lead_share: Share
    """One launch in a hundred is faster than predicted by this share. Plans keep it as their margin."""
    library_fma_share: Efficiency
    library_narrow_share: Efficiency
    """Its speed on rows aligned to 4 or 8 bytes, as a share of that on aligned ones."""
    library_scalar_share: Efficiency
    """The same below 4 bytes."""
    library_unaligned_memory_share: Share
    """How much of that slowdown of its arithmetic also holds for its memory."""

    # Timing a kernel alone. Only fitting uses these: they are in no prediction.
    timer_us: Cost
    """What a pair of events around a single launch adds."""
    flush_share: Share
    """The share of the lines that it brings into a flushed L2 that have to wait for a write-back."""
    table_slowdown: Positive
    """How much slower memory and the power limit make the machine of those timings."""
    table_library_start_us: Cost
    """How much later its library starts, which is of another release."""


@dataclass(frozen=True)
class Calibration:
    """What `inductor-ext calibrate` found on one GPU."""

    constants: tuple[tuple[str, float], ...] = ()
    """Those of `Rates` that its timings constrain."""
    barred: tuple[tuple[str, ...], ...] = ()
    """For each form of kernel that failed, its traits. No kernel that has all of them is used."""
    trusted: tuple[str, ...] = ()
    """What is otherwise used only on request, and passed and won there: strategies, and `split_float32`."""


@dataclass(frozen=True)
class Target:
    chip: Chip
    instructions: tuple[Instruction, ...]
    """The fastest first."""
    rates: Rates
    fitted: bool = False
    """Whether the rates were fitted to timings of this model of GPU."""
    calibration: Calibration | None = None

    def calibrated(self, calibration: Calibration | None) -> "Target":
        if calibration is None:
            return self
        rates = replace(self.rates, **dict(calibration.constants))
        return Target(self.chip, self.instructions, rates, self.fitted or rates != self.rates, calibration)

    def instructions_for(self, dtype: str) -> list[Instruction]:
        return [instruction for instruction in self.instructions if dtype in instruction.dtypes]

    def trusts(self, strategy: str) -> bool:
        return self.calibration is not None and strategy in self.calibration.trusted

    def bars(self, traits: Set[str]) -> tuple[str, ...] | None:
        """The traits of a form that failed on this GPU, if a kernel with these would have that form."""
        barred = self.calibration.barred if self.calibration else ()
        return next((form for form in barred if traits >= set(form)), None)

    def is_named_in(self, device_name: str) -> bool:
        """A GeForce RTX 4090 names the rtx4090, and an RTX A1000 does not name the a100."""
        return (
            re.search(" ?".join(map(re.escape, self.chip.name.lower())) + r"(?!\d)", device_name.lower())
            is not None
        )


class UnsupportedChip(ValueError):
    """No target is close enough to this device."""


@functools.cache
def targets() -> dict[str, Target]:
    return targets_in(resources.files(__package__) / "targets")


def targets_in(folder: Traversable) -> dict[str, Target]:
    """Raises `TargetFileError` if one of the folder's files is wrong."""
    tables = read_folder(folder, required_rates=[field.name for field in fields(Rates)])
    return {name: _target(table) for name, table in tables.items()}


def _target(table: Table) -> Target:
    instructions = []
    for row in table["instructions"]:
        lists = {key: tuple(value) for key, value in row.items() if isinstance(value, list)}
        instructions.append(Instruction(**row | lists))
    return Target(Chip(**table["chip"]), tuple(instructions), Rates(**table["rates"]), "fitted" in table)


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
    able = (x for x in nearest.instructions if chip.converts_float8 or "float8_e4m3fn" not in x.dtypes)
    instructions = tuple(replace(each, tflops=each.tflops * scale) for each in able)
    return Target(chip, instructions, nearest.rates, nearest.fitted and nearest.is_named_in(chip.name))
