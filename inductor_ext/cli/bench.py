"""`inductor-ext bench`: a model's error and its measured time, in eager, with Inductor and with us."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from inductor_ext.cli.models import BadInput, Model
from inductor_ext.inductor.settings import split_settings
from inductor_ext.measure import accuracy
from inductor_ext.measure.timing import time_interleaved
from inductor_ext.report.table import aligned
from inductor_ext.runtime.devices import chip_of
from schedules.target import target_for

Contenders = Mapping[str, Callable[..., Any]]


@torch.no_grad()
def bench(model: Model, options: Mapping[str, Any]) -> int:
    """Returns the exit status: 1 if our result is less accurate than the project promises."""
    _, inductors = split_settings(None, options)
    if inductors.get("triton.cudagraphs"):
        raise BadInput("leave out triton.cudagraphs: bench times with and without a CUDA graph of its own")
    device, name = _gpu()
    print(f"Compiling {model.name} for {name}", flush=True)
    torch.manual_seed(0)
    workload = model.build(device)
    contenders = {
        "eager": workload.fn,
        "Inductor": torch.compile(workload.fn, dynamic=False, options=inductors),
        "inductor_ext": torch.compile(
            workload.fn, dynamic=False, backend="inductor_ext", options=dict(options)
        ),
    }
    bound = {name: functools.partial(fn, **workload.kwargs) for name, fn in contenders.items()}
    accurate = _print_errors(bound, workload.args)
    print_times(bound, workload.args)
    return 0 if accurate else 1


def _gpu() -> tuple[str, str]:
    """The device to run on, and its name."""
    if not torch.cuda.is_available():
        raise BadInput("bench measures on a GPU, and torch finds none; inductor-ext explain needs no GPU")
    return "cuda", target_for(chip_of(torch.device("cuda"))).chip.name


def _print_errors(contenders: Contenders, args: Sequence[Any]) -> bool:
    eager = _floats(contenders["eager"](*args))
    exact = _floats(accuracy.in_float64(contenders["eager"], args))
    # A relative error needs a reference that is finite, and not all zero.
    finite = [tensor.isfinite() for tensor in eager]
    judged = [i for i, mask in enumerate(finite) if exact[i][mask].any()]
    if not judged:
        print("\nThe model returns no floating-point values whose error could be judged.")
        return True
    errors = {}
    for name, fn in contenders.items():
        got = _floats(fn(*args))
        errors[name] = [
            accuracy.errors(*(each[i][finite[i]] for each in (got, eager, exact))) for i in judged
        ]
    print("\nRelative error against float64, in norm, of the worst output")
    for name, found in errors.items():
        worst = max((each.against_float64 for each in found), key=lambda error: (math.isnan(error), error))
        print(f"  {name:<14}{worst:.2e}")
    accurate = all(each.acceptable for each in errors["inductor_ext"])
    verdict = "passed: ours is within" if accurate else "FAILED: ours is not within"
    print(f"  {verdict} {accuracy.TIMES_EAGERS_ERROR} times eager's error", flush=True)
    return accurate


def _floats(result: Any) -> list[torch.Tensor]:
    return [
        each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.is_floating_point()
    ]


def print_times(contenders: Contenders, args: Sequence[Any]) -> None:
    """One of the contenders is `Inductor`."""
    for graphed in (False, True):
        timings = time_interleaved(contenders, [args], graphed)
        title = f"Measured {'in' if graphed else 'without'} a CUDA graph"
        rows = [[title, "us per call", "speed against Inductor"]]
        for name, timing in timings.items():
            speed = timings["Inductor"].median_us / timing.median_us
            rows.append([f"  {name}", f"{timing.median_us:,.1f}", f"{speed:.2f}x"])
        # Printed at once, since not every model can be captured in a graph.
        print("", *aligned(rows, (1, 2)), sep="\n", flush=True)
