"""Time the kernels of one case under many schedules, for `benchmarks.fit`."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.case import Case
from benchmarks.fitting.timings import Choice, Problem, to_record
from benchmarks.run import ahead, device, watch
from benchmarks.run.worker import Link
from inductor_ext import pipeline
from inductor_ext.cli.timing import time_interleaved
from inductor_ext.region.op import Spec
from inductor_ext.runtime.launch import device_launch
from inductor_ext.runtime.resources import read_resources
from inductor_ext.runtime.toolchain import compile_source
from inductor_ext.simulate.launch import simulate
from inductor_ext.strategies import POINTERS, TMA, Schedule, Strategy
from schedules.copy import Copy
from schedules.fitting import candidates
from schedules.matmul import Matmul, MatmulSchedule
from schedules.target import Target, target_for

_BEST_SCHEDULES, _MOST_SCHEDULES, _REHEARSED_SCHEDULES = 4, 10, 2
_ROUNDS = 5
_TIMES_L2, _MOST_TENSOR_SETS = 4, 32
_TOLERANCE = 0.01
"""Schedules add in different orders, which moves a result by far less than this share of its norm."""

Tensors = Sequence[torch.Tensor]
Run = Callable[..., Any]


class Build(NamedTuple):
    strategy: Strategy
    schedule: Schedule
    dependent: bool = False

    def __str__(self) -> str:
        return f"{self.schedule}" + ", dependent launch" * self.dependent


@torch.no_grad()
def calibrate(case: Case, rehearsal: bool, link: Link) -> Iterator[dict]:
    """A record for each schedule of each kernel that the backend launches, and for the library's product."""
    most, rounds = (_REHEARSED_SCHEDULES, 1) if rehearsal else (_MOST_SCHEDULES, _ROUNDS)
    launches = _launches(case, rehearsal, link)
    built = [kernels_of(spec, tensors[0].get_device(), most) for spec, tensors in launches]
    link.wait_until_alone()
    for (spec, tensors), (problem, runs) in zip(launches, built, strict=True):
        _check(spec, runs, tensors, link)
        link.suspect([spec.name])
        if isinstance(problem, Matmul):
            bare = _bare(problem)
            yield from _timed(bare, {None: torch.matmul}, _operands(bare, tensors[0].device), rounds)
            # The fit compares the timings of equal problems.
            if all(
                getattr(bare, name) == getattr(problem, name)
                for name in ("item_bytes", "load_bytes", "fused")
            ):
                problem = bare
        yield from _timed(problem, runs, tensors, rounds)


def _launches(case: Case, rehearsal: bool, link: Link) -> list[tuple[Spec, Tensors]]:
    """Each of our launches, with copies of its inputs and outputs as it left them."""
    seen: list[tuple[Spec, Tensors]] = []

    def noted(spec: Spec, tensors: Tensors, launch: Run) -> None:
        watch.run_alone(spec.name, launch, link)
        seen.append((spec, copy.deepcopy(list(tensors))))

    fn, args = ahead.build(case, rehearsal, link)
    compiled = ahead.ours(fn, case.options, rehearsal)
    with watch.intercepted(noted):
        compiled(*args)
    device.synchronize()
    return seen


def kernels_of(spec: Spec, gpu: int, most: int = _MOST_SCHEDULES) -> tuple[Problem, dict[Build, Run]]:
    """A region's problem, and how to run each build of it whose binary the backend would accept.

    A matmul is built on pointers and with TMA, and a short kernel with dependent launch and without.
    This is the only function that builds and launches kernels without the backend's own choice.
    """
    variant, target = pipeline.traced_variant(spec), target_for(spec.chip)
    sizes, built = variant.arguments(spec.hints), pipeline.build(spec, variant, spec.hints)
    problem = built.strategy.describe(variant.region, sizes, False)
    builds = [
        Build(built.strategy, built.schedule, dependent) for dependent in (False, built.source.dependent)
    ]
    if isinstance(problem, Matmul):
        builds += (Build(POINTERS, schedule) for schedule in spread(problem, target)[:most])
        if TMA.supports(variant.region, sizes, target):
            builds.append(Build(TMA, TMA.candidates(problem, target)[0]))
    sources = {each: pipeline.write(spec, variant, *each)[0] for each in builds}
    resources = {each: read_resources(compile_source(source, spec.chip)) for each, source in sources.items()}

    def runner(source: Any) -> Run:
        call = source.call(sizes)
        if gpu < 0:
            return lambda *tensors: simulate(source, call, tensors, len(spec.region.inputs))
        launch = device_launch(source, spec.chip, gpu, call)
        return lambda *tensors: launch(tensors, [tensor.data_ptr() for tensor in tensors])

    return problem, {
        each: runner(sources[each])
        for each, used in resources.items()
        if used.shared_bytes <= spec.chip.shared_bytes_per_block and not (used.spill_bytes or used.fault)
    }


def spread(problem: Matmul, target: Target) -> list[MatmulSchedule]:
    """The model's favourites, then its best for every other shape of tile, so that its misses show too."""
    ranked = candidates(problem, target)
    by_shape: dict[tuple[int, int], MatmulSchedule] = {}
    for schedule in ranked:
        by_shape.setdefault((schedule.tile.block_m, schedule.tile.block_n), schedule)
    return list(dict.fromkeys([*ranked[:_BEST_SCHEDULES], *by_shape.values()]))


def _check(spec: Spec, runs: dict[Build, Run], tensors: Tensors, link: Link) -> None:
    """The time of a wrong kernel must not reach the fit."""
    inputs = len(spec.region.inputs)
    for schedule, run in runs.items():
        outputs = copy.deepcopy(list(tensors[inputs:]))
        launch = functools.partial(run, *tensors[:inputs], *(output.zero_() for output in outputs))
        watch.run_alone(f"{spec.name} ({schedule})", launch, link)
        for got, expected in zip(outputs, tensors[inputs:], strict=True):
            if not (got.float() - expected.float()).norm() <= _TOLERANCE * expected.float().norm():
                raise AssertionError(f"{schedule} disagrees with the schedule that the backend chose")


def _bare(problem: Matmul) -> Matmul:
    """The product that the library would be given: converted, unpadded, and with nothing fused."""
    sizes = problem.m, problem.n, problem.k
    return Matmul(*sizes, problem.dtype, problem.dtype, *problem.strides, problem.batch, problem.tf32)


def _operands(problem: Matmul, where: torch.device) -> Tensors:
    def operand(rows: int, columns: int, strides: tuple[int, int]) -> torch.Tensor:
        shape, dtype = (problem.batch, rows, columns), getattr(torch, problem.dtype)
        batched = torch.empty_strided(shape, (rows * columns, *strides), dtype=dtype, device=where).normal_()
        return batched.squeeze(0)

    a_strides, b_strides = problem.strides
    return operand(problem.m, problem.k, a_strides), operand(problem.k, problem.n, b_strides)


def _timed(problem: Problem, runs: dict[Any, Run], tensors: Tensors, rounds: int) -> Iterator[dict]:
    """In a CUDA graph, so that the host does not set the pace, and on enough tensors to overflow L2."""
    if not runs:
        return
    count = math.ceil(_TIMES_L2 * device.l2_bytes() / sum(tensor.nbytes for tensor in tensors))
    sets = [tensors, *(copy.deepcopy(list(tensors)) for _ in range(min(count, _MOST_TENSOR_SETS) - 1))]
    timings = time_interleaved({str(each): run for each, run in runs.items()}, sets, True, rounds)
    for build in runs:
        timing, schedule = timings[str(build)], build and build.schedule
        choice: Choice = None if isinstance(problem, Copy) else getattr(schedule, "tile", schedule)
        details = {"schedule": str(schedule or "library"), "samples_us": timing.samples_us}
        details |= {
            "tma": bool(build and build.strategy is TMA),
            "dependent": bool(build and build.dependent),
        }
        yield to_record(problem, choice, timing.median_us) | details
