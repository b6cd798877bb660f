"""What a report says of each launch, and how it gathers the repeats of a model's layers."""

import collections
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, mode

from inductor_ext.codegen.strategies import Schedule
from inductor_ext.emit.source import Call, Source
from inductor_ext.plan.declined import Declined
from inductor_ext.report.work import Work
from schedules.times import Bound


@dataclass(frozen=True)
class KernelReport:
    """One launch. The assembly and the resources are read from the compiled binary."""

    name: str
    kind: str
    language: str
    source: str = field(repr=False)
    source_line: str
    module: str
    """The path of the module that it comes from, such as `layers.3.mlp.up_proj`."""
    backward: bool
    schedule: Schedule
    grid: tuple[int, int, int]
    predicted_us: float
    inductors_us: float | None
    """For a matmul, the predicted time of all that Inductor would launch in its place."""
    bound: Bound
    runners_up: tuple[tuple[Schedule, float], ...]
    """The next best schedules, with their predicted microseconds."""
    rejected: tuple[tuple[Schedule, str], ...]
    """The schedules that were tried first, and what was wrong with each one's binary."""
    not_fused: tuple[str, ...]
    """The neighbours that one might expect in it, each with the reason why it is not."""
    barriers: tuple[int, int]
    """How many were inserted, and how many kept."""
    assembly: str = field(repr=False)
    shared_bytes: int
    registers: int
    spill_bytes: int
    _work: Work = field(repr=False)
    _launch: tuple[Source, Call] = field(repr=False)
    _traits: frozenset[str] = field(repr=False)


def distinct_kernels(kernels: Iterable[KernelReport]) -> list[tuple[KernelReport, int]]:
    """Each kernel of each source line with its number of launches, in the order of the first ones.

    What Inductor would launch in a kernel's place depends on its neighbours, so that time is the mean.
    """
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups[kernel.name, kernel.source_line, kernel.backward].append(kernel)
    distinct = []
    for group in groups.values():
        times = [kernel.inductors_us for kernel in group if kernel.inductors_us]
        reasons = tuple(dict.fromkeys(reason for kernel in group for reason in kernel.not_fused))
        merged = replace(group[0], module=_modules(group), not_fused=reasons)
        distinct.append((replace(merged, inductors_us=fmean(times) if times else None), len(group)))
    return distinct


def distinct_declined(declined: Iterable[Declined]) -> list[tuple[Declined, int]]:
    """Each op of each source line and shape with its count, those that take longest in all first."""
    groups = collections.defaultdict(list)
    for each in declined:
        groups[each.op, each.source_line, each.shapes, each.dtype, each.backward].append(each)
    distinct = [
        (replace(_most_usual(group), module=_modules(group)), len(group)) for group in groups.values()
    ]
    return sorted(distinct, key=lambda pair: -pair[0].predicted_us * pair[1])


def _most_usual(group: Sequence[Declined]) -> Declined:
    """The times that were compared depend on an op's neighbours, which differ at a model's ends."""
    reason = mode(each.reason for each in group)
    return next(each for each in group if each.reason == reason)


def _modules(group: Sequence[KernelReport] | Sequence[Declined]) -> str:
    """`layers.*.mlp.{gate,up}` for several paths, or else the one."""
    paths = list(dict.fromkeys(each.module for each in group))
    if len(paths) > 1:
        paths = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", path) for path in paths))
    if len(paths) == 1:
        return paths[0]
    *parents, _ = min((path.split(".") for path in paths), key=len)
    prefixes = (".".join([*parents[:depth], ""]) for depth in range(len(parents), -1, -1))
    shared = next(prefix for prefix in prefixes if all(path.startswith(prefix) for path in paths))
    return shared + "{" + ",".join(path.removeprefix(shared) for path in paths) + "}"


def operands(declined: Declined) -> str:
    """Such as `bfloat16 512x768, 768x3072`."""
    shapes = ("x".join(map(str, shape)) or "scalar" for shape in declined.shapes)
    return f"{declined.dtype} {', '.join(shapes)}"


def place_and_code(source_line: str) -> tuple[str, str]:
    """`model.py:12`, without its folders, and the code on that line."""
    found = re.fullmatch(r"(?:.*?/)??([^/]*?:\d+): (.*)", source_line)
    return (found[1], found[2]) if found else (source_line, "")


def printable(text: str) -> str:
    """Escaped, if it could otherwise leave a comment or steer a terminal."""
    return text if text.isprintable() else ascii(text)
