"""Compile one case for every contender, check the results and time them side by side."""

import collections
import dataclasses
import math
import time
import traceback

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import device
from benchmarks.records import CUDA_GRAPH, MODES, NO_GRAPH
from inductor_ext.report import accuracy
from inductor_ext.report.timing import ROUNDS, time_interleaved
from tests.support.harness import launches

_TIMES_L2 = 4
_MOST_INPUT_SETS = 32
_COPY_TIMES_L2 = 10

# One shape a case, and no graph break or recompile limit that falls back to eager in silence.
_STRICT = {"dynamic": False, "fullgraph": True}

CONTENDERS = {
    "eager": lambda fn, options: fn,
    "inductor": lambda fn, options: torch.compile(fn, **_STRICT),
    "max-autotune": lambda fn, options: torch.compile(fn, mode="max-autotune-no-cudagraphs", **_STRICT),
    "ours": lambda fn, options: torch.compile(fn, backend="inductor_ext", options=options, **_STRICT),
}


@torch.no_grad()
def measure(case, rehearsal):
    """The case's record. A contender that fails to compile has a "failure", and the others go on."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    where = torch.device("cpu" if rehearsal else "cuda")
    with where:
        fn, args = case.function(), case.inputs()
    options = {**case.options, "simulate": "h100"} if rehearsal else dict(case.options)
    ready, results = _prepare(fn, args, options, _training(fn) if case.trains else lambda each: each)

    moved_bytes = _bytes([args, fn(*args)])
    sets = min(math.ceil(_TIMES_L2 * device.l2_bytes() / moved_bytes), _MOST_INPUT_SETS)
    with where:
        argument_sets = [args, *(case.inputs() for _ in range(sets - 1))]
    copy_bytes = _COPY_TIMES_L2 * device.l2_bytes()
    ceiling = {"copy": _copy(copy_bytes, where)} if "memory-bound" in case.tags else {}
    timings = {
        mode: time_interleaved(ready | ceiling, argument_sets, mode == CUDA_GRAPH, 1 if rehearsal else ROUNDS)
        for mode in MODES
    }

    for name in ready:
        for mode in MODES:
            results[name][mode] = {
                "us": timings[mode][name].median_us,
                "samples_us": timings[mode][name].samples_us,
            }
        if case.launches:
            results[name]["host_us_per_launch"] = timings[NO_GRAPH][name].host_us / case.launches
    record = {"case": case.name, "tags": case.tags, "input_sets": sets, "moved_bytes": moved_bytes}
    if ceiling:
        record["copy_gb_per_s"] = (
            2 * copy_bytes / min(timings[mode]["copy"].median_us for mode in MODES) / 1e3
        )
    return record | {"contenders": results}


def _training(model):
    """Turns the model, compiled or not, into a training step without an optimiser."""

    def step_of(forward):
        @torch.enable_grad()
        def step(*args):
            result = forward(*args)
            result.backward(result.detach())
            model.zero_grad()
            return result.detach()

        return step

    return step_of


def _prepare(fn, args, options, step_of):
    """The contenders that compiled, and what each one's first calls showed."""
    eager, exact = tree_leaves(fn(*args)), tree_leaves(accuracy.in_float64(fn, args))
    ready, results = {}, {}
    for name, compile_for in CONTENDERS.items():
        began = time.perf_counter()
        try:
            contender = step_of(compile_for(fn, options))
            with launches() as seen:
                got = tree_leaves(contender(*args))
        except Exception:
            results[name] = {"failure": traceback.format_exc()}
            continue
        compile_seconds = time.perf_counter() - began
        errors = [accuracy.errors(*each) for each in zip(got, eager, exact, strict=True)]
        ready[name] = contender
        results[name] = {
            "compile_seconds": compile_seconds,
            "our_launches": dict(collections.Counter(spec.region.kind for spec in seen)),
            "errors": [dataclasses.asdict(each) for each in errors],
            "accurate": all(each.acceptable for each in errors),
            "peak_bytes": device.peak_bytes(contender, args),
        }
    return ready, results


def _bytes(values):
    return sum(each.nbytes for each in tree_leaves(values) if isinstance(each, torch.Tensor))


def _copy(size_bytes, where):
    source = torch.randn(size_bytes // torch.float32.itemsize, device=where)
    destination = torch.empty_like(source)
    return lambda *args: destination.copy_(source)
