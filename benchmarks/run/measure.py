"""Compile one case for every contender, check the results and time them side by side."""

import collections
import dataclasses
import math
import time
import traceback

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.records import CUDA_GRAPH, MODES, NO_GRAPH
from benchmarks.run import ahead
from benchmarks.run.rehearsal import Rehearsal
from inductor_ext.measure import accuracy, device, watch
from inductor_ext.measure.bench import STRICT
from inductor_ext.measure.timing import ROUNDS, time_interleaved

_TIMES_L2 = 4
_MOST_INPUT_SETS = 32
_COPY_TIMES_L2 = 10
_TUNED = {
    **torch._inductor.list_mode_options("max-autotune-no-cudagraphs"),
    **dict.fromkeys(("triton.enable_pdl", "combo_kernels"), True),
}
"""All that Inductor has for a step of decoding."""

CONTENDERS = {
    "eager": lambda fn, options, bench: fn,
    "inductor": lambda fn, options, bench: torch.compile(fn, **STRICT),
    "max-autotune": lambda fn, options, bench: torch.compile(fn, mode="max-autotune-no-cudagraphs", **STRICT),
    "tuned": lambda fn, options, bench: torch.compile(fn, options=_TUNED, **STRICT),
    "ours": lambda fn, options, bench: bench.compiled(fn, options),
}
"""Ours comes last, so that no rival's first call is blamed on our kernels."""
USUAL_CONTENDERS = tuple(name for name in CONTENDERS if name not in ("max-autotune", "tuned"))


@torch.no_grad()
def measure(case, contenders, bench, link):
    """The case's record. A contender that fails has a "failure", and the others go on."""
    fn, args = bench.built(case, link)
    ready, results = compile_contenders(case, fn, args, contenders, bench, link)
    link.wait_until_alone()
    _check(fn, args, ready, results, link)
    ready = {name: each for name, each in ready.items() if "failure" not in results[name]}

    where, moved_bytes = bench.where, _bytes([args, fn(*args)])
    weights = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    overflowing_bytes = _TIMES_L2 * device.l2_bytes() - _bytes(weights)
    sets = max(1, min(math.ceil(overflowing_bytes / moved_bytes), _MOST_INPUT_SETS))
    with where:
        argument_sets = [args, *(case.inputs() for _ in range(sets - 1))]
    copy_bytes = _COPY_TIMES_L2 * device.l2_bytes()
    ceiling = {"copy": _copy(copy_bytes, where)} if "memory-bound" in case.tags else {}
    timings = {
        mode: time_interleaved(
            ready | ceiling, argument_sets, mode == CUDA_GRAPH, 1 if isinstance(bench, Rehearsal) else ROUNDS
        )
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

    def cost_of(forward):
        @torch.enable_grad()
        def step(*args):
            result = forward(*args)
            result.backward(result.detach())
            model.zero_grad()
            return result.detach()

        return step

    return cost_of


def compile_contenders(case, fn, args, names, bench, link):
    """The contenders that compiled, and the beginning of each one's result. None of them has run yet."""
    cost_of = _training(fn) if case.trains else lambda each: each
    ready, results = {}, {}
    for name in names:
        try:
            contender = cost_of(CONTENDERS[name](fn, case.options, bench))
            seconds = 0.0 if name == "eager" else ahead.compile_call(contender, args, link)
        except Exception:
            results[name] = _failure()
        else:
            ready[name], results[name] = contender, {"compile_seconds": seconds}
    return ready, results


def _check(fn, args, ready, results, link):
    """Add to `results` what each contender's first calls show. Our kernels are the suspects from then on."""
    eager, exact = tree_leaves(fn(*args)), tree_leaves(accuracy.in_float64(fn, args))
    for name, contender in ready.items():
        began = time.perf_counter()
        try:
            with watch.one_by_one(link) as specs:
                got = tree_leaves(contender(*args))
            device.synchronize()
        except Exception:
            results[name] = _failure()
            continue
        results[name]["compile_seconds"] += time.perf_counter() - began
        link.suspect(dict.fromkeys(spec.name for spec in specs))
        errors = [accuracy.errors(*each) for each in zip(got, eager, exact, strict=True)]
        results[name] |= {
            "our_launches": dict(collections.Counter(spec.region.kind for spec in specs)),
            "errors": [dataclasses.asdict(each) for each in errors],
            "accurate": all(each.acceptable for each in errors),
            "peak_bytes": device.peak_bytes(contender, args),
        }


def _failure():
    device.synchronize()  # This raises after a fault of the GPU, from which no contender can go on.
    return {"failure": traceback.format_exc()}


def flaws(record):
    """What makes a case fail, in words."""
    for name, result in record["contenders"].items():
        if "failure" in result:
            yield f"{name} failed: {result['failure']}"
        elif name == "ours" and not result["accurate"]:
            yield f"our result is inaccurate: {result['errors']}"


def _bytes(values):
    return sum(each.nbytes for each in tree_leaves(values) if isinstance(each, torch.Tensor))


def _copy(size_bytes, where):
    source = torch.randn(size_bytes // torch.float32.itemsize, device=where)
    destination = torch.empty_like(source)
    return lambda *args: destination.copy_(source)
