"""The records that a target's file holds, and the values that each of their fields may have."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, Strict

Name = Annotated[str, Field(min_length=1, strict=True)]
InstructionName = Literal["fma", "mma.sync", "wgmma", "tcgen05", "mfma"]
Flag = Annotated[bool, Strict()]
Count = Annotated[int, Field(gt=0, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
Cost = Annotated[float, Field(ge=0, strict=True)]
"""A time or a penalty, which may be nothing."""
Share = Annotated[float, Field(ge=0, le=1, strict=True)]
Efficiency = Annotated[float, Field(gt=0, le=1, strict=True)]
"""The share of a peak that is reached."""
Order = Annotated[float, Field(ge=1, le=16, strict=True)]
"""Of a norm. A higher one would overflow, and be no different from a maximum."""


@dataclass(frozen=True)
class Chip:
    """The limits that a device reports about itself."""

    name: Name
    backend: Literal["cuda", "hip"]
    arch: str
    multiprocessors: Count
    warp_size: Literal[32, 64]
    # No GPU has less of these. A smaller figure is likely to be in thousands.
    shared_bytes_per_block: Annotated[Count, Field(ge=16384)]
    shared_bytes_per_multiprocessor: Count
    registers_per_multiprocessor: Annotated[Count, Field(ge=32768)]
    threads_per_multiprocessor: Annotated[Count, Field(ge=1024)]
    l2_bytes: Annotated[Count, Field(ge=1 << 16)]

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

    name: InstructionName
    dtypes: tuple[str, ...]
    shape: tuple[Count, Count, Count]
    """The smallest (m, n, k) that it multiplies."""
    warps: Literal[1, 2, 4, 8, 16, 32]
    """How many warps issue it together."""
    tflops: Annotated[Positive, Field(le=1e5)]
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
    dram_gb_per_s: Annotated[Positive, Field(ge=50, le=1e5)]
    """A figure outside these limits is likely to be in TB/s or in MB/s."""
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

    chained_launch_us: Cost = 1.35
    """What a kernel in a chain of dependent launches costs beyond its bytes. The default is that of about
    100 kernels which took 980 us on an H100, for 845 us of bytes: msaroufim/megakernels-vs-cuda-graphs."""
    nested_speed_share: Positive = 1.0
    """The speed of attention and other nested products, as a share of what their guessed constants give."""
