"""What a report says of each launch, and how it gathers the repeats of a model's layers."""

import collections
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean

from inductor_ext.emit.source import Call, Source
from inductor_ext.plan.workspace import Declined
from inductor_ext.report.work import Work
from inductor_ext.strategies import Schedule
from schedules.cost import Bound


@dataclass(frozen=True)
class KernelReport:
    """One launch. The assembly and the resources are read from the compiled binary."""

    name: str
    kind: str
    language: str
    source: str = field(repr=False)
    source_line: str
    schedule: Schedule
    grid: tuple[int, int, int]
    predicted_us: float
    inductors_us: float | None
    """For a matmul, the predicted time of all that Inductor would launch in its place."""
    bound: Bound
    runners_up: tuple[tuple[Schedule, float], ...]
    """The next best schedules, with their predicted microseconds."""
    barriers: tuple[int, int]
    """How many were inserted, and how many kept."""
    assembly: str = field(repr=False)
    shared_bytes: int
    registers: int
    spill_bytes: int
    _work: Work = field(repr=False)
    _launch: tuple[Source, Call] = field(repr=False)


def distinct_kernels(kernels: Iterable[KernelReport]) -> list[tuple[KernelReport, int]]:
    """Each kernel of each source line with its number of launches, in the order of the first ones.

    What Inductor would launch in a kernel's place depends on its neighbours, so that time is the mean.
    """
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups[kernel.name, kernel.source_line].append(kernel)
    distinct = []
    for group in groups.values():
        times = [kernel.inductors_us for kernel in group if kernel.inductors_us]
        distinct.append((replace(group[0], inductors_us=fmean(times) if times else None), len(group)))
    return distinct


def by_reason(declined: Iterable[Declined]) -> dict[str, collections.Counter[tuple[str, str]]]:
    """For each reason, how often it applied to each op and source line."""
    groups: dict[str, collections.Counter[tuple[str, str]]] = collections.defaultdict(collections.Counter)
    for each in declined:
        groups[each.reason][each.op, each.source_line] += 1
    return dict(groups)


def place_and_code(source_line: str) -> tuple[str, str]:
    """`model.py:12`, without its folders, and the code on that line."""
    found = re.fullmatch(r"(?:.*?/)??([^/]*?:\d+): (.*)", source_line)
    return (found[1], found[2]) if found else (source_line, "")


def printable(text: str) -> str:
    """Escaped, if it could otherwise leave a comment or steer a terminal."""
    return text if text.isprintable() else ascii(text)
