"""Timings to fit the cost model to, from the calibration sweep or from published tables."""

import collections
import csv
import dataclasses
import functools
import gzip
import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import records
from inductor_ext.calibrate.timings import Problem, Timing
from schedules.copy import Copy
from schedules.matmul import Epilogue, Matmul, Prologue, Tile
from schedules.nested import Nested
from schedules.reduction import Reduction, ReductionSchedule
from schedules.target import targets

_PROBLEMS = {"matmul": Matmul, "reduction": Reduction, "copy": Copy, "nested": Nested}
_CHOICES = {"matmul": Tile, "reduction": ReductionSchedule, "nested": Tile}
_TABLES_SOURCE = "github.com/AlnisM/autoheuristic-datasets"
_RECORDINGS_SOURCE = "NVIDIA's aiconfigurator-core"
_HELD_OUT_ONE_IN = 4


def held_out(problem: Problem) -> bool:
    """Decided by the weight's shape, so that it is not fitted to at any number of rows, dtype or layout."""
    if isinstance(problem, Nested):
        return False
    sizes = (problem.n, problem.k) if isinstance(problem, Matmul) else (problem.rows, problem.columns)
    return zlib.crc32(repr(sizes).encode()) % _HELD_OUT_ONE_IN == 0


def to_record(timing: Timing) -> dict:
    """The part of a line of the sweep's file that `read` needs, apart from where it was measured."""
    [kind] = (name for name, cls in _PROBLEMS.items() if isinstance(timing.problem, cls))
    return {
        "kind": kind,
        "problem": dataclasses.asdict(timing.problem),
        "choice": dataclasses.asdict(timing.choice) if timing.choice else None,
        "us": timing.us,
        "strategy": timing.strategy,
        "dependent": timing.dependent,
    }


def read(paths: Iterable[Path]) -> dict[str, list[Timing]]:
    """By target. A folder stands for the sweep's file in it."""
    found = collections.defaultdict(list)
    for path in paths:
        file = path / records.CALIBRATION if path.is_dir() else path
        if not file.is_file():
            raise ValueError(f"there is no file {file}")
        try:
            for name, timing in _sweep(file) if file.suffix == ".jsonl" else _table(file):
                found[name].append(timing)
        except (KeyError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read {file}: {reason}") from error
    return dict(found)


@functools.cache
def _target_named_in(device: str) -> str | None:
    return next((name for name, target in targets().items() if target.is_named_in(device)), None)


def _target_name(device: str) -> str:
    if name := _target_named_in(device):
        return name
    raise ValueError(f"{device} has no file in schedules/targets")


def _sweep(file: Path) -> Iterator[tuple[str, Timing]]:
    for line in records.read(file):
        if not line["measured"]:
            raise ValueError("it comes from a rehearsal, which measures nothing")
        fields: dict[str, Any] = {
            key: tuple(each) if isinstance(each, list) else each for key, each in line["problem"].items()
        }
        if fields.get("feeders"):
            fields["feeders"] = tuple(map(tuple, fields["feeders"]))
        if fields.get("epilogue"):
            fields["epilogue"] = Epilogue(**fields["epilogue"])
        if prologue := fields.get("prologue"):
            fields["prologue"] = Prologue(
                tuple(prologue["operations"]), prologue["running"], tuple(prologue["passes"])
            )
        choice = _CHOICES[line["kind"]](**line["choice"]) if line["choice"] else None
        launch = {key: line[key] for key in ("strategy", "dependent") if key in line}
        device = line["environment"]["device"]
        problem = _PROBLEMS[line["kind"]](**fields)
        yield (
            _target_name(device),
            Timing(problem, choice, line["us"], source=f"the calibration sweep on {device}", **launch),
        )


def _table(file: Path) -> Iterator[tuple[str, Timing]]:
    opener = gzip.open if file.suffix == ".gz" else open
    with opener(file, "rt", encoding="utf-8-sig", newline="") as stream:
        rows = csv.DictReader(stream)
        yield from _recordings(rows) if "us" in (rows.fieldnames or ()) else _single_launches(rows)


def _recordings(rows: Iterable[dict[str, str]]) -> Iterator[tuple[str, Timing]]:
    """The library's `F.linear` in a CUDA graph. Such a table may also hold other GPUs and other dtypes."""
    for row in rows:
        dtype, name = row["dtype"], _target_named_in(row["gpu"])
        if name and dtype in ("float16", "bfloat16"):
            m, n, k = _integers(row, "m", "n", "k")
            if not 0 < (us := float(row["us"])) < math.inf:
                raise ValueError(f"{m}x{n}x{k} is said to take {us} us")
            problem = Matmul(m, n, k, dtype, dtype, (k, 1), (1, k))
            yield name, Timing(problem, None, us, source=_RECORDINGS_SOURCE)


def _single_launches(rows: Iterable[dict[str, str]]) -> Iterator[tuple[str, Timing]]:
    for row in rows:
        us = float(row["ms"]) * 1e3
        # A padded product's time includes copies that the table does not describe.
        if row["impl"] == "padded" or not math.isfinite(us):
            continue
        m, n, k = _integers(row, "m", "n", "k")
        problem = Matmul(
            m,
            n,
            k,
            row["a_dtype"],
            row["b_dtype"],
            _integers(row, "a_stride_m", "a_stride_k"),
            _integers(row, "b_stride_k", "b_stride_n"),
            tf32=row["tf32"] == "1",
        )
        columns = "block_m", "block_n", "block_k", "num_stages", "num_warps"
        tile = Tile(*_integers(row, *columns)) if row["impl"] == "triton" else None
        yield _target_name(row["gpu"]), Timing(problem, tile, us, True, _TABLES_SOURCE)


def _integers(row: dict[str, str], *columns: str) -> Any:
    return tuple(int(row[column]) for column in columns)
