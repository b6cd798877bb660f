"""The result of `explain`."""

from dataclasses import dataclass, field

from inductor_ext.emit.source import Call, Source
from inductor_ext.families import Schedule
from inductor_ext.regions.claims import Declined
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
    _launch: tuple[Source, Call] = field(repr=False)


@dataclass(frozen=True)
class Report:
    target: str
    kernels: list[KernelReport]
    """In the order of their launches."""
    declined: list[Declined]

    def __str__(self) -> str:
        rows = [
            (
                "kernel",
                "schedule",
                "blocks",
                "shared KiB",
                "registers",
                "predicted us",
                "Inductor's",
                "bound",
                "from",
            )
        ]
        rows += [
            (
                kernel.name,
                str(kernel.schedule),
                str(kernel.grid[0]),
                f"{kernel.shared_bytes / 1024:.0f}",
                str(kernel.registers),
                f"{kernel.predicted_us:.1f}",
                f"{kernel.inductors_us:.1f}" if kernel.inductors_us else "",
                kernel.bound,
                kernel.source_line.split(": ")[0].rsplit("/", 1)[-1],
            )
            for kernel in self.kernels
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if self.kernels else []
        declined = [
            f"left {each.op} to Inductor: {each.reason} ({each.source_line})" for each in self.declined
        ]
        summary = f"{self.target}: {len(self.kernels)} launches of ours, {len(self.declined)} ops declined"
        return "\n".join([summary, *table, *declined])
