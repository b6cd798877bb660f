"""A report as text for a terminal."""

from collections.abc import Collection, Sequence

from inductor_ext.plan.workspace import Declined
from inductor_ext.report.records import KernelReport, by_reason, distinct_kernels, place_and_code, printable
from inductor_ext.strategies import Schedule
from schedules.matmul import MatmulSchedule
from schedules.reduction import ReductionSchedule

_WIDTH = 110


def table(target: str, kernels: Sequence[KernelReport], declined: Sequence[Declined]) -> str:
    lines = [f"{target}: {summary(kernels, declined)}"]
    if kernels:
        lines += ["", *_kernel_lines(kernels)]
    if declined:
        lines += ["", "Left to Inductor"]
    for reason, places in by_reason(declined).items():
        lines += [f"  {printable(line)}" for line in reason.splitlines()]
        for (op, source_line), count in places.items():
            line = f"  {count:>5} x {op}  " + "  ".join(map(printable, place_and_code(source_line)))
            lines.append(line.rstrip() if len(line) <= _WIDTH else line[: _WIDTH - 3] + "...")
    return "\n".join(lines)


def summary(kernels: Sequence[KernelReport], declined: Sequence[Declined]) -> str:
    def counted(count: int, noun: str, plural: str = "s") -> str:
        return f"{count} {noun}{plural * (count != 1)}"

    distinct = counted(len({kernel.name for kernel in kernels}), "kernel")
    ours = f"{counted(len(kernels), 'launch', 'es')} of {distinct}" if kernels else "no launches of ours"
    return f"{ours}, and {counted(len(declined), 'op')} left to Inductor"


def _kernel_lines(kernels: Sequence[KernelReport]) -> list[str]:
    rows = [
        {
            "kernel": kernel.name,
            "count": str(count),
            "predicted us": f"{kernel.predicted_us:.1f}",
            "Inductor's": f"{kernel.inductors_us:.1f}" if kernel.inductors_us else "",
            "bound": kernel.bound,
            "tile": _tile(kernel.schedule),
            "barriers": "{1} of {0}".format(*kernel.barriers) if kernel.barriers[0] else "",
            "from": printable(place_and_code(kernel.source_line)[0]),
        }
        for kernel, count in distinct_kernels(kernels)
    ]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    right = [titles.index(title) for title in ("count", "predicted us", "Inductor's") if title in titles]
    total_us = sum(kernel.predicted_us for kernel in kernels)
    return [
        *aligned([titles, *([row[title] for title in titles] for row in rows)], right),
        "",
        f"Times are for one launch, and all are predicted, not measured. Ours add up to {total_us:,.1f} us.",
        *["Barriers are those kept, of those inserted."] * ("barriers" in titles),
    ]


def _tile(schedule: Schedule) -> str:
    if isinstance(schedule, MatmulSchedule):
        return f"{schedule.tile.block_m}x{schedule.tile.block_n}x{schedule.tile.block_k}"
    if isinstance(schedule, ReductionSchedule):
        return f"{schedule.rows_per_block}x{schedule.block_columns * schedule.slices}"
    return f"{schedule.block_rows}x{schedule.block_columns}"


def aligned(rows: Sequence[Sequence[str]], right: Collection[int]) -> list[str]:
    """Lines of columns. Those at the positions in `right` are set flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            (cell.rjust if i in right else cell.ljust)(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]
