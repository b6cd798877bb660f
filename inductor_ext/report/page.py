"""A report as one HTML page. The template escapes everything, so the user's names and lines stay text."""

import jinja2

from inductor_ext.report import contents, roofline
from inductor_ext.report.records import distinct_declined, distinct_kernels, operands, place_and_code


def page(report: contents.Contents) -> str:
    target, kernels = contents.machine_of(report), report.kernels
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"us": "{:,.1f}".format, "figure": _figure, "place_and_code": place_and_code}
    environment.filters["operands"] = operands
    distinct = distinct_kernels(kernels)
    return environment.get_template("page.html").render(
        target=target,
        headline=contents.headline(report),
        comparison=contents.comparison(report),
        breakdowns=contents.breakdowns(report),
        caveats=contents.caveats(report),
        summary=contents.summary(report),
        total_us=sum(kernel.predicted_us for kernel in kernels),
        kernels=[(kernel, count, roofline.Place.of(kernel, target)) for kernel, count in distinct],
        plot=roofline.plot([kernel for kernel, _ in distinct], target),
        width=roofline.WIDTH,
        height=roofline.HEIGHT,
        declined=distinct_declined(report.declined),
    )


def _figure(value: float) -> str:
    """Three digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
