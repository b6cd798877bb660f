"""Decide which operands get an aligned copy, and whether a matmul is worth taking from the library."""

import itertools
from dataclasses import dataclass, replace

from schedules.cost import dram_us, predict_us, streaming_us
from schedules.fitting import deduce
from schedules.matmul import Matmul
from schedules.target import Target
from schedules.units import VECTOR_BYTES, round_up

_CLAIM_MARGIN = 0.95

_PADDING_MARGIN = 1.1
"""Copies cost memory too, so they have to win by this factor."""


@dataclass(frozen=True)
class Unfused:
    """What Inductor would spend on the epilogue if the library computed the product."""

    launches: int = 0
    moved_bytes: float = 0


@dataclass(frozen=True)
class Plan:
    """One way to compute a product, with its predicted time, copies included."""

    predicted_us: float
    copies: tuple[bool, bool] = (False, False)
    """Whether A and B are first copied to aligned, zero-padded buffers."""
    padded: tuple[bool, bool, bool] = (False, False, False)
    """For the library, which has no masks: whether M, N and K themselves grow."""


def plan_ours(problem: Matmul, target: Target) -> Plan:
    """Edges are padded virtually, by masks. Only an operand that forces narrow loads is worth a copy."""
    plans = []
    choices = [(False, True) if width < VECTOR_BYTES else (False,) for width in problem.load_bytes]
    for copy_a, copy_b in itertools.product(*choices):
        a_bytes, b_bytes = problem.load_bytes
        widths = VECTOR_BYTES if copy_a else a_bytes, VECTOR_BYTES if copy_b else b_bytes
        aligned = replace(problem, vector_bytes=widths)
        kernel_us = predict_us(aligned, deduce(aligned, target).tile, target)
        plans.append(Plan(kernel_us + _copies_us(problem, (copy_a, copy_b), target), (copy_a, copy_b)))
    return _best(plans)


def plan_library(problem: Matmul, unfused: Unfused, target: Target) -> Plan:
    """The library's fast kernels need whole vectors along every contiguous dimension, the product's too."""
    epilogue_us = unfused.launches * target.rates.launch_us + dram_us(unfused.moved_bytes, target)
    as_is = Plan(predict_us(problem, None, target) + epilogue_us)

    vector = VECTOR_BYTES // problem.item_bytes[0]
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
    return _best([as_is, Plan(padded_us, copies, (pad_m, pad_n, pad_k))])


def _copies_us(problem: Matmul, copies: tuple[bool, bool], target: Target) -> float:
    return sum(streaming_us(2 * size, target) for size in itertools.compress(problem.operand_bytes, copies))


def _best(plans: list[Plan]) -> Plan:
    return min(plans, key=lambda plan: plan.predicted_us * (_PADDING_MARGIN if any(plan.copies) else 1))


def worth_taking(ours: Plan, library: Plan, target: Target) -> bool:
    """Take what is predicted to win, and what is so small that the launch is most of its time.

    The second kind cannot lose much on the device, and its launch costs the host less than the library's.
    """
    launch_bound = ours.predicted_us <= 2 * target.rates.launch_us
    return launch_bound or ours.predicted_us <= _CLAIM_MARGIN * library.predicted_us
