"""Decide how a matmul runs: with aligned copies, with K split over blocks, or in the vendor's library."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from schedules import persistent
from schedules.cost import Bound, Estimate, dram_us, estimate, predict_us, streaming_us
from schedules.fitting import deduce, leaves_bandwidth, streams_weights
from schedules.matmul import Epilogue, Matmul, Tile
from schedules.speed_limit import MainLoop
from schedules.target import Target
from schedules.units import ITEM_BYTES, VECTOR_BYTES, ceil_div, clamp, round_up

_MEMORY_BOUND_DOUBT = 0.5
"""Where memory is the bound, the library has less room to beat its prediction: this share of its lead."""
_DOUBT_US = 0.5
"""What its fixed cost varies by from shape to shape, which is more than a share of a short launch covers."""
_BARE_MARGIN, _BARE_COMPUTE_MARGIN = 0.9, 0.8
"""The share of Inductor's predicted time that ours must stay under if nothing is fused. All of such a gain
is the model's word against a tuned library, and where arithmetic is the limit that is worth least."""
_UNFITTED_MARGIN = 0.9
"""A further factor, for a GPU whose constants are borrowed."""

_COPY_MARGIN, _SPLIT_MARGIN = 1.1, 1.3
"""Both cost memory too, so they have to win by these factors. The model is also known to overprice a few
blocks with a long K, which is what a split is compared with."""
_TMA_MARGIN = 1.02
"""Descriptors cost time on the host, and a persistent kernel leaves no room for the next one to start."""
_MOST_SPLITS, _SHORTEST_PIECE = 64, 256
PIECE_GRANULE = 128
"""The pieces of a split K are multiples of this, which keeps their steps whole."""


@dataclass(frozen=True)
class Unfused:
    """What Inductor would spend around the product if the library computed it."""

    launches: float = 0
    moved_bytes: float = 0

    def __add__(self, other: "Unfused") -> "Unfused":
        return Unfused(self.launches + other.launches, self.moved_bytes + other.moved_bytes)

    def __sub__(self, other: "Unfused") -> "Unfused":
        return Unfused(self.launches - other.launches, self.moved_bytes - other.moved_bytes)

    def us(self, target: Target) -> float:
        return self.launches * streaming_us(0, target) + dram_us(self.moved_bytes, target)


@dataclass(frozen=True)
class Plan:
    """One way to compute a product, with its predicted time, all its launches included."""

    predicted_us: float
    copies: tuple[bool, bool] = (False, False)
    """Whether A and B are first copied to aligned, zero-padded buffers."""
    padded: tuple[bool, bool, bool] = (False, False, False)
    """For the library, which has no masks: whether M, N and K themselves grow."""
    splits: int = 1
    """Into how many pieces K is cut. A second launch adds their products up, in a fixed order."""
    bound: Bound = "compute"
    main_loop: MainLoop = "pointers"
    handicap: float = 1
    """How much faster than another it has to be predicted to be chosen."""


@functools.lru_cache(maxsize=4096)
def plan_ours(
    problem: Matmul,
    target: Target,
    may_copy: bool = False,
    may_split: bool = False,
    main_loops: tuple[MainLoop, ...] = (),
) -> Plan:
    """Edges are padded virtually, by masks. Only an operand that forces narrow loads is worth a copy.

    `main_loops` are those that the nest allows beside pointers, if its operands are aligned.
    """
    plans = []
    choices = [
        (False, True) if may_copy and width < VECTOR_BYTES else (False,) for width in problem.load_bytes
    ]
    for copy_a, copy_b in itertools.product(*choices):
        a_bytes, b_bytes = problem.load_bytes
        widths = VECTOR_BYTES if copy_a else a_bytes, VECTOR_BYTES if copy_b else b_bytes
        aligned, copies_us = (
            replace(problem, vector_bytes=widths),
            _copies_us(problem, (copy_a, copy_b), target),
        )
        for splits in _splits(problem, target) if may_split else (1,):
            piece = aligned if splits == 1 else _piece(aligned, splits)
            main_loop, tile, kernel = best_main_loop(piece, target, main_loops if splits == 1 else ())
            us = copies_us + kernel.us + (splits > 1) * _second_stage_us(problem, splits, target)
            handicap = _COPY_MARGIN ** (copy_a or copy_b) * _split_handicap(piece, tile, splits, target)
            plans.append(
                Plan(
                    us,
                    (copy_a, copy_b),
                    splits=splits,
                    bound=kernel.bound,
                    main_loop=main_loop,
                    handicap=handicap,
                )
            )
    return _best(plans)


def _split_handicap(piece: Matmul, tile: Tile, splits: int, target: Target) -> float:
    """A matmul that streams its weights is split to fill the chip. Elsewhere, avoid splits."""
    is_avoided = leaves_bandwidth(piece, tile, target) if streams_weights(piece, target) else splits > 1
    return _SPLIT_MARGIN if is_avoided else 1


def best_main_loop(
    problem: Matmul, target: Target, others: tuple[MainLoop, ...]
) -> tuple[MainLoop, Tile, Estimate]:
    """The ring is only among the `others` on request, and is then taken. Otherwise the price decides.

    Where a calibration trusts the ring, it competes wherever TMA does.
    """
    tiles: dict[MainLoop, Tile] = {"pointers": deduce(problem, target).tile}
    rivals: tuple[MainLoop, ...] = ("tma", "ring") if "tma" in others and target.trusts("ring") else others
    for loop in rivals:
        if not (persistent.refusal(problem, target, loop) or target.bars({loop})):
            tiles[loop] = persistent.candidates(problem, target, loop)[0].tile
    kernels = {loop: estimate(problem, tile, target, main_loop=loop) for loop, tile in tiles.items()}
    best = min(tiles, key=lambda loop: kernels[loop].us * _TMA_MARGIN ** (loop != "pointers"))
    if "ring" in others and "ring" in tiles:
        best = "ring"
    return best, tiles[best], kernels[best]


def _splits(problem: Matmul, target: Target) -> list[int]:
    """No split, and those that give each multiprocessor one large tile, or one or two small ones."""
    large, small = (ceil_div(problem.m, side) * ceil_div(problem.n, side) for side in (128, 64))
    chip, most = target.chip.multiprocessors, min(_MOST_SPLITS, problem.k // _SHORTEST_PIECE)
    return sorted(
        {1, *(clamp(count, 1, max(most, 1)) for count in (chip // large, chip // small, 2 * chip // small))}
    )


def _piece(problem: Matmul, splits: int) -> Matmul:
    """The second stage has the epilogue, so the first one's tiles may be narrow."""
    partial = Epilogue(write_bytes=4, widest_bytes=4, vector_elements=math.gcd(problem.n, 4))
    k = round_up(ceil_div(problem.k, splits), PIECE_GRANULE)
    return replace(problem, k=k, batch=ceil_div(problem.k, k), epilogue=partial, group_n=1, reduced_n=1)


def _second_stage_us(problem: Matmul, splits: int, target: Target) -> float:
    element_bytes = 4 * splits + problem.fused.read_bytes + problem.fused.write_bytes
    return streaming_us(problem.product_elements * element_bytes, target)


@functools.lru_cache(maxsize=4096)
def plan_library(problem: Matmul, unfused: Unfused, target: Target) -> Plan:
    """The library's fast kernels need whole vectors along every contiguous dimension, the product's too."""
    epilogue_us = unfused.us(target)
    as_is = Plan(predict_us(problem, None, target) + epilogue_us)

    vector = VECTOR_BYTES // ITEM_BYTES[problem.a_dtype]
    a_along_k, b_along_k = problem.along_k
    pad_m = not a_along_k and problem.m % vector > 0
    pad_n = problem.n % vector > 0
    pad_k = (a_along_k or b_along_k) and problem.k % vector > 0
    a_bytes, b_bytes = problem.load_bytes
    copies = pad_m or pad_k or a_bytes < VECTOR_BYTES, pad_n or pad_k or b_bytes < VECTOR_BYTES
    aligned = replace(problem, n=round_up(problem.n, vector), vector_bytes=(VECTOR_BYTES, VECTOR_BYTES))
    padded_us = predict_us(aligned, None, target) + _copies_us(problem, copies, target) + epilogue_us
    if (pad_m or pad_n) and unfused == Unfused():
        # With no epilogue to do it in passing, cutting the padding off the product is one more copy.
        padded_us += streaming_us(2 * problem.product_elements * problem.product_item_bytes, target)
    return _best(
        [as_is, Plan(padded_us, copies, (pad_m, pad_n, pad_k), handicap=_COPY_MARGIN ** any(copies))]
    )


def _copies_us(problem: Matmul, copies: tuple[bool, bool], target: Target) -> float:
    return sum(streaming_us(2 * size, target) for size in itertools.compress(problem.operand_bytes, copies))


def _best(plans: list[Plan]) -> Plan:
    return min(plans, key=lambda plan: plan.predicted_us * plan.handicap)


def worth_taking(ours: Plan, inductors_us: float, fuses: bool, target: Target) -> bool:
    """Ours must still win on a shape where the library beats its prediction. A saved launch is sure."""
    if ours.bound == "launch":
        return ours.predicted_us <= inductors_us
    compute_bound = ours.bound == "compute"
    margin = 1 - target.rates.library_lead_share * (1 if compute_bound else _MEMORY_BOUND_DOUBT)
    if not fuses:
        margin = min(margin, _BARE_COMPUTE_MARGIN if compute_bound else _BARE_MARGIN)
    if not target.fitted:
        margin *= _UNFITTED_MARGIN
    return ours.predicted_us <= margin * inductors_us - _DOUBT_US
