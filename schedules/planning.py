"""Decide how a matmul runs: with aligned copies, with K split over blocks, or in the vendor's library."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from schedules import chain, gemv, margins, persistent
from schedules.cost import estimate, predict_us
from schedules.fitting import deduce, leaves_bandwidth, streams_weights
from schedules.main_loops import MAIN_LOOPS
from schedules.matmul import Epilogue, Matmul, Tile
from schedules.target import Target
from schedules.times import Bound, Estimate, dram_us, streaming_us
from schedules.units import ITEM_BYTES, VECTOR_BYTES, ceil_div, clamp, round_up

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
    share: float = 1
    """Its margin: it is chosen if it takes no more than this share of a plain plan's time."""


@functools.lru_cache(maxsize=4096)
def plan_ours(
    problem: Matmul,
    target: Target,
    may_copy: bool = False,
    may_split: bool = False,
    main_loops: tuple[str, ...] = (),
    gluon: bool = False,
) -> Plan:
    """Edges are padded virtually, by masks. Only an operand that forces narrow loads is worth a copy.

    `main_loops` are those that the nest allows, if its operands are aligned.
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
            allowed = tuple(x for x in main_loops if splits == 1 or not MAIN_LOOPS[x].persistent_on)
            _, tile, kernel = best_main_loop(piece, target, allowed, gluon)
            us = copies_us + kernel.us + (splits > 1) * _second_stage_us(problem, splits, target)
            share = margins.COPY.share ** (copy_a or copy_b) * _split_share(piece, tile, splits, target)
            plans.append(Plan(us, (copy_a, copy_b), splits=splits, bound=kernel.bound, share=share))
    return _best(plans)


def _split_share(piece: Matmul, tile: Tile, splits: int, target: Target) -> float:
    """A matmul that streams its weights is split to fill the chip. Elsewhere, avoid splits."""
    if not streams_weights(piece, target):
        return margins.SPLIT_K.share if splits > 1 else 1
    if leaves_bandwidth(piece, tile, target):
        return margins.SPLIT_K.share
    return 1 / margins.FEWER_LAUNCHES.share if splits > 1 else 1


@functools.lru_cache(maxsize=4096)
def best_main_loop(
    problem: Matmul, target: Target, allowed: tuple[str, ...], gluon: bool
) -> tuple[str, Tile, Estimate]:
    """Of pointers and the `allowed` ones. The price decides, unless `gluon` asks for a hand-built one."""
    tiles = {"pointers": deduce(problem, target).tile}
    for name in (name for name, loop in MAIN_LOOPS.items() if name in allowed and loop.persistent_on):
        # A persistent kernel fills its multiprocessor, and a step of decoding has to share that.
        crowds = chain.leaving_room(problem.m, target) != target and not (gluon and MAIN_LOOPS[name].by_hand)
        if not (crowds or persistent.refusal(problem, target, name) or target.bars({name})):
            tiles[name] = persistent.candidates(problem, target, name)[0].tile
    if "gemv" in allowed and not (gemv.refusal(problem, target) or target.bars({"gemv"})):
        tiles["gemv"] = gemv.candidates(problem, target)[0].tile
    kernels = {name: estimate(problem, tile, target, main_loop=name) for name, tile in tiles.items()}
    asked_for = [name for name in tiles if gluon and MAIN_LOOPS[name].by_hand]
    best = min(asked_for or tiles, key=lambda name: kernels[name].us * MAIN_LOOPS[name].handicap)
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
    count = ceil_div(problem.k, k)
    return replace(problem, k=k, batch=count, pieces=count, epilogue=partial, group_n=1, reduced_n=1)


def _second_stage_us(problem: Matmul, splits: int, target: Target) -> float:
    element_bytes = 4 * splits + problem.fused.read_bytes + problem.fused.write_bytes
    return chain.chained_us(streaming_us(problem.product_elements * element_bytes, target), target)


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
    padded = Plan(padded_us, copies, (pad_m, pad_n, pad_k), share=margins.COPY.share ** any(copies))
    return _best([as_is, padded])


def _copies_us(problem: Matmul, copies: tuple[bool, bool], target: Target) -> float:
    return sum(streaming_us(2 * size, target) for size in itertools.compress(problem.operand_bytes, copies))


def _best(plans: list[Plan]) -> Plan:
    return min(plans, key=lambda plan: plan.predicted_us / plan.share)
