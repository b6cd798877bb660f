"""Time the kernels of one case under many schedules, with the library's product beside them."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from inductor_ext.calibrate.timings import Problem, Timing
from inductor_ext.codegen import pipeline
from inductor_ext.codegen.strategies import POINTERS, ROWS, TILES, Schedule, Strategy, strategies_for
from inductor_ext.codegen.traits import SPLIT_FLOAT32, traits_of
from inductor_ext.emit.source import Source
from inductor_ext.measure import device, watch
from inductor_ext.measure.bench import Bench
from inductor_ext.measure.case import Case
from inductor_ext.measure.timing import time_interleaved
from inductor_ext.measure.worker import Link
from inductor_ext.region.op import Spec
from inductor_ext.runtime.launch import device_launch
from inductor_ext.runtime.resources import read_resources
from inductor_ext.runtime.toolchain import compile_source
from inductor_ext.simulate.launch import simulate
from schedules.copy import Copy
from schedules.fitting import candidates
from schedules.matmul import Matmul, MatmulSchedule
from schedules.target import Target

_BEST_SCHEDULES = 4
_TIMES_L2, _MOST_TENSOR_SETS = 4, 32
_TOLERANCE = 0.01
"""Schedules add in different orders, which moves a result by far less than this share of its norm."""

Tensors = Sequence[torch.Tensor]
Run = Callable[..., Any]


class Build(NamedTuple):
    strategy: Strategy
    schedule: Schedule
    dependent: bool = False


@dataclass(frozen=True)
class Contender:
    """One way to compute a problem."""

    label: str
    run: Run
    timing: Timing
    """All but its time."""
    traits: frozenset[str] = frozenset()


class Measured(NamedTuple):
    timing: Timing
    label: str
    samples_us: tuple[float, ...]


@torch.no_grad()
def sweep(case: Case, bench: Bench, link: Link) -> Iterator[Measured]:
    """Each schedule of each kernel that the backend launches, the library's product, and a bare stream."""
    launches = _launches(case, bench, link)
    built = [contenders(spec, tensors[0].get_device(), bench.most_schedules) for spec, tensors in launches]
    link.wait_until_alone()
    for (spec, tensors), (problem, ours) in zip(launches, built, strict=True):
        _check(spec, ours, tensors, link)
        link.suspect([spec.name])
        if isinstance(problem, Matmul):
            library = Contender("library", torch.matmul, Timing(_bare(problem), None, 0))
            yield from _timed([library], _operands(_bare(problem), tensors[0].device), bench.rounds)
        yield from _timed(ours, tensors, bench.rounds)
    for _, tensors in launches[:1]:
        yield from _streamed(tensors[0], bench.rounds)


def _streamed(like: torch.Tensor, rounds: int) -> Iterator[Measured]:
    """ATen's negation of as many bytes. It shows what a launch costs, even where our forms have failed."""
    source = like.new_zeros(like.nbytes // 4, dtype=torch.float32)
    timing = Timing(Copy(1, source.numel(), 2 * source.nbytes), None, 0)
    negation = Contender("pointwise", lambda x, y: torch.neg(x, out=y), timing)
    return _timed([negation], [source, torch.empty_like(source)], rounds)


def _launches(case: Case, bench: Bench, link: Link) -> list[tuple[Spec, Tensors]]:
    """Each of our launches, with copies of its inputs and outputs as it left them."""
    seen: list[tuple[Spec, Tensors]] = []

    def noted(spec: Spec, tensors: Tensors, launch: Run) -> None:
        watch.run_alone(spec.name, launch, link)
        seen.append((spec, copy.deepcopy(list(tensors))))

    fn, args = bench.built(case, link)
    compiled = bench.compiled(fn, case.options)
    with watch.intercepted(noted):
        compiled(*args)
    device.synchronize()
    return seen


def contenders(spec: Spec, gpu: int, most: int) -> tuple[Problem, list[Contender]]:
    """A region's problem, and each build of it that the backend would accept.

    It is built under every strategy that supports it, and a short kernel with dependent launch and without.
    This is the only function that builds and launches kernels without the backend's own choice.
    """
    variant, target = pipeline.traced_variant(spec), spec.target
    region, sizes = variant.region, variant.arguments(spec.hints)
    chosen = pipeline.build(spec, variant, spec.hints)
    problem = _as_the_fit_knows_it(chosen.strategy.describe(region, sizes, False))
    builds = [Build(chosen.strategy, chosen.schedule, each) for each in (False, chosen.source.dependent)]
    for strategy in strategies_for(region, sizes, target, gluon=True):
        its_problem = strategy.describe(region, sizes, False)
        if strategy is POINTERS:
            builds += (Build(strategy, schedule) for schedule in spread(its_problem, target)[:most])
        else:
            builds.append(Build(strategy, strategy.candidates(its_problem, target)[0]))

    def runner(source: Source) -> Run:
        call = source.call(sizes, signals_early=True)
        if gpu < 0:
            return lambda *tensors: simulate(source, call, tensors, len(region.inputs))
        launch = device_launch(source, spec.chip, gpu, call)
        return lambda *tensors: launch(tensors, [tensor.data_ptr() for tensor in tensors])

    found = []
    for strategy, schedule, dependent in dict.fromkeys(builds):
        traits = traits_of(region, strategy, problem, schedule, dependent)
        source, _ = pipeline.write(spec, variant, strategy, schedule, dependent)
        if target.bars(traits) or pipeline.flaw_of(
            read_resources(compile_source(source, spec.chip)), spec.chip
        ):
            continue
        name = "" if strategy in (POINTERS, ROWS, TILES) else strategy.name
        name = SPLIT_FLOAT32 if SPLIT_FLOAT32 in traits else name
        choice = None if isinstance(problem, Copy) else getattr(schedule, "tile", schedule)
        label = f"{strategy.name}: {schedule}" + ", dependent launch" * dependent
        timing = Timing(problem, choice, 0, strategy=name, dependent=dependent)
        found.append(Contender(label, runner(source), timing, traits))
    return problem, found


def spread(problem: Matmul, target: Target) -> list[MatmulSchedule]:
    """The model's favourites, then its best for every other shape of tile, so that its misses show too."""
    ranked = candidates(problem, target)
    by_shape: dict[tuple[int, int], MatmulSchedule] = {}
    for schedule in ranked:
        by_shape.setdefault((schedule.tile.block_m, schedule.tile.block_n), schedule)
    return list(dict.fromkeys([*ranked[:_BEST_SCHEDULES], *by_shape.values()]))


def _check(spec: Spec, ours: Sequence[Contender], tensors: Tensors, link: Link) -> None:
    """The time of a wrong kernel must not reach the fit."""
    inputs = len(spec.region.inputs)
    for each in ours:
        name, outputs = f"{spec.name} ({each.label})", copy.deepcopy(list(tensors[inputs:]))
        launch = functools.partial(each.run, *tensors[:inputs], *(output.zero_() for output in outputs))
        watch.run_alone(name, launch, link, each.traits)
        for got, expected in zip(outputs, tensors[inputs:], strict=True):
            if not (got.float() - expected.float()).norm() <= _TOLERANCE * expected.float().norm():
                link.suspect([name], each.traits)
                raise AssertionError(f"{name} disagrees with the schedule that the backend chose")


def _as_the_fit_knows_it(problem: Problem) -> Problem:
    """The fit compares the timings of equal problems, so one with nothing fused is said as the library's."""
    if not isinstance(problem, Matmul):
        return problem
    bare = _bare(problem)
    alike = all(
        getattr(bare, name) == getattr(problem, name)
        for name in ("item_bytes", "load_bytes", "fused", "split")
    )
    return bare if alike else replace(problem, in_a_model=False)  # The sweep overflows L2.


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


def _timed(rivals: Sequence[Contender], tensors: Tensors, rounds: int) -> Iterator[Measured]:
    """In a CUDA graph, so that the host does not set the pace, and on enough tensors to overflow L2."""
    if not rivals:
        return
    count = math.ceil(_TIMES_L2 * device.l2_bytes() / sum(tensor.nbytes for tensor in tensors))
    sets = [tensors, *(copy.deepcopy(list(tensors)) for _ in range(min(count, _MOST_TENSOR_SETS) - 1))]
    times = time_interleaved({each.label: each.run for each in rivals}, sets, True, rounds)
    for each in rivals:
        time = times[each.label]
        yield Measured(replace(each.timing, us=time.median_us), each.label, time.samples_us)
