"""Fit the cost model's constants to timings, by running the model's own formulas on arrays.

Timings taken within a stream say how fast the machine is, and are fitted first. Single launches come from
some other machine, so they are fitted with that level held still, and only their ratios count.
"""

import collections
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from inductor_ext.calibrate import extremes
from inductor_ext.calibrate.timings import Timing
from schedules import cost, reduction, work
from schedules.copy import Copy
from schedules.matmul import Matmul
from schedules.target import Rates, Target
from schedules.times import streaming_us
from schedules.vendor import library


class Prior(NamedTuple):
    """A constant's plausible value, and the range in which it keeps its meaning."""

    value: float
    low: float = 1e-6
    high: float = 1e6


LEVEL_PRIORS = {
    "launch_us": Prior(2),
    "dram_share": Prior(0.85, high=0.93),
    "library_start_us": Prior(0.6),
    "library_loop_us": Prior(4),
    "library_split_k": Prior(2000),
    "library_dram_share": Prior(0.95, high=1),
    "library_short_share": Prior(0.9, 0.4, 1.1),
    "library_long_share": Prior(0.85, 0.4, 1),
    "library_settle_us": Prior(500),
    "library_ending_k": Prior(128),
    "library_overlap_order": Prior(3, 1, 8),
}
"""How fast the machine streams, and how fast the library multiplies aligned operands on tensor cores."""

RATIO_PRIORS = {
    "dram_partial_line_cost": Prior(0.3),
    "load_latency_us": Prior(0.6),
    "l2_latency_share": Prior(0.6, high=0.9),
    "l2_gb_per_s_per_multiprocessor": Prior(80, high=128),
    "l2_partial_line_cost": Prior(0.4, high=1),
    "l2_reach": Prior(0.7, high=2),
    "drift_share": Prior(0.1, high=1),
    "store_gb_per_s_per_multiprocessor": Prior(50, high=64),
    "partial_sector_cost": Prior(0.5),
    "shared_gb_per_s_per_multiprocessor": Prior(200, high=256),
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
    "library_fma_share": Prior(0.8, high=1),
    "library_narrow_share": Prior(0.6, high=1),
    "library_scalar_share": Prior(0.3, high=1),
    "library_unaligned_memory_share": Prior(0.3, high=1),
    "timer_us": Prior(3),
    "flush_share": Prior(0.1, high=1),
    "table_slowdown": Prior(1),
    "table_library_start_us": Prior(1),
}
"""How tiles, alignments and dtypes compare, and how single launches were timed."""

_NOISE = 0.1
"""An error in log time beyond this counts linearly, so that a few outliers do not steer the fit."""
_LEVEL_NOISE = 0.03
"""The same for the level. It is small, to follow the usual run and not those that the power limit slowed."""
_CLOSE_CALL = 0.025
"""Predictions within about this share of the lowest all count as chosen, which makes the regret smooth."""
_PROBLEM_WEIGHT, _REGRET_WEIGHT, _PRIOR_WEIGHT, _LEVEL_PRIOR_WEIGHT = 2.5, 1.5, 0.4, 0.03
_OTHER_DTYPES_WEIGHT, _LONE_LIBRARY_WEIGHT, _SMALL_WEIGHT_WEIGHT = 0.4, 0.3, 0.3
_TOLERANCE, _MOST_STEPS = 1e-4, 40

Errors = Callable[[Rates], np.ndarray]


def _stacked(rows: Sequence[Any]) -> Any:
    """Nested tuples of numbers become one such tuple of arrays."""
    if not isinstance(rows[0], tuple):
        return np.array(rows, dtype=float)
    columns = [_stacked(column) for column in zip(*rows, strict=True)]
    return type(rows[0])(*columns) if hasattr(rows[0], "_fields") else tuple(columns)


class Predictor:
    """Predicts what each timing would have read, under any constants and with no speed limit."""

    def __init__(self, timings: Sequence[Timing], target: Target) -> None:
        self._target, self._timings = target, timings
        counted: dict[tuple[Callable, bool], list[tuple[int, Any]]] = collections.defaultdict(list)
        self._others: list[int] = []
        for index, timing in enumerate(timings):
            problem = timing.problem
            if not isinstance(problem, Matmul):
                self._others.append(index)
            elif timing.is_library:
                counted[library.times_us, timing.alone].append((index, library.count(problem, target)))
            else:
                counts = work.count(problem, timing.choice, target)
                counted[cost.times_us, timing.alone].append((index, counts))
        self._formulas = [
            (formula, alone, np.array([index for index, _ in rows]), _stacked([counts for _, counts in rows]))
            for (formula, alone), rows in counted.items()
        ]
        self._alone = np.array([timing.alone for timing in timings])
        self._older_library = np.array([timing.alone and timing.is_library for timing in timings])
        cold_bytes = [min(each.moved_bytes, target.chip.l2_bytes) if each.alone else 0 for each in timings]
        self._flush_us = np.array(cold_bytes) / (target.rates.dram_gb_per_s * 1e3)

    def __call__(self, rates: Rates) -> np.ndarray:
        us = self._alone * rates.timer_us + self._flush_us * rates.flush_share
        us += self._older_library * rates.table_library_start_us
        tables_machine = replace(
            rates,
            dram_share=rates.dram_share / rates.table_slowdown,
            sustained_share=rates.sustained_share / rates.table_slowdown,
        )
        for formula, alone, indices, counts in self._formulas:
            us[indices] += formula(counts, tables_machine if alone else rates)[0]
        target = replace(self._target, rates=rates)
        for index in self._others:
            problem, choice = self._timings[index].problem, self._timings[index].choice
            if isinstance(problem, Copy):
                us[index] += streaming_us(problem.moved_bytes, target)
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
    return work.count(problem, timing.choice, target) is not None


def _importance(group: list[Timing]) -> float:
    problem = group[0].problem
    if not isinstance(problem, Matmul):
        return 1
    weight = 1 if problem.item_bytes == (2, 2) else _OTHER_DTYPES_WEIGHT
    return weight * (_LONE_LIBRARY_WEIGHT if len(group) == 1 and group[0].alone else 1)


def _robust(error: np.ndarray, noise: float) -> np.ndarray:
    return error / np.sqrt(np.sqrt(1 + (error / noise) ** 2))


def _level_errors(timings: Sequence[Timing], target: Target) -> Errors:
    predict, measured = Predictor(timings, target), np.log([timing.us for timing in timings])
    maybe_warm = np.array([each.is_library and not each.has_large_weight for each in timings])
    weight = np.where(maybe_warm, _SMALL_WEIGHT_WEIGHT, 1)
    return lambda rates: _robust(weight * (np.log(predict(rates)) - measured), _LEVEL_NOISE)


def _ratio_errors(timings: Sequence[Timing], target: Target) -> Errors:
    """Three kinds of error: a problem's level, its choices' times against each other, and the regret.

    The second is weighted towards the fast choices, since a slow one only has to be known as slow.
    """
    by_problem = collections.defaultdict(list)
    for timing in timings:
        # A table's library is an older one, so it says nothing of how today's compares with a tile.
        by_problem[timing.problem, timing.alone, timing.alone and timing.is_library].append(timing)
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

    def expected_regret(predicted: np.ndarray, lost: np.ndarray) -> np.ndarray:
        chosen = np.exp((np.minimum.reduceat(predicted, starts)[group] - predicted) / _CLOSE_CALL)
        return _REGRET_WEIGHT * importance * np.sqrt(mean(lost, chosen) + _CLOSE_CALL / 2)

    def errors(rates: Rates) -> np.ndarray:
        predicted = np.log(predict(rates))
        level = mean(predicted - measured, weight**2)
        return np.concatenate(
            [
                _PROBLEM_WEIGHT * importance * _robust(level, _NOISE),
                importance[group] * weight * _robust(predicted - measured - level[group], _NOISE),
                expected_regret(predicted, regret),
                expected_regret(predicted + 100 * ~ours, np.maximum(behind, 0)),
            ]
        )

    return errors


def _sets_the_level(timing: Timing, target: Target) -> bool:
    """A kernel that only streams, or the library's aligned 16-bit product, timed within a stream."""
    if timing.alone or not isinstance(timing.problem, Matmul):
        return not timing.alone
    counted = library.count(timing.problem, target)
    return (
        timing.is_library and timing.problem.item_bytes == (2, 2) and not (counted.narrow or counted.scalar)
    )


def with_constants(target: Target, constants: dict[str, float]) -> Target:
    return replace(target, rates=replace(target.rates, **constants))


def fit(timings: Sequence[Timing], target: Target, near_target: bool = False) -> dict[str, float]:
    """The constants that these timings constrain.

    It starts from the priors, so the result is repeatable. `near_target` takes the target's own constants for
    the plausible ones instead, which suits timings that are too few to stand alone.
    """
    in_stream = [each for each in timings if not (each.alone or each.dependent)]
    found = extremes.tensor_share(in_stream, target) | extremes.speed_shares(in_stream, target)
    dependent = [each for each in timings if each.dependent]
    timings = [each for each in timings if each.is_plain and usable(each, target)]
    if not timings:
        raise ValueError(f"there are too few timings of {target.chip.name} to fit to")
    level_priors, ratio_priors = (
        _centred_on(target.rates, priors) if near_target else priors
        for priors in (LEVEL_PRIORS, RATIO_PRIORS)
    )
    if level := [each for each in timings if _sets_the_level(each, target)]:
        priors = dict(level_priors)
        if all(each.is_library for each in level):
            # The library's own start and share of the bandwidth cannot be told from the chip's.
            del priors["launch_us"], priors["dram_share"]
            found |= extremes.dram_share(level, target)
        start = with_constants(target, found)
        found |= _solve(_level_errors(level, start), start.rates, priors, _LEVEL_PRIOR_WEIGHT)
        found |= extremes.library_lead(level, with_constants(target, found))

    if rest := [each for each in timings if not (each.is_library and _sets_the_level(each, target))]:
        start = with_constants(target, found)
        found |= _solve(_ratio_errors(rest, start), start.rates, ratio_priors, _PRIOR_WEIGHT)
    found |= extremes.chained_launch(dependent, in_stream, with_constants(target, found))
    found |= extremes.nested_share(in_stream, with_constants(target, found))
    return {name: float(f"{value:.4g}") for name, value in found.items()}


def _centred_on(rates: Rates, priors: dict[str, Prior]) -> dict[str, Prior]:
    """A constant of zero has no logarithm, and keeps its prior. The solver cannot start on a bound."""
    return {
        name: prior._replace(
            value=float(np.clip(getattr(rates, name) or prior.value, 1.01 * prior.low, 0.99 * prior.high))
        )
        for name, prior in priors.items()
    }


def _solve(errors: Errors, rates: Rates, priors: dict[str, Prior], prior_weight: float) -> dict[str, float]:
    """Least squares over the logarithms of those constants that move any error."""
    start = replace(rates, **{name: prior.value for name, prior in priors.items()})
    at_start = errors(start)
    nudged = {name: replace(start, **{name: prior.value * 0.9}) for name, prior in priors.items()}
    names = [name for name in priors if np.any(errors(nudged[name]) != at_start)]
    if not names:
        return {}
    centre, low, high = np.log([priors[name] for name in names]).T

    def constants(offsets: np.ndarray) -> dict[str, float]:
        return dict(zip(names, np.exp(centre + offsets).tolist(), strict=True))

    def residuals(offsets: np.ndarray) -> np.ndarray:
        return np.concatenate([errors(replace(start, **constants(offsets))), prior_weight * offsets])

    bounds = low - centre, high - centre
    solution = least_squares(
        residuals, np.zeros(len(names)), bounds=bounds, ftol=_TOLERANCE, max_nfev=_MOST_STEPS
    )
    return constants(solution.x)
