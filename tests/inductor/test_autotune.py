"""`max-autotune`: with the simulator for a device and a scripted clock, and then on a GPU."""

import pytest
import torch

from inductor_ext.codegen import pipeline
from inductor_ext.codegen.strategies import scheduled
from inductor_ext.inductor import autotune, graph_pass
from tests.plan.formats import E4M3, E5M2, fp8, scales
from tests.support.harness import BF16, assert_accurate, compiled, in_float64, launches, randn, weight

pytestmark = pytest.mark.usefixtures("uncached")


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


def runners_up(spec):
    """To the schedule that is predicted to be fastest."""
    predicted = scheduled(spec.region, spec.hints, spec.target, spec.options)
    return [each for each, _ in pipeline.build(predicted, pipeline.traced_variant(spec), ()).runners_up]


@pytest.mark.core
def test_the_fastest_schedule_runs_and_is_remembered(clock):
    clock += [5, 4, 3, 6, 10]
    [spec] = run()
    assert (spec.schedule, clock) == (runners_up(spec)[1], [])
    assert pipeline.build(spec, pipeline.traced_variant(spec), ()).schedule == spec.schedule
    assert run() == [spec]


@pytest.mark.core
def test_inductor_keeps_what_it_is_measured_to_do_faster(clock, caplog):
    clock += [5, 4, 3, 6, 2]
    with caplog.at_level("INFO", "inductor_ext"):
        assert run() == []
    assert "measured 3.0 us, against 2.0 us" in caplog.text


@pytest.mark.core
def test_a_damaged_record_is_measured_again(clock, tmp_path):
    clock += [5, 4, 3, 6, 10, 5, 1, 3, 6, 10]
    run()
    for record in tmp_path.rglob("*.json"):
        record.write_text("[2, ")
    [spec] = run()
    assert spec.schedule == runners_up(spec)[0]


@pytest.fixture
def is_timed(monkeypatch, tmp_path):
    """Compiles and checks one matmul, and tells whether it was launched while it compiled."""
    monkeypatch.setattr(autotune, "cache_dir", lambda: tmp_path)

    def check(fn, *args, **options):
        tuned, args = compiled(fn, max_autotune=True, **options), [each.cuda() for each in args]
        with launches() as first:
            tuned(*args)
        with launches() as later:
            assert_accurate(tuned(*args), fn(*args), in_float64(fn, args))
        assert [spec.region.kind for spec in later] == ["matmul"]
        return len(first) > len(later)

    return check


@pytest.mark.core
@pytest.mark.gpu
def test_on_a_gpu(is_timed):
    assert is_timed(layer, randn(300, 512), weight(512, 520))


@pytest.mark.virtual_gpu
def test_a_scaled_product_of_fp8_is_timed(is_timed):
    def fn(a, b, scale_a, scale_b):
        return torch._scaled_mm(a, b.t(), scale_a, scale_b, out_dtype=BF16).relu()

    assert is_timed(fn, fp8(16, 64, E5M2), fp8(32, 64, E4M3), scales(), scales())


@pytest.mark.virtual_gpu
def test_fp8_weights_are_timed_against_the_library(is_timed):
    assert is_timed(lambda x, w: layer(x, w.to(x.dtype).t()), randn(16, 64), fp8(32, 64), claim="faster")


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(
    ("index", "ids", "timed"),
    [
        pytest.param(lambda ids: ids, [3, -1], True, id="as loaded"),
        pytest.param(lambda ids: (ids - 25) % 4, [24, 27], True, id="always in range"),
        pytest.param(lambda ids: ids - 24, [24, 27], False, id="less an offset"),
        pytest.param(lambda ids: torch.where(ids < 1, ids - 9, ids), [1, 3], False, id="chosen"),
        pytest.param(lambda ids: (ids * 100).long(), [0.015, 0.035], False, id="from a float"),
    ],
)
def test_a_lookup_is_timed_only_if_scratch_buffers_keep_it_in_range(is_timed, index, ids, timed):
    def fn(x, experts, ids):
        return (x @ experts[index(ids)]).relu()

    assert is_timed(fn, randn(2, 16, 32), randn(4, 32, 32), torch.tensor(ids)) == timed


@pytest.mark.virtual_gpu
def test_groups_of_rows_are_not_timed_on_offsets_of_zero(is_timed):
    def fn(x, experts, ends):
        return torch._grouped_mm(x, experts.mT, ends).relu()

    ends = torch.tensor([16, 48], dtype=torch.int32)
    assert not is_timed(fn, randn(48, 32, dtype=BF16), randn(2, 32, 32, dtype=BF16), ends)
