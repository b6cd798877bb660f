"""`max-autotune`, with the simulator for a device and a scripted clock."""

from dataclasses import replace

import pytest
import torch

from inductor_ext import pipeline
from inductor_ext.inductor import autotune, graph_pass
from tests.support.harness import assert_accurate, compiled, in_float64, launches, randn, weight

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("uncached")]


def layer(x, w):
    return (x @ w).relu()


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """The times to report, in turn: our four schedules, then Inductor's plan."""
    times = []

    def time_us(run):
        run()
        return times.pop(0)

    stopwatch = autotune.Stopwatch(torch.device("cpu"), "a clock", time_us)
    monkeypatch.setattr(graph_pass, "stopwatch_for", lambda graph: stopwatch)
    monkeypatch.setattr(autotune, "cache_dir", lambda: tmp_path)
    return times


def run():
    torch._dynamo.reset()
    args = randn(40, 128).cpu(), weight(128, 48).cpu()
    fn = compiled(layer, claim="faster")
    fn(*args)
    with launches() as seen:
        assert_accurate(fn(*args), layer(*args), in_float64(layer, args))
    return seen


def test_the_fastest_schedule_runs_and_is_remembered(clock):
    clock += [5, 4, 3, 6, 10]
    [spec] = run()
    assert (spec.rank, clock) == (2, [])
    predicted = pipeline.build(first := replace(spec, rank=0), pipeline.traced_variant(first), ())
    assert pipeline.build(spec, pipeline.traced_variant(spec), ()).schedule == predicted.runners_up[1][0]
    assert run() == [spec]


def test_inductor_keeps_what_it_is_measured_to_do_faster(clock, caplog):
    clock += [5, 4, 3, 6, 2]
    with caplog.at_level("INFO", "inductor_ext"):
        assert run() == []
    assert "measured 3.0 us, against 2.0 us" in caplog.text


def test_a_damaged_record_is_measured_again(clock, tmp_path):
    clock += [5, 4, 3, 6, 10, 5, 1, 3, 6, 10]
    run()
    for record in tmp_path.rglob("*.json"):
        record.write_text("[2, ")
    assert [spec.rank for spec in run()] == [1]


@pytest.mark.gpu
def test_on_a_gpu():
    args = randn(300, 512), weight(512, 520)
    with launches() as seen:
        got = compiled(layer, max_autotune=True)(*args)
    assert len(seen) > 4, "the candidates were not timed"
    assert_accurate(got, layer(*args), in_float64(layer, args))
