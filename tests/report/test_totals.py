"""The totals of a report, against what the virtual GPU is asked to do."""

import json
import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from benchmarks.architectures import ARCHITECTURES
from inductor_ext import explain
from tests.plan.test_never_slower import excess
from tests.support.harness import BF16, meta
from tests.virtual_gpu import gpu


def call_of(architecture, trains, device):
    model, inputs = ARCHITECTURES[architecture].build(BF16, layers=2, device=device)
    model.requires_grad_(trains)

    def call():
        output = model(**inputs).last_hidden_state
        return output.float().square().mean().backward() if trains else output

    return call


def recorded_on_the_virtual_gpu(architecture, trains, backend):
    with gpu.recording() as recorded, gpu.counting_only():
        torch.compile(call_of(architecture, trains, "cuda"), backend=backend)()
    return len(recorded.launches), recorded.peak_bytes


@pytest.mark.parametrize(
    ("architecture", "trains"),
    [
        ("LLaMA", False),
        pytest.param("GPT-2", False, marks=pytest.mark.slow),
        pytest.param("BERT", False, marks=pytest.mark.slow),
        pytest.param("LLaMA", True, marks=[pytest.mark.virtual_gpu, pytest.mark.slow]),
    ],
)
def test_launches_and_peak_memory_are_the_virtual_gpus(architecture, trains):
    """Training is explained on CUDA tensors, since the CPU's attention takes more launches backwards."""
    report = explain(call_of(architecture, trains, "cuda" if trains else "cpu"), ())
    assert not report.notes
    for totals, backend in ((report.totals, "inductor_ext"), (report.inductors_totals, "inductor")):
        launches, peak_bytes = gpu.call(recorded_on_the_virtual_gpu, architecture, trains, backend)
        assert totals.launches == pytest.approx(launches, abs=2)
        assert totals.peak_bytes == pytest.approx(peak_bytes, rel=0.05)
        assert not totals.unpriced
    for field in ("launches", "moved_bytes", "predicted_us"):
        assert getattr(report.totals, field) <= getattr(report.inductors_totals, field)
    assert excess(report) is None


@pytest.mark.core
def test_the_bytes_of_a_layer_are_counted_by_hand():
    x, w, y = 2 * 512 * 128, 2 * 128 * 1024, 2 * 512 * 1024
    report = explain(lambda x, w: (x @ w).relu(), (meta(512, 128), meta(128, 1024)))
    ours, inductors = report.totals, report.inductors_totals
    assert not report.notes
    assert (ours.launches, ours.moved_bytes, ours.peak_bytes) == (1, x + w + y, y)
    assert (inductors.launches, inductors.moved_bytes, inductors.peak_bytes) == (2, x + w + 3 * y, y)
    assert ours.predicted_us == report.kernels[0].predicted_us
    line = f"predicted {inductors.predicted_us / ours.predicted_us:.2f}× faster than Inductor: 1 launch for 2"
    assert str(report).splitlines()[0] == f"h100: {line}"
    assert next(iter(json.loads(report.to_json()).values())) == line
    assert f"<h1>h100: {line}</h1>" in report.to_html()


@pytest.mark.core
def test_gradients_count_towards_the_peak_and_cost_no_copy(monkeypatch):
    monkeypatch.setattr(
        logging.getLogger("torch.__trace"), "handlers", [logging.NullHandler()]
    )  # TORCH_TRACE
    linear = torch.nn.Linear(1024, 1024, bias=False, device="meta", dtype=BF16)

    def step(x):
        y = linear(x)
        y.backward(y.detach())

    totals = explain(step, (meta(8, 1024, dtype=BF16),)).inductors_totals
    assert (totals.launches, totals.peak_bytes) == (2, 2 * (1024 + 8) * 1024)


def test_an_op_that_cannot_be_priced_is_named():
    report = explain(F.conv1d, (meta(2, 8, 64), meta(8, 8, 3)))
    assert report.totals.unpriced == ("aten.convolution.default",)
    assert all("aten.convolution" in text for text in (str(report), report.to_html(), report.to_json()))


def test_attention_is_priced_by_its_arithmetic():
    def us(**settings):
        args = [meta(4, 32, 4096, 128) for _ in range(3)]
        return explain(F.scaled_dot_product_attention, args, settings).totals.predicted_us

    assert 4 * 4 * 32 * 4096**2 * 128 / 989e6 < us() < 2 * us(is_causal=True) < 1.3 * us()


def test_a_graph_that_inductor_cannot_schedule_here_is_still_reported():
    def failing(graph):
        raise RuntimeError("no device")

    with mock.patch("torch._inductor.graph.GraphLowering.codegen", failing):
        report = explain(lambda x, w: (x @ w).relu().sort(), (meta(512, 128), meta(128, 1024)))
    assert len(report.kernels) == 1
    assert (report.totals.launches, report.inductors_totals.launches) == (2, 3)
    assert "no device" in report.notes[0]


def test_a_dynamic_graph_is_priced_at_each_calls_sizes():
    def fn(xs):
        for x in xs:
            torch._dynamo.graph_break()
            sine(x)

    def sine(x):
        return x.sin()

    rows = (16, 32, 4096)
    report = explain(fn, ([meta(count, 1024) for count in rows],), dynamic=True)
    assert report.inductors_totals.moved_bytes == 2 * 2 * 1024 * sum(rows)
    assert "graph break" in report.notes[0]


@pytest.mark.core
def test_a_graph_with_no_ops_costs_nothing():
    assert explain(lambda x: x.contiguous(), (meta(8, 8),)).totals.launches == 0


@pytest.mark.core
def test_attention_with_dropout_is_fused_as_on_a_gpu():
    def totals(dropout_p):
        def step(*args):
            y = F.scaled_dot_product_attention(*args, dropout_p=dropout_p, is_causal=True)
            y.backward(y.detach())

        return explain(step, [meta(1, 8, 2048, 64).requires_grad_() for _ in range(3)]).totals

    assert totals(0.1) == totals(0)


@pytest.mark.core
def test_a_long_row_is_read_twice_on_both_sides():
    report = explain(lambda x: x.softmax(-1), (meta(4096, 393216, dtype=torch.float32),))
    assert report.totals.predicted_us == pytest.approx(report.inductors_totals.predicted_us, rel=0.01)


@pytest.mark.core
@torch.no_grad()
def test_a_cond_counts_its_true_branch():
    def branch(x, w):
        return (x @ w).relu()

    def fn(flag, x, w):
        return torch.cond(flag, branch, lambda x, w: branch(x, w) @ w.t() @ w, (x, w))

    args = meta(512, 128), meta(128, 1024)
    report, alone = explain(fn, (meta(dtype=torch.bool), *args)), explain(branch, args)
    assert (report.totals, report.inductors_totals) == (alone.totals, alone.inductors_totals)
    assert "true branch" in report.notes[0]


@torch.no_grad()
def test_a_loop_counts_its_body_once():
    def fn(count, x, w):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, F.gelu(x @ w)), (count, x))

    report = explain(fn, (meta(dtype=torch.int64), meta(512, 128), meta(128, 128)))
    assert report.inductors_totals.launches == report.totals.launches + 1
    assert report.totals.peak_bytes >= 2 * 512 * 128


def test_a_wrapper_that_we_cannot_launch_from_gains_nothing():
    report = explain(
        lambda x, w: (x @ w).relu(), (meta(512, 128), meta(128, 1024)), options={"cpp_wrapper": True}
    )
    assert report.totals == report.inductors_totals
    assert "cpp_wrapper is set" in report.notes[0]


def test_a_softmax_after_a_product_spares_inductor_one_launch():
    report = explain(lambda x, w: (x @ w).softmax(-1), (meta(64, 64), meta(64, 16)))
    [kernel] = report.kernels
    assert kernel.inductors_us == pytest.approx(report.inductors_totals.predicted_us, abs=1)
