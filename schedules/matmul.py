"""A matmul as the planner sees it, and the schedule that it gets."""

import functools
import math
from dataclasses import dataclass, replace

from schedules.target import Instruction, Target
from schedules.units import ITEM_BYTES, VECTOR_BYTES, ceil_div

SMALLEST_SIDE = 16
FEW_ROWS = 16
"""Up to this many, as in decoding, a product's time is that of its weights."""
PROMOTED_DEPTH = 128
"""FP8 tensor cores keep fewer bits than float32, so they add up at most this many terms, as in torch."""
SPLIT_PARTS, SPLIT_PRODUCTS = 3, 6
"""A float32 is three bfloat16 parts. Of the nine products of parts, three are too small to count."""


class NothingFits(ValueError):
    """No schedule runs this problem on this target. The message says why."""


@dataclass(frozen=True)
class Epilogue:
    """The work fused after the product, counted per element of the product."""

    read_bytes: float = 0
    write_bytes: float = 2
    widest_bytes: int = 2
    """The largest element among the whole tiles that it loads or stores."""
    vector_elements: int = 8
    """The fewest elements that one of their loads or stores moves at once."""
    operations: float = 0
    """Scalar instructions beyond an ordinary epilogue's, for thin products and for reducing the tile."""
    thin_products: int = 0


@dataclass(frozen=True)
class Pairs:
    """How B's codes are unpacked two at a time, where a step is taken in planes."""

    planes: int
    instructions: int
    """For each pair."""


@dataclass(frozen=True)
class Prologue:
    """The work on the operands before they are multiplied."""

    operations: tuple[int, int] = (0, 0)
    """For each element of A, and of B."""
    running: int = 0
    """How many statistics of A's rows the loop along K keeps."""
    passes: tuple[int, ...] = ()
    """Each loop that only computes statistics, as the bytes that it reads for a row."""
    pairs: Pairs | None = None


@dataclass(frozen=True)
class Matmul:
    """`batch` products of an m×k matrix and a k×n matrix. Strides are in elements, row-major if omitted."""

    m: int
    n: int
    k: int
    a_dtype: str = "float16"
    b_dtype: str = "float16"
    a_strides: tuple[int, int] | None = None
    b_strides: tuple[int, int] | None = None
    batch: int = 1
    tf32: bool = False
    epilogue: Epilogue | None = None
    """None stores the product and does nothing else."""
    vector_bytes: tuple[int, int] | None = None
    """The widest loads of A and B, where more than the strides is known: offsets, padding, dynamic sizes."""
    ragged_k: bool = False
    """A mask along K would cut through those vectors."""
    multiplied: str | None = None
    """What both operands are converted to. By default the narrower float type of the two."""
    prologue: Prologue = Prologue()
    accumulators: int = 1
    """`n`, and a tile's columns, count this many products of the same rows."""
    group_n: int = 1
    """The epilogue needs aligned runs of this many columns together."""
    awaited: bool = False
    """Each step's wgmmas must finish before the next step starts, as when A is computed in registers."""
    reduced_n: int = 1
    """It reduces runs of this many, which must also lie in one slice."""
    packed: tuple[int, int] = (1, 1)
    """How many of A's elements, and of B's, share one stored item."""
    promoted: bool = False
    """Each step's product starts from zero, and is added to the total outside the tensor cores."""
    split: bool = False
    """Float32 operands are multiplied as bfloat16 parts."""
    pieces: int = 1
    """The batch is so many pieces of a longer K."""
    in_a_model: bool = False
    """The kernel before has just written A and the epilogue's inputs. Otherwise L2 holds none of them."""

    def __post_init__(self) -> None:
        _require_positive(self, "m", "n", "k", "batch")
        for dtype in (self.a_dtype, self.b_dtype):
            if dtype not in ITEM_BYTES:
                raise ValueError(f"unknown dtype {dtype!r}; the dtypes are {', '.join(ITEM_BYTES)}")
        for name in ("a_strides", "b_strides"):
            if (strides := getattr(self, name)) is not None:
                if len(strides) != 2:
                    raise ValueError(f"{name} must hold two strides, not {strides!r}")
                object.__setattr__(self, name, tuple(strides))

    @functools.cached_property
    def dtype(self) -> str:
        """What is multiplied. An operand of another type is converted on its way to the tensor cores."""
        order = ("float16", "bfloat16", "float32")
        given = (dtype for dtype in order if dtype in (self.a_dtype, self.b_dtype))
        return self.multiplied or next(given, self.a_dtype)

    @property
    def narrowest_n(self) -> int:
        """The fewest columns that a tile can have."""
        return self.accumulators * max(self.group_n, SMALLEST_SIDE)

    @property
    def narrowest_slice(self) -> int:
        return self.accumulators * max(self.reduced_n, SMALLEST_SIDE)

    @functools.cached_property
    def item_bytes(self) -> tuple[float, float]:
        """What one element of A, and of B, takes in memory."""
        return ITEM_BYTES[self.a_dtype] / self.packed[0], ITEM_BYTES[self.b_dtype] / self.packed[1]

    @property
    def strides(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return self.a_strides or (self.k, 1), self.b_strides or (self.n, 1)

    @functools.cached_property
    def along_k(self) -> tuple[bool, bool]:
        """Whether A and B are read along K, rather than along M and N."""
        (a_m, a_k), (b_k, b_n) = self.strides
        return a_k == 1 or a_m != 1, b_k == 1 or b_n != 1

    @functools.cached_property
    def load_bytes(self) -> tuple[int, int]:
        """The widest loads of A and B."""
        if self.vector_bytes:
            return self.vector_bytes
        (a_m, a_k), (b_k, b_n) = self.strides
        a_item, b_item = ITEM_BYTES[self.a_dtype], ITEM_BYTES[self.b_dtype]
        return _load_bytes(a_item, self.m, a_m, a_k), _load_bytes(b_item, self.n, b_n, b_k)

    @property
    def operand_bytes(self) -> tuple[int, int]:
        a_item, b_item = self.item_bytes
        return int(self.batch * self.m * self.k * a_item), int(self.batch * self.k * self.n * b_item)

    @property
    def product_item_bytes(self) -> int:
        return 4 if self.dtype == "int8" else max(ITEM_BYTES[self.dtype], 2)

    @property
    def product_elements(self) -> int:
        return self.batch * self.m * self.n

    @functools.cached_property
    def fused(self) -> Epilogue:
        item = self.product_item_bytes
        vector = math.gcd(self.n, VECTOR_BYTES // item)
        return self.epilogue or Epilogue(write_bytes=item, widest_bytes=item, vector_elements=vector)


def _load_bytes(item_bytes: int, extent: int, outer_stride: int, k_stride: int) -> int:
    if k_stride == 1:
        return math.gcd(VECTOR_BYTES, outer_stride * item_bytes)
    if outer_stride == 1:
        return math.gcd(VECTOR_BYTES, k_stride * item_bytes, extent * item_bytes)
    return item_bytes


def _require_positive(record: object, *fields: str) -> None:
    for field in fields:
        value = getattr(record, field)
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{type(record).__name__}.{field} must be a positive integer, not {value!r}")


@dataclass(frozen=True)
class Tile:
    """One block's share of the product, the depth of its load pipeline, and its warps."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    warps: int

    def __post_init__(self) -> None:
        _require_positive(self, "block_m", "block_n", "block_k", "stages", "warps")

    def __str__(self) -> str:
        return f"{self.block_m}x{self.block_n}x{self.block_k}, {self.stages} stages, {self.warps} warps"

    def blocks(self, problem: Matmul) -> int:
        return problem.batch * ceil_div(problem.m, self.block_m) * ceil_div(problem.n, self.block_n)


@dataclass(frozen=True)
class MatmulSchedule:
    tile: Tile
    instruction: str
    group_m: int = 1
    """Blocks walk down this many rows of tiles before moving right, so that a wave's operands stay in L2."""
    epilogue_slices: int = 1
    """The epilogue runs on this many column slices of the tile in turn, to hold fewer registers."""
    peel_tail: bool = False
    """The last, partial step along K runs after the loop, which then needs no mask."""
    accumulators: int = 1
    """The tile's columns are shared out among this many."""
    awaited: bool = False
    """Each step waits for its wgmmas, so that the next may overwrite what they read."""

    def __str__(self) -> str:
        parts = [f"{self.instruction} {self.tile}"]
        if self.accumulators > 1:
            parts.append(f"{self.accumulators} accumulators")
        if self.epilogue_slices > 1:
            parts.append(f"epilogue in {self.epilogue_slices} slices")
        if self.peel_tail:
            parts.append("peeled tail")
        if self.awaited:
            parts.append("each step awaited")
        return ", ".join(parts)


def instructions_for(problem: Matmul, target: Target) -> list[Instruction]:
    """The target's instructions for this problem's dtype, the fastest first."""
    if problem.split:
        return _for_split_float32(target)
    dtype = "tf32" if problem.tf32 and problem.dtype == "float32" else problem.dtype
    if not (found := target.instructions_for(dtype)):
        raise NothingFits(f"{target.chip.name} has no matrix instruction for {dtype}")
    return found


def _for_split_float32(target: Target) -> list[Instruction]:
    return [replace(x, tflops=x.tflops / SPLIT_PRODUCTS) for x in target.instructions_for("bfloat16")]


def gains_from_split_float32(target: Target) -> bool:
    """Splitting the operands takes time too, so the tensor cores need a lead of a half."""
    parts, whole = _for_split_float32(target), target.instructions_for("float32")
    return bool(parts and whole) and parts[0].tflops >= 1.5 * whole[0].tflops


def in_groups(rows: int, groups: int) -> tuple[int, int]:
    """If each row goes to a group at random: how many groups get any, and the rows that a tile should hold.

    That is the mean and one deviation more, since a group that outgrows its tiles takes another.
    """
    used = max(round(groups * (1 - (1 - 1 / groups) ** rows)), 1)
    mean = rows / used
    return used, min(math.ceil(mean + math.sqrt(mean - 1)), rows)


def instruction_for(problem: Matmul, tile: Tile, target: Target) -> Instruction:
    """The instruction that Triton uses for a tile: the fastest whose shape and warps divide it."""
    for instruction in instructions_for(problem, target):
        m, n, _ = instruction.shape
        if tile.block_m % m == 0 and tile.block_n % n == 0 and tile.warps % instruction.warps == 0:
            return instruction
    raise NothingFits(f"no matrix instruction of {target.chip.name} divides a tile of {tile}")


def takes_planes(planes: int, depth: int, instruction: str) -> bool:
    """Whether a step of packed weights is one product for each code of an item.

    Only mma.sync takes both operands from registers, where A's columns can be dealt out.
    """
    return instruction == "mma.sync" and 0 < planes <= depth // SMALLEST_SIDE


def awaits_steps(problem: Matmul, instruction: Instruction) -> bool:
    """Only wgmma reads registers after its instruction has passed."""
    return problem.awaited and instruction.name == "wgmma"
