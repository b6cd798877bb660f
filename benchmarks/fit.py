"""Fit the cost model to timings, and score it on the shapes that the fit did not see."""

import argparse
import collections
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import records
from benchmarks.fitting.rewriting import rewrite
from benchmarks.fitting.timings import held_out, read
from inductor_ext.calibrate import regression
from inductor_ext.calibrate.regression import with_constants
from inductor_ext.calibrate.timings import LARGE_WEIGHT_BYTES, Timing
from schedules.cost import predict_us
from schedules.matmul import Matmul
from schedules.target import Target, target_named

TARGETS = records.ROOT / "schedules" / "targets"
_COLUMNS = "problems", "best tile", "10th percentile", "with library", "tile error", "library error"
_LIBRARY_COLUMNS = "timings", "median error", "90th percentile", "bias"

Row = tuple[str, ...]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="a run's folder or its calibration.jsonl, or a .csv[.gz] table",
    )
    parser.add_argument("--target", help="only this one of the targets in the files")
    parser.add_argument(
        "--write", action="store_true", help="refit to all shapes, and rewrite the target's file"
    )
    arguments = parser.parse_args(argv)
    try:
        found = read(arguments.files)
        names = [name for name in sorted(found) if arguments.target in (None, name)]
        if not names:
            raise ValueError(f"the files hold no timings of {arguments.target or 'any target'}")
        for name in names:
            _refit(found[name], target_named(name), arguments.write)
    except ValueError as error:
        parser.error(str(error))
    return 0


def _refit(timings: list[Timing], target: Target, write: bool) -> None:
    name = target.chip.name
    constants = regression.fit([each for each in timings if not held_out(each.problem)], target)
    unseen = [each for each in timings if held_out(each.problem)]
    print(
        f"\n{name}, on the held-out shapes\n{scores(unseen, with_constants(target, constants))}", flush=True
    )
    if write:
        constants = regression.fit(timings, target)
        table = scores(timings, with_constants(target, constants))
        print(f"\n{name}, fitted to all shapes and scored on them\n{table}", flush=True)
        rewrite(TARGETS / f"{name}.toml", constants, sorted({each.source for each in timings}))


def _kind(timing: Timing) -> str:
    problem = timing.problem
    if not isinstance(problem, Matmul):
        return type(problem).__name__.lower()
    if problem.a_dtype != problem.b_dtype:
        return f"{8 * problem.item_bytes[1]:g}-bit weights"
    return "16-bit" if problem.item_bytes == (2, 2) else "tf32" if problem.tf32 else problem.dtype


def scores(timings: Sequence[Timing], target: Target) -> str:
    """Tables of how well the model chooses, and of how far off it is for the library within a stream."""
    timings = [each for each in timings if each.is_plain]
    recorded = [each for each in timings if each.is_library and not each.alone]
    has_choices = any(each.alone or not each.is_library for each in timings)
    compared = {each.problem for each in timings if not each.is_library}
    tables = []
    if has_choices:
        tables.append(_choices([each for each in timings if each.alone or each.problem in compared], target))
    if recorded:
        tables.append(_library(recorded, target))
    return "\n\n".join(map(_formatted, tables))


def _formatted(rows: Sequence[Row]) -> str:
    return "\n".join(f"{row[0]:15}" + "".join(f"{cell:>17}" for cell in row[1:]) for row in rows)


def library_errors(timings: Sequence[Timing], target: Target) -> tuple[float, float, float]:
    """The median and 90th percentile of the relative error, and the bias: the geometric mean's error."""
    ratios = np.array([predict_us(each.problem, None, target) / each.us for each in timings])
    median, tail = np.quantile(np.abs(ratios - 1), [0.5, 0.9])
    return float(median), float(tail), statistics.geometric_mean(ratios) - 1


def _library(timings: Sequence[Timing], target: Target) -> list[Row]:
    rows: list[Row] = [("library, weight", *_LIBRARY_COLUMNS)]
    for large, sign in ((True, ">="), (False, "<")):
        if ones := [each for each in timings if each.has_large_weight == large]:
            figures = (f"{each:.1%}" for each in library_errors(ones, target))
            rows.append((f"{sign} {LARGE_WEIGHT_BYTES >> 20} MiB", str(len(ones)), *figures))
    return rows


def _choices(timings: Sequence[Timing], target: Target) -> list[Row]:
    """The share of the best speed that the model's choices reach, and its median error in time."""
    by_kind = collections.defaultdict(list)
    for timing in timings:
        by_kind[_kind(timing)].append(timing)
    rows: list[Row] = [("", *_COLUMNS)]
    for kind, ones in sorted(by_kind.items()):
        tiles, either = _shares(ones, target)
        usable = [each for each in ones if regression.usable(each, target)]
        errors = np.abs(regression.Predictor(usable, target)(target.rates) / [each.us for each in usable] - 1)
        vendor = np.array([each.is_library for each in usable], dtype=bool)
        figures = [
            statistics.geometric_mean(tiles) if tiles else None,
            np.quantile(tiles, 0.1) if tiles else None,
            statistics.geometric_mean(either) if either else None,
            *(np.median(errors[which]) if which.any() else None for which in (~vendor, vendor)),
        ]
        count = len(tiles) or len({each.problem for each in ones})
        rows.append((kind, str(count), *("-" if each is None else f"{each:.1%}" for each in figures)))
    return rows


def _shares(timings: Sequence[Timing], target: Target) -> tuple[list[float], list[float]]:
    """For each matmul, the chosen kernel's speed over the best one's: among tiles, and with the library."""
    by_problem = collections.defaultdict(list)
    for timing in timings:
        if isinstance(timing.problem, Matmul):
            by_problem[timing.problem].append(timing)

    def share(problem: Matmul, choices: list[Timing]) -> float:
        chosen = min(choices, key=lambda each: predict_us(problem, each.choice, target))
        return min(each.us for each in choices) / chosen.us

    tiles, either = [], []
    for problem, choices in by_problem.items():
        ours = [each for each in choices if each.choice]
        if len(ours) > 1:
            tiles.append(share(problem, ours))
            if len(ours) < len(choices):
                either.append(share(problem, choices))
    return tiles, either


if __name__ == "__main__":
    sys.exit(main())
