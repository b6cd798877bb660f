import json
import math
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch

from inductor_ext import explain
from inductor_ext.report import roofline
from inductor_ext.report.report import Report
from schedules.target import target_named
from tests.support.harness import meta, without_chains


def model(x, w, wide):
    for _ in range(3):
        x = (x @ w).relu()
        wide = wide @ wide
    return x, wide


@pytest.fixture(scope="module")
@without_chains()
def report():
    return explain(model, (meta(128, 64), meta(64, 64), meta(8, 8, dtype=torch.float64)))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_table_gives_each_kernel_and_reason_once(report):
    text, kernel = str(report), report.kernels[0]
    [row] = [line.split() for line in text.splitlines() if line.startswith(kernel.name)]
    assert row[1:5] == ["3", f"{kernel.predicted_us:.1f}", f"{kernel.inductors_us:.1f}", kernel.bound]
    assert text.count(report.declined[0].reason) == 1
    assert "3 x aten.mm.default  float64 8x8, 8x8" in text
    assert "predicted, not measured" in text
    assert max(map(len, text.splitlines())) <= 110


def test_barriers_are_shown_where_there_are_any(report):
    assert "barriers" not in str(report)
    explicit = Report("h100", [replace(report.kernels[0], barriers=(7, 2))], [])
    assert "2 of 7" in str(explicit)
    assert "2 kept, of 7 inserted" in explicit.to_html()


def test_json_has_every_launch(report):
    data = json.loads(report.to_json())
    assert [each["source"] for each in data["kernels"]] == [kernel.source for kernel in report.kernels]
    assert data["kernels"][0]["schedule"]["tile"] == vars(report.kernels[0].schedule.tile)
    assert [each["reason"] for each in data["declined"]] == [each.reason for each in report.declined]


def test_the_page_is_whole_and_refers_to_nothing_outside(report):
    page, kernel = Page(report.to_html()), report.kernels[0]
    for part in (kernel.source, kernel.schedule, kernel.runners_up[0][0], "of 227 KiB", "wide = wide @ wide"):
        assert str(part) in page.text
    assert page.tags.count("circle") == 1
    assert all(value.startswith("#") for key, value in page.attributes if key in ("href", "src"))


def test_the_users_text_stays_text(report):
    line = '/a/"><img src=x>.py:1: y = x < 1 # </pre><script>{{ 1 + 1 }}</script> \x1b[2J'
    kernels = [replace(report.kernels[0], source_line=line, source=line)]
    odd = Report("h100", kernels, [replace(report.declined[0], reason=line, source_line=line)])
    page = Page(odd.to_html())
    assert not {"img", "script"} & set(page.tags)
    assert line in page.text
    assert "\x1b" not in str(odd)


def test_an_empty_report_and_an_infinite_prediction_render(report):
    unpriced = Report("h100", [replace(report.kernels[0], predicted_us=math.inf)], [])
    assert json.loads(unpriced.to_json())["kernels"][0]["predicted_us"] is None
    for each in (unpriced, Report("mi300x", [], [])):
        assert str(each).startswith(each.target)
        assert "svg" not in Page(each.to_html()).tags


def test_a_kernel_lies_under_its_roof_and_inside_the_plot(report):
    target = target_named("h100")
    place = roofline.Place.of(report.kernels[0], target)
    assert place.operations_per_byte == 2 * 128 * 64 * 64 / (2 * (2 * 128 * 64 + 64 * 64))
    assert place.tflops < place.roof_tflops < place.peak_tflops == 989
    plot = roofline.plot(report.kernels, target)
    assert list(plot.labels.values()) == [[1, 2, 3]]
    for x, y in [*plot.points.values(), *(corner for roof in plot.roofs.values() for corner in roof)]:
        assert 0 <= x <= roofline.WIDTH
        assert 0 <= y <= roofline.HEIGHT
