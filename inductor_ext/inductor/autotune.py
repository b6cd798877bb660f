"""For `max-autotune`: time the few best schedules and Inductor's plan on scratch buffers, once."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton
from torch._inductor import config
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.runtime_utils import cache_dir
from torch.fx import Graph, Node
from torch.utils._python_dispatch import _disable_current_modes

from inductor_ext.codegen import pipeline
from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import allows_tf32, operands_of
from inductor_ext.fx.nodes import fake, is_tensor, op_name
from inductor_ext.inductor.settings import compile_threads, source_digest
from inductor_ext.kernel import Kernel
from inductor_ext.region import op
from inductor_ext.region.candidate import hint
from inductor_ext.region.notation import evaluate
from inductor_ext.region.ranges import lies_within, range_of
from inductor_ext.region.region import Region
from inductor_ext.region.values import Apply, Cast, Constant, Group, Load, Subscript, Value
from inductor_ext.runtime.devices import chip_of
from schedules.planning import Unfused

Layout = tuple[torch.dtype, Sequence[int], Sequence[int]]


def stopwatch_for(graph: Graph) -> "Stopwatch | None":
    """None unless timing was asked for, and the graph is on one real GPU."""
    devices = {fake(node).device for node in graph.nodes if is_tensor(node) and fake(node).is_cuda}
    asked = config.max_autotune or config.max_autotune_gemm
    if not (asked and len(devices) == 1 and torch.cuda.is_available()):
        return None
    [device] = devices
    return Stopwatch(device, repr(chip_of(device)), lambda run: 1e3 * benchmarker.benchmark_gpu(run))


class Stopwatch:
    def __init__(
        self, device: torch.device, chip: str, time_us: Callable[[Callable[[], Any]], float]
    ) -> None:
        self._device, self._chip, self._time_us = device, chip, time_us

    def can_time(self, region: Region) -> bool:
        """Only a matmul has a choice of schedules, and no index may leave its range on scratch buffers."""
        subscripts = (value for value in region.values if isinstance(value, Subscript))
        return region.is_matmul and all(_holds_on_scratch(region.values, x) for x in subscripts)

    def fastest(self, spec: op.Spec) -> tuple[op.Spec, float]:
        """The same launch with the schedule that was fastest."""
        if not self.can_time(spec.region):
            return spec, 0
        rivals = self._rivals(spec)
        place, us = self._remembered(op.dumps(spec), lambda: self._race(rivals))
        return rivals[place], us

    def ours_us(self, spec: op.Spec) -> float:
        return self.fastest(spec)[1]

    def _rivals(self, spec: op.Spec) -> list[op.Spec]:
        if errors := pipeline.build_all([spec], 1):
            raise Unsupported(f"{spec.name} failed to build: {errors[spec]}")
        built = pipeline.build(spec, pipeline.traced_variant(spec), spec.hints)
        return [spec, *(replace(spec, strategy=built.strategy.name, schedule=x) for x, _ in built.runners_up)]

    def _race(self, rivals: Sequence[op.Spec]) -> tuple[int, float]:
        """The winner's place among them, and its time."""
        spec = rivals[0]
        failed, values = pipeline.build_all(rivals, compile_threads()), spec.region.bind(spec.hints)
        tensors = [
            self._scratch(
                x.dtype.in_torch,
                *([evaluate(i, values) for i in dims] for dims in (x.shape, x.strides)),
            )
            for x in spec.region.tensors
        ]
        times = {
            place: self._time_us(functools.partial(Kernel(op.dumps(rival)), tensors, spec.hints))
            for place, rival in enumerate(rivals)
            if rival not in failed
        }
        return min(times.items(), key=lambda pair: pair[1])

    def inductors_us(self, anchors: Sequence[Node], unfused: Unfused) -> float:
        """The library's calls, and copies that move as much as the pointwise kernels around them would."""
        calls = [(op_name(anchor), [_layout(each) for each in operands_of(anchor)]) for anchor in anchors]
        copies = max(round(unfused.launches), 1) if unfused.moved_bytes > 0 else 0

        def measure() -> float:
            steps: list[Callable[[], Any]] = [
                functools.partial(
                    torch._int_mm if name == "_int_mm" else torch.matmul,
                    *(self._scratch(*x) for x in layouts),
                )
                for name, layouts in calls
            ]
            for _ in range(copies):
                steps.append(
                    self._scratch(torch.float32, [int(unfused.moved_bytes / copies / 8) + 1], [1]).clone
                )
            return self._time_us(lambda: [step() for step in steps])

        return self._remembered(repr((calls, unfused, allows_tf32())), measure)

    def _scratch(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
        """Floats are random, since zeros draw less power and so run faster. Integers may be indices."""
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        is_fp8 = dtype.is_floating_point and dtype.itemsize == 1  # torch draws no random numbers in it.
        data = torch.zeros(max(span, 0), dtype=torch.float16 if is_fp8 else dtype, device=self._device)
        if dtype.is_floating_point:
            data.normal_(generator=torch.Generator(self._device))
        return data.to(dtype).as_strided(shape, strides)

    def _remembered(self, question: str, measure: Callable[[], Any]) -> Any:
        """An answer is kept in Inductor's cache directory, so that every later compile chooses alike."""
        key = repr((source_digest(), torch.__version__, triton.__version__, self._chip, question))
        path = Path(cache_dir(), "inductor_ext", f"{hashlib.sha256(key.encode()).hexdigest()}.json")
        if not config.force_disable_caches:
            with contextlib.suppress(OSError, ValueError):
                return json.loads(path.read_bytes())
        with (
            _disable_current_modes(),
            torch.cuda.device(self._device.index if self._device.type == "cuda" else -1),
        ):
            answer = measure()
        with contextlib.suppress(OSError):
            write_atomic(str(path), json.dumps(answer), make_dirs=True)
        return answer


def _holds_on_scratch(values: Sequence[Value], subscript: Subscript) -> bool:
    """Whether an index is in range when the integers in memory are zeros, as `ids - 24` is not.

    Offsets of zero would put all rows in one group, whose time says nothing of the real call's.
    """
    if isinstance(subscript, Group):
        return False
    [index], extent = subscript.args, subscript.extent
    always = extent.is_Integer and lies_within(range_of(values, index), (0, int(extent) - 1))
    return subscript.clamped or always or _is_zero_on_scratch(values, index)


def _is_zero_on_scratch(values: Sequence[Value], position: int) -> bool:
    match value := values[position]:
        case Load():
            return not value.dtype.is_float
        case Constant():
            return value.literal == "0"
        case Cast():
            return _is_zero_on_scratch(values, value.args[0])
        case Apply(op="where", args=(condition, _, otherwise)):  # As a negative index counts from the end.
            test = values[condition]
            is_less = isinstance(test, Apply) and test.op == "lt"
            return is_less and all(_is_zero_on_scratch(values, x) for x in (*test.args, otherwise))
    return False


def _layout(node: Node) -> Layout:
    value = fake(node)
    return value.dtype, [*map(hint, value.shape)], [*map(hint, value.stride())]
