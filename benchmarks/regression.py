"""Fit the cost model's constants to timings, by running the model's own formulas on arrays."""

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timings import Timing
from schedules import cost, library, reduction, work
from schedules.copy import Copy
from schedules.matmul import Matmul, instructions_for
from schedules.target import Rates, Target


class Prior(NamedTuple):
    """A constant's plausible value, and the range in which it keeps its meaning."""

    value: float
    low: float = 1e-6
    high: float = 1e6


PRIORS = {
    "launch_us": Prior(2),
    "dram_share": Prior(0.85, high=0.93),
    "dram_partial_line_cost": Prior(0.3),
    "load_latency_us": Prior(0.6),
    "l2_latency_share": Prior(0.6, high=0.9),
    "l2_gb_per_s_per_multiprocessor": Prior(80, high=128),
    "l2_partial_line_cost": Prior(0.4, high=1),
    "l2_reach": Prior(0.7, high=2),
    "drift_share": Prior(0.1, high=1),
    "store_gb_per_s_per_multiprocessor": Prior(50, high=128),
    "partial_sector_cost": Prior(0.5),
    "shared_gb_per_s_per_multiprocessor": Prior(200, high=256),
    "sustained_share": Prior(0.75, high=1),
    "warp_step_ns": Prior(3),
    "vector_load_ns": Prior(1),
    "narrow_load_ns": Prior(2),
    "scalar_load_us": Prior(0.02),
    "fma_operand_ns": Prior(0.5),
    "bank_conflict_ns": Prior(1),
    "convert_ns": Prior(0.02),
    "restage_ns": Prior(0.02),
    "transpose_ns": Prior(0.05),
    "spill_ns": Prior(1),
    "epilogue_access_ns": Prior(2),
    "epilogue_element_ns": Prior(0.02),
    "dispatch_ns": Prior(40),
    "block_start_us": Prior(0.3),
    "step_us": Prior(0.02),
    "stage_hold_share": Prior(0.6, high=1),
    "overlap_order": Prior(4, 1, 8),
    "library_start_us": Prior(1),
    "library_tile_us": Prior(0.3),
    "library_split_us": Prior(3),
    "library_gb_per_s_per_multiprocessor": Prior(70),
    "library_dram_share": Prior(0.95, high=1),
    "library_ramp_share": Prior(1),
    "library_tail_share": Prior(0.7, high=1),
    "library_fma_share": Prior(0.8, high=1),
    "library_narrow_share": Prior(0.6, high=1),
    "library_scalar_share": Prior(0.3, high=1),
    "timer_us": Prior(3),
    "flush_share": Prior(0.1, high=1),
}

_NOISE = 0.1
"""An error in log time beyond this counts linearly, so that a few outliers do not steer the fit."""
_CLOSE_CALL = 0.025
"""Predictions within about this share of the lowest all count as chosen, which makes the regret smooth."""
_LEVEL_WEIGHT, _REGRET_WEIGHT, _PRIOR_WEIGHT = 2.5, 1.5, 0.4
_OTHER_DTYPES_WEIGHT, _LONE_LIBRARY_WEIGHT = 0.4, 0.3
_LEAST_SUSTAINED_SHARE, _OVERHEAD_ROOM = 0.6, 1.03
_PROBE = 1e-4
_MOST_ITERATIONS = 40


def _stacked(rows: Sequence[Any]) -> Any:
    """Nested tuples of numbers become one such tuple of arrays."""
    if not isinstance(rows[0], tuple):
        return np.array(rows, dtype=float)
    columns = [_stacked(column) for column in zip(*rows, strict=True)]
    return type(rows[0])(*columns) if hasattr(rows[0], "_fields") else tuple(columns)


def _moved_bytes(timing: Timing) -> float:
    problem = timing.problem
    assert isinstance(problem, Matmul)
    return sum(problem.operand_bytes) + problem.product_elements * problem.product_item_bytes


class Predictor:
    """Predicts what each timing would have read, under any constants."""

    def __init__(self, timings: Sequence[Timing], target: Target) -> None:
        self._target, self._timings = target, timings
        counted: dict[Callable, list[tuple[int, Any]]] = collections.defaultdict(list)
        self._others: list[int] = []
        for index, timing in enumerate(timings):
            problem = timing.problem
            if not isinstance(problem, Matmul):
                self._others.append(index)
            elif timing.choice is None:
                counted[library.times_us].append((index, library.count(problem, target)))
            else:
                counted[cost.times_us].append((index, work.count(problem, timing.choice, target)))
        self._formulas = [
            (formula, np.array([index for index, _ in rows]), _stacked([counts for _, counts in rows]))
            for formula, rows in counted.items()
        ]
        self._alone = np.array([timing.alone for timing in timings])
        cold_bytes = [min(_moved_bytes(each), target.chip.l2_bytes) if each.alone else 0 for each in timings]
        self._flush_us = np.array(cold_bytes) / (target.rates.dram_gb_per_s * 1e3)

    def __call__(self, rates: Rates) -> np.ndarray:
        us = self._alone * rates.timer_us + self._flush_us * rates.flush_share
        for formula, indices, counts in self._formulas:
            us[indices] += formula(counts, rates)[0]
        target = replace(self._target, rates=rates)
        for index in self._others:
            problem, choice = self._timings[index].problem, self._timings[index].choice
            if isinstance(problem, Copy):
                us[index] += cost.streaming_us(problem.moved_bytes, target)
            elif isinstance(problem, reduction.Reduction):
                us[index] += reduction.predict_us(problem, choice, target)
        return us


def usable(timing: Timing, target: Target) -> bool:
    problem = timing.problem
    if not isinstance(problem, Matmul):
        return True
    if timing.choice is None:
        # With two dtypes the time is mostly that of eager's cast, which is not the library's.
        return problem.a_dtype == problem.b_dtype
    return math.isfinite(cost.predict_us(problem, timing.choice, target))


def _importance(group: list[Timing]) -> float:
    problem = group[0].problem
    if not isinstance(problem, Matmul):
        return 1
    weight = 1 if problem.item_bytes == (2, 2) else _OTHER_DTYPES_WEIGHT
    return weight * (_LONE_LIBRARY_WEIGHT if len(group) == 1 and group[0].alone else 1)


def _errors(timings: Sequence[Timing], target: Target) -> Callable[[Rates], np.ndarray]:
    """Three kinds of error: a problem's level, its choices' times against each other, and the regret.

    The second is weighted towards the fast choices, since a slow one only has to be known as slow.
    """
    by_problem = collections.defaultdict(list)
    for timing in timings:
        if usable(timing, target):
            by_problem[timing.problem, timing.alone].append(timing)
    if not by_problem:
        raise ValueError(f"there are too few timings of {target.chip.name} to fit to")
    groups = list(by_problem.values())
    rows = [timing for group in groups for timing in group]
    predict, measured = Predictor(rows, target), np.log([timing.us for timing in rows])
    group = np.repeat(np.arange(len(groups)), [len(each) for each in groups])
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    importance = np.array([_importance(each) for each in groups])
    ours = np.array([timing.choice is not None for timing in rows])
    regret = measured - np.minimum.reduceat(measured, starts)[group]
    # Where the library is far ahead, our tiles are still weighed against the best of their own.
    behind = measured - np.minimum.reduceat(np.where(ours, measured, np.inf), starts)[group]
    weight = np.where(ours, np.exp(-np.maximum(behind, 0)), 2)

    def mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts)

    def robust(error: np.ndarray) -> np.ndarray:
        return error / np.sqrt(np.sqrt(1 + (error / _NOISE) ** 2))

    def expected_regret(predicted: np.ndarray, lost: np.ndarray) -> np.ndarray:
        chosen = np.exp((np.minimum.reduceat(predicted, starts)[group] - predicted) / _CLOSE_CALL)
        return _REGRET_WEIGHT * importance * np.sqrt(mean(lost, chosen) + _CLOSE_CALL / 2)

    def errors(rates: Rates) -> np.ndarray:
        predicted = np.log(predict(rates))
        level = mean(predicted - measured, weight**2)
        return np.concatenate(
            [
                _LEVEL_WEIGHT * importance * robust(level),
                importance[group] * weight * robust(predicted - measured - level[group]),
                expected_regret(predicted, regret),
                expected_regret(predicted + 100 * ~ours, np.maximum(behind, 0)),
            ]
        )

    return errors


def _best_tensor_share(timings: Sequence[Timing], target: Target) -> float:
    """The highest share of the tensor cores' peak that was measured, with room for overheads."""
    best = 0.0
    for timing in timings:
        if isinstance(problem := timing.problem, Matmul):
            instruction = instructions_for(problem, target)[0]
            if instruction.name != "fma":
                tflops = 2 * problem.product_elements * problem.k / timing.us / 1e6
                best = max(best, tflops / instruction.tflops)
    return best * _OVERHEAD_ROOM


def fit(timings: Sequence[Timing], target: Target) -> dict[str, float]:
    """The constants that these timings constrain. It starts from the priors, so the result is repeatable."""
    errors = _errors(timings, target)
    names = list(PRIORS)
    if all(timing.alone for timing in timings):
        names.remove("launch_us")  # It cannot be told from the timer.
    # Left free, the power limit would give way to other constants and promise rates that nobody has seen.
    ceiling = min(max(_best_tensor_share(timings, target), _LEAST_SUSTAINED_SHARE), 1)
    priors = PRIORS | {"sustained_share": Prior(ceiling, high=ceiling)}
    start = replace(target.rates, **{name: priors[name].value for name in names})
    at_start = errors(start)
    names = [n for n in names if np.any(errors(replace(start, **{n: priors[n].value * 0.9})) != at_start)]
    prior, low, high = np.log([priors[name] for name in names]).T

    def constants(logs: np.ndarray) -> dict[str, float]:
        return dict(zip(names, np.exp(logs).tolist(), strict=True))

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([errors(replace(start, **constants(logs))), _PRIOR_WEIGHT * (logs - prior)])

    found = constants(_least_squares(residuals, prior, low, high))
    return {name: float(f"{value:.4g}") for name, value in found.items()}


def _least_squares(
    residuals: Callable[[np.ndarray], np.ndarray], at: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Levenberg-Marquardt. A variable that pushes against its bound sits out the step."""
    current, damping = residuals(at), 0.01
    for _ in range(_MOST_ITERATIONS):
        slopes = np.array([(residuals(at + _PROBE * unit) - current) / _PROBE for unit in np.eye(len(at))])
        descent = -slopes @ current
        free = ~((at >= high) & (descent > 0) | (at <= low) & (descent < 0))
        curvature = (slopes @ slopes.T)[np.ix_(free, free)]
        while damping < 1e4:
            step = np.zeros_like(at)
            step[free] = np.linalg.solve(curvature + damping * np.diag(np.diag(curvature)), descent[free])
            moved = np.clip(at + np.clip(step, -1, 1), low, high)
            trial = residuals(moved)
            if trial @ trial < current @ current:
                break
            damping *= 4
        else:
            break
        gain = 1 - trial @ trial / (current @ current)
        at, current, damping = moved, trial, damping / 4
        if gain < 1e-4:
            break
    return at
