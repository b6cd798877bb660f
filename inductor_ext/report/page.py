"""A report as one HTML page. The template escapes everything, so the user's names and lines stay text."""

from collections.abc import Sequence

import jinja2

from inductor_ext.plan.workspace import Declined
from inductor_ext.report import roofline
from inductor_ext.report.records import KernelReport, by_reason, distinct_kernels, place_and_code
from inductor_ext.report.table import summary
from schedules.target import Target


def page(target: Target, kernels: Sequence[KernelReport], declined: Sequence[Declined]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"us": "{:,.1f}".format, "figure": _figure, "place_and_code": place_and_code}
    distinct = distinct_kernels(kernels)
    return environment.get_template("page.html").render(
        target=target,
        summary=summary(kernels, declined),
        total_us=sum(kernel.predicted_us for kernel in kernels),
        kernels=[(kernel, count, roofline.Place.of(kernel, target)) for kernel, count in distinct],
        plot=roofline.plot([kernel for kernel, _ in distinct], target),
        width=roofline.WIDTH,
        height=roofline.HEIGHT,
        declined=by_reason(declined),
    )


def _figure(value: float) -> str:
    """Three digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
