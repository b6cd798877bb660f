"""All that a report holds, and the sentences that its table and its page have in common."""

from dataclasses import dataclass, field

from jinja2.filters import do_filesizeformat

from inductor_ext.plan.declined import Declined
from inductor_ext.report.differences import Share
from inductor_ext.report.records import KernelReport
from inductor_ext.report.totals import Totals, bottom_line, counted
from schedules.target import Target, target_named


@dataclass(frozen=True)
class Contents:
    target: str
    kernels: list[KernelReport]
    """In the order of their launches."""
    declined: list[Declined]
    totals: Totals = field(default_factory=Totals)
    """Of the whole call, with this backend."""
    inductors_totals: Totals = field(default_factory=Totals)
    notes: list[str] = field(default_factory=list)
    """Graph breaks, and what was not seen as a GPU would run it."""
    _machine: Target | None = field(default=None, repr=False)
    differences: list[Share] = field(default_factory=list)
    """The launches that differ most from Inductor's. Those that we avoid count as negative."""
    above_roofline: list[Share] = field(default_factory=list)
    """The launches, ours or not, that lose most against the roofline, each with what it loses."""

    @property
    def calibrated(self) -> bool:
        """Whether the times rest on a profile that `inductor-ext calibrate` made."""
        calibration = machine_of(self).calibration
        return bool(calibration and calibration.constants)


def machine_of(report: Contents) -> Target:
    return report._machine or target_named(report.target)


def headline(report: Contents) -> str:
    return bottom_line(report.totals, report.inductors_totals)


def comparison(report: Contents) -> list[list[str]]:
    """A row of titles, ours, and Inductor's."""
    sides = {"with inductor_ext": report.totals, "Inductor alone": report.inductors_totals}
    rows = [["the whole call", "launches", "bytes moved", "peak memory", "predicted us"]]
    for name, totals in sides.items():
        sizes = (do_filesizeformat(each) for each in (totals.moved_bytes, totals.peak_bytes))
        rows.append([name, str(totals.launches), *sizes, f"{totals.predicted_us:,.1f}"])
    return rows


def breakdowns(report: Contents) -> dict[str, list[list[str]]]:
    """Two small tables, by their titles."""

    def rows(shares: list[Share]) -> list[list[str]]:
        return [
            [f"{x.predicted_us:+,.1f} us", f"{abs(x.launches)} x", do_filesizeformat(x.moved_bytes), x.name]
            for x in shares
        ]

    floor = (
        f"At the roofline these launches would take {report.totals.roofline_us:,.1f} us. Furthest above it"
    )
    tables = {"The largest differences from Inductor": report.differences, floor: report.above_roofline[:3]}
    return {title: rows(shares) for title, shares in tables.items() if shares}


def caveats(report: Contents) -> list[str]:
    basis = "this GPU's calibration profile" if report.calibrated else "defaults, with no calibration profile"
    lines = [f"All times are predicted, not measured. They rest on {basis}."]
    if not machine_of(report).fitted:
        lines.append("The defaults were not fitted to timings of this GPU.")
    if unpriced := sorted({*report.totals.unpriced, *report.inductors_totals.unpriced}):
        lines.append(f"Could not be priced, and counted by their bytes alone: {', '.join(unpriced)}.")
    return [*lines, *(f"Note: {note}." for note in report.notes)]


def summary(report: Contents) -> str:
    distinct = counted(len({kernel.name for kernel in report.kernels}), "kernel")
    ours = f"{counted(len(report.kernels), 'launch', 'es')} of {distinct}"
    left = f"{counted(len(report.declined), 'op')} left to Inductor"
    return f"Ours: {ours if report.kernels else 'no launches of ours'}, and {left}"
