"""Say which kernels a call would run, on any target, with no GPU."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from inductor_ext.codegen import pipeline
from inductor_ext.dry_run.tracing import TracedLaunch, trace
from inductor_ext.report.differences import furthest_above_roofline, largest_differences
from inductor_ext.report.records import KernelReport, printable
from inductor_ext.report.report import Report
from inductor_ext.report.totals import totals_of
from inductor_ext.report.work import work_of
from inductor_ext.runtime.devices import named_target

_AUTOCAST_IS_OFF = (
    "explain was called inside an autocast block that is off, as torch leaves autocast('cuda') without a "
    "GPU, so the report has no autocast; to see its effect, put the block inside the function"
)


def explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
) -> Report:
    """Plan and compile the kernels of `fn(*args, **kwargs)` for a target. Nothing is executed.

    The tensors may be on the CPU, the meta device or a GPU. `options` and `dynamic` are `torch.compile`'s.
    The target is by default the one that the option `simulate` names, or else `"h100"`.
    To see a backward pass, have `fn` call `backward` or `torch.autograd.grad`.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a tuple of fn's arguments, such as (x,), not a {type(args).__name__}")
    machine = named_target(target if target is not None else (options or {}).get("simulate") or "h100")
    notes = [_AUTOCAST_IS_OFF] if _autocast_was_turned_off() else []
    for note in notes:
        warnings.warn(note, stacklevel=2)
    traced = trace(fn, args, kwargs or {}, machine, options, dynamic)
    described = {launch: _describe(launch) for launch in set(traced.launches)}
    totals, costs = totals_of(traced.ours)
    inductors_totals, inductors_costs = totals_of(traced.inductors)
    return Report(
        machine.chip.name,
        [described[launch] for launch in traced.launches],
        traced.declined,
        totals,
        inductors_totals,
        [*notes, *traced.notes],
        machine,
        largest_differences(costs, inductors_costs),
        furthest_above_roofline(costs, machine),
    )


def _autocast_was_turned_off() -> bool:
    """Torch keeps no record of whether such a block was asked to be on."""
    torch.autocast_increment_nesting()
    is_inside = torch.autocast_decrement_nesting() > 0
    return is_inside and not (torch.cuda.is_available() or torch.is_autocast_enabled("cpu"))


def _describe(launch: TracedLaunch) -> KernelReport:
    spec, source_line = launch.spec, launch.source_line
    variant = pipeline.traced_variant(spec)
    built = pipeline.build(spec, variant, spec.hints)
    call = built.source.call(variant.arguments(spec.hints))
    # Equal regions share one text, so the user's line is added here.
    return KernelReport(
        name=spec.name,
        kind=spec.region.kind,
        language=built.source.language,
        source=f"# from {printable(source_line)}\n{built.source.text}",
        source_line=source_line,
        schedule=built.schedule,
        grid=(call.programs, 1, 1),
        predicted_us=built.estimate.us,
        inductors_us=launch.inductors_us,
        module=launch.module,
        backward=launch.backward,
        not_fused=launch.not_fused,
        rejected=built.rejected,
        _traits=built.traits,
        bound=built.estimate.bound,
        runners_up=built.runners_up,
        barriers=built.barriers,
        _work=work_of(variant.region, variant.arguments(spec.hints)),
        _launch=(built.source, call),
        assembly=built.resources.assembly,
        shared_bytes=built.resources.shared_bytes,
        registers=built.resources.registers,
        spill_bytes=built.resources.spill_bytes,
    )
