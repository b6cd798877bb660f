"""Lay out a roofline plot: predicted rate against operations per byte, under the target's peaks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from inductor_ext.report.records import KernelReport
from schedules.target import Target

WIDTH, HEIGHT = 900, 380
_LABEL_REACH = 28

Point = tuple[float, float]


@dataclass(frozen=True)
class Place:
    """Where a launch stands."""

    operations_per_byte: float
    tflops: float
    peak_tflops: float
    roof_tflops: float

    @staticmethod
    def of(kernel: KernelReport, target: Target) -> "Place | None":
        """A copy, which computes nothing, has none."""
        work = kernel._work
        if not (work.operations and work.moved_bytes and math.isfinite(kernel.predicted_us)):
            return None
        intensity = work.operations / work.moved_bytes
        peak = work.peak_tflops(target)
        roof = min(peak, intensity * target.rates.dram_gb_per_s / 1e3)
        return Place(intensity, work.operations / kernel.predicted_us / 1e6, peak, roof)


@dataclass(frozen=True)
class Plot:
    """In pixels from the top left corner of the axes."""

    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    roofs: dict[str, list[Point]]
    """By caption: where each starts, bends and ends."""
    points: dict[int, Point]
    """By the kernel's number, counting from one."""
    labels: dict[Point, list[int]]


@dataclass(frozen=True)
class _Scale:
    """Logarithmic: from 10**low at the pixel `start` to 10**high at `end`."""

    low: float
    high: float
    start: float
    end: float

    @staticmethod
    def around(values: Sequence[float], start: float, end: float) -> "_Scale":
        return _Scale(math.log10(min(values) / 4), math.log10(max(values) * 4), start, end)

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> dict[str, float]:
        powers = range(math.ceil(self.low), math.floor(self.high) + 1)
        return {f"{10.0**power:,g}": self(10.0**power) for power in powers}


def plot(kernels: Sequence[KernelReport], target: Target) -> Plot | None:
    places = {i: place for i, kernel in enumerate(kernels, 1) if (place := Place.of(kernel, target))}
    if not places:
        return None
    slope = target.rates.dram_gb_per_s / 1e3
    peaks = {kernels[i - 1]._work.arithmetic: place.peak_tflops for i, place in places.items()}
    ridges = [peak / slope for peak in peaks.values()]
    x = _Scale.around([*(place.operations_per_byte for place in places.values()), *ridges], 0, WIDTH)
    y = _Scale.around([*(place.tflops for place in places.values()), *peaks.values()], HEIGHT, 0)

    roofs, first = {}, max(10.0**x.low, 10.0**y.low / slope)
    for peak in sorted(set(peaks.values())):
        dtypes = ", ".join(dtype for dtype in peaks if peaks[dtype] == peak)
        corners = (first, first * slope), (peak / slope, peak), (10.0**x.high, peak)
        roofs[f"{dtypes}: {peak:,.0f} TFLOP/s"] = [(x(across), y(up)) for across, up in corners]

    points = {i: (x(place.operations_per_byte), y(place.tflops)) for i, place in places.items()}
    return Plot(x.ticks(), y.ticks(), roofs, points, _labels(points))


def _labels(points: dict[int, Point]) -> dict[Point, list[int]]:
    """Points that crowd each other share a label, which hangs from the lowest of them."""
    labels: dict[Point, list[int]] = {}
    for number, point in sorted(points.items(), key=lambda item: -item[1][1]):
        near = (at for at in labels if any(math.dist(point, points[i]) < _LABEL_REACH for i in labels[at]))
        labels.setdefault(next(near, point), []).append(number)
    return {at: sorted(numbers) for at, numbers in labels.items()}
