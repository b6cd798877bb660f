"""Say which kernels a call would run, on any target, with no GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inductor_ext import pipeline
from inductor_ext.inductor.tracing import trace
from inductor_ext.region.op import Spec
from inductor_ext.report.records import KernelReport, printable
from inductor_ext.report.report import Report
from inductor_ext.report.work import work_of
from schedules.target import target_named


def explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    target: str = "h100",
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Plan and compile the kernels of `fn(*args, **kwargs)` for a target. Nothing is executed.

    The tensors may be on the CPU, the meta device or a GPU, and `options` are `torch.compile`'s.
    To see a backward pass, have `fn` call `backward` or `torch.autograd.grad`.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a tuple of fn's arguments, such as (x,), not a {type(args).__name__}")
    traced = trace(fn, args, kwargs or {}, target_named(target), options)
    return Report(target, [_describe(*launch) for launch in traced.launches], traced.declined)


def _describe(spec: Spec, source_line: str, inductors_us: float | None) -> KernelReport:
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
        inductors_us=inductors_us,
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
