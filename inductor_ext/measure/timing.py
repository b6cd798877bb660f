"""Time several implementations of one function on a GPU, fairly."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import cuda

ROUNDS = 15
_BATCH_US = 5000


@dataclass(frozen=True)
class Timing:
    """Times per call."""

    samples_us: tuple[float, ...]
    """Between device events, one from each round."""
    host_us: float
    """The median time that the host took to issue a call."""

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)


@dataclass(frozen=True)
class _Batch:
    run: Callable[[], None]
    calls: int


def time_interleaved(
    contenders: Mapping[str, Callable[..., Any]],
    argument_sets: Sequence[Sequence[Any]],
    graphed: bool,
    rounds: int = ROUNDS,
) -> dict[str, Timing]:
    """Contenders take turns, so that drifting clocks and temperature fall on all alike.

    Calls rotate through `argument_sets`: give enough of them to overflow the L2 cache.
    """
    batches = {name: _batch(fn, argument_sets, graphed) for name, fn in contenders.items()}
    names = list(batches)
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(_sample(batches[name]))
    return {
        name: Timing(tuple(device for device, _ in pairs), statistics.median(host for _, host in pairs))
        for name, pairs in samples.items()
    }


def _batch(fn: Callable[..., Any], argument_sets: Sequence[Sequence[Any]], graphed: bool) -> _Batch:
    """Enough calls to dwarf the resolution of an event."""
    # Were each result dropped at once, the next would take its address and be written in the L2 cache.
    results: list[Any] = [None] * len(argument_sets)

    def sweep() -> None:
        for index, args in enumerate(argument_sets):
            results[index] = fn(*args)

    sweep_us, _ = _sample(_Batch(sweep, 1))
    sweeps = math.ceil(_BATCH_US / sweep_us)

    def run() -> None:
        for _ in range(sweeps):
            sweep()

    return _Batch(_captured(run) if graphed else run, sweeps * len(argument_sets))


def _captured(run: Callable[[], None]) -> Callable[[], None]:
    """The graph reads its inputs where they lie. `mode="reduce-overhead"` would copy them on every call."""
    stream, graph = cuda.Stream(), cuda.CUDAGraph()
    with cuda.stream(stream):
        run()  # Libraries set up a stream's workspace on its first use.
    with cuda.graph(graph, stream=stream):
        run()
    return graph.replay


def _sample(batch: _Batch) -> tuple[float, float]:
    """Device and host time per call."""
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    batch.run()  # Warms up, and keeps the device busy while the timed batch is issued.
    start.record()
    began = time.perf_counter()
    batch.run()
    host_seconds = time.perf_counter() - began
    end.record()
    cuda.synchronize()
    return start.elapsed_time(end) * 1e3 / batch.calls, host_seconds * 1e6 / batch.calls
