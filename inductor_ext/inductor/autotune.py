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

from inductor_ext import pipeline
from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import allows_tf32, operands_of
from inductor_ext.fx.nodes import fake, is_tensor, op_name
from inductor_ext.inductor.settings import compile_threads, source_digest
from inductor_ext.kernel import Kernel
from inductor_ext.region import op
from inductor_ext.region.candidate import hint
from inductor_ext.region.notation import evaluate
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

    def fastest(self, spec: op.Spec) -> tuple[op.Spec, float]:
        """The same launch with the schedule that was fastest. Only a matmul has a choice."""
        if spec.region.kind != "matmul":
            return spec, 0
        rank, us = self._remembered(op.dumps(spec), lambda: self._race(spec))
        return replace(spec, rank=rank), us

    def ours_us(self, spec: op.Spec) -> float:
        return self.fastest(spec)[1]

    def _race(self, spec: op.Spec) -> tuple[int, float]:
        if errors := pipeline.build_all([spec], 1):
            raise Unsupported(f"{spec.name} failed to build: {errors[spec]}")
        others = pipeline.build(spec, pipeline.traced_variant(spec), spec.hints).runners_up
        rivals = [replace(spec, rank=rank) for rank in range(len(others) + 1)]
        failed, values = pipeline.build_all(rivals, compile_threads()), spec.region.bind(spec.hints)
        tensors = [
            self._scratch(
                x.dtype.in_torch,
                *([evaluate(i, values) for i in dims] for dims in (x.shape, x.strides)),
            )
            for x in spec.region.tensors
        ]
        launches = {
            x.rank: functools.partial(Kernel(op.dumps(x)), tensors, spec.hints)
            for x in rivals
            if x not in failed
        }
        return min(
            ((rank, self._time_us(launch)) for rank, launch in launches.items()), key=lambda pair: pair[1]
        )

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
        data = torch.zeros(max(span, 0), dtype=dtype, device=self._device)
        if dtype.is_floating_point:
            data.normal_(generator=torch.Generator(self._device))
        return data.as_strided(shape, strides)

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


def _layout(node: Node) -> Layout:
    value = fake(node)
    return value.dtype, [*map(hint, value.shape)], [*map(hint, value.stride())]
