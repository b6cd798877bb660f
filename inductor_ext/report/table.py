"""A report as text for a terminal."""

import textwrap
from collections.abc import Collection, Iterator, Sequence

from inductor_ext.codegen.strategies import Schedule
from inductor_ext.plan.declined import Declined
from inductor_ext.report.contents import Contents, breakdowns, caveats, comparison, headline, summary
from inductor_ext.report.records import (
    KernelReport,
    distinct_declined,
    distinct_kernels,
    operands,
    place_and_code,
    printable,
)
from schedules.matmul import MatmulSchedule
from schedules.nested import NestedSchedule
from schedules.reduction import ReductionSchedule

_WIDTH = 110
_MOST_DECLINED = 12


def table(report: Contents) -> str:
    lines = [f"{report.target}: {headline(report)}", "", *aligned(comparison(report), range(1, 5)), ""]
    lines += (line for caveat in caveats(report) for line in _wrapped(caveat))
    for title, rows in breakdowns(report).items():
        lines += ["", title, *(_cut(f"  {line}") for line in aligned(rows, range(3)))]
    lines += ["", summary(report)]
    if report.kernels:
        lines += ["", *_kernel_lines(report.kernels)]
    if report.declined:
        lines += ["", "Left to Inductor, the longest first", *_declined_lines(report.declined)]
    return "\n".join(lines)


def _kernel_lines(kernels: Sequence[KernelReport]) -> Iterator[str]:
    distinct = distinct_kernels(kernels)
    rows = [
        {
            "kernel": kernel.name,
            "count": str(count),
            "predicted us": f"{kernel.predicted_us:.1f}",
            "Inductor's": f"{kernel.inductors_us:.1f}" if kernel.inductors_us else "",
            "bound": kernel.bound,
            "tile": _tile(kernel.schedule),
            "barriers": "{1} of {0}".format(*kernel.barriers) if kernel.barriers[0] else "",
        }
        for kernel, count in distinct
    ]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    right = [titles.index(title) for title in ("count", "predicted us", "Inductor's") if title in titles]
    heading, *lines = aligned([titles, *([row[title] for title in titles] for row in rows)], right)
    yield heading
    for line, (kernel, _) in zip(lines, distinct, strict=True):
        yield line
        yield _cut(f"    {_origin(kernel)}")
        for reason in kernel.not_fused:
            yield from _wrapped(f"not fused with {reason}", "    ")
    yield ""
    yield "Times are for one launch." + " Barriers are those kept, of those inserted." * (
        "barriers" in titles
    )


def _declined_lines(declined: Sequence[Declined]) -> Iterator[str]:
    distinct = distinct_declined(declined)
    for each, count in distinct[:_MOST_DECLINED]:
        yield _cut(f"{count:>3} x {each.op}  {operands(each)}  {count * each.predicted_us:,.1f} us in all")
        yield _cut(f"      {_origin(each)}  {printable(place_and_code(each.source_line)[1])}")
        yield from _wrapped(each.reason, " " * 6)
    if rest := distinct[_MOST_DECLINED:]:
        count, us = sum(count for _, count in rest), sum(each.predicted_us * count for each, count in rest)
        yield f"and {count} more, of {us:,.1f} us in all, which the JSON and the page list"


def _origin(record: KernelReport | Declined) -> str:
    parts = "backward" * record.backward, record.module, place_and_code(record.source_line)[0]
    return "  ".join(map(printable, filter(None, parts)))


def _cut(line: str) -> str:
    return line.rstrip() if len(line) <= _WIDTH else line[: _WIDTH - 3] + "..."


def _wrapped(text: str, indent: str = "") -> Iterator[str]:
    for line in map(printable, text.splitlines()):
        yield from textwrap.wrap(
            line, _WIDTH, initial_indent=indent, subsequent_indent=indent + "  ", break_on_hyphens=False
        )


def _tile(schedule: Schedule) -> str:
    if isinstance(schedule, MatmulSchedule | NestedSchedule):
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
