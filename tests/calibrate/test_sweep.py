from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import records
from benchmarks.fitting import timings
from benchmarks.run.rehearsal import Rehearsal, stand_in_cuda
from inductor_ext.calibrate import cases, extremes, regression, sweep
from inductor_ext.calibrate.cases import claimed
from inductor_ext.calibrate.timings import Timing
from inductor_ext.measure import programs
from schedules import Matmul, chain, nested
from schedules.fitting import candidates, deduce
from schedules.target import target_named

H100 = target_named("h100")
PRODUCT, SOFTMAX = claimed(
    [programs.matmul(programs.plain, 16, 16, 64), programs.reduction(programs.softmax, 4, 64)]
)


def swept(case, link):
    with stand_in_cuda():
        return [measured.timing for measured in sweep.sweep(case, Rehearsal(), link)]


def test_the_spread_has_the_models_choice_and_every_shape_of_tile():
    problem = Matmul(2048, 2048, 2048)
    spread, everything = sweep.spread(problem, H100), candidates(problem, H100)
    assert spread[0] == deduce(problem, H100)
    shapes = [{(each.tile.block_m, each.tile.block_n) for each in some} for some in (spread, everything)]
    assert shapes[0] == shapes[1]
    assert len(spread) < len(everything)


def test_a_case_yields_what_the_fit_reads(tmp_path, link):
    context = {"measured": True, "environment": {"device": "h100"}}
    lines = (timings.to_record(timing) | context for timing in swept(PRODUCT, link))
    records.append(tmp_path / records.CALIBRATION, *lines)
    library, *ours, stream = timings.read([tmp_path])["h100"]
    launches = {(timing.strategy, timing.dependent) for timing in ours}
    assert launches == {("", False), ("", True), ("tma", False), ("ring", False)}
    assert library.choice is None
    assert stream.problem.moved_bytes == 2 * 16 * 64 * 2
    assert len({timing.choice for timing in ours if timing.is_plain}) == 2
    assert {timing.problem for timing in ours} == {library.problem}


def test_a_reduction_is_timed_under_its_own_schedule(link):
    plain, dependent, _ = swept(SOFTMAX, link)
    assert (plain.problem.columns, plain.choice.streamed, plain.dependent) == (64, False, False)
    assert dependent.dependent


def test_a_wrong_kernel_is_not_timed_and_is_blamed(link):
    def wrong(*arguments):
        problem, found = real(*arguments)
        return problem, [replace(x, run=lambda *tensors: torch.nn.init.ones_(tensors[-1])) for x in found]

    real = sweep.contenders
    with (
        mock.patch.object(sweep, "contenders", wrong),
        mock.patch.object(link, "suspect") as suspect,
        pytest.raises(AssertionError, match="disagrees"),
    ):
        swept(PRODUCT, link)
    assert "mma.sync" in suspect.call_args.args[1]


def test_attention_is_timed_and_sets_the_speed_of_nested_products(tmp_path, link):
    context = {"measured": True, "environment": {"device": "h100"}}
    [case] = claimed([cases.attention(1, 1, 16, 16)])
    records.append(
        tmp_path / records.CALIBRATION, *(timings.to_record(x) | context for x in swept(case, link))
    )
    plain, dependent, _ = timings.read([tmp_path])["h100"]
    assert (plain.strategy, plain.dependent, dependent.dependent) == ("keys", False, True)
    predicted = nested.estimate(plain.problem, nested.completed(plain.problem, plain.choice, H100), H100).us
    half_speed = replace(plain, us=2 * predicted - H100.rates.launch_us)
    assert extremes.nested_share([half_speed] * 3, H100) == {"nested_speed_share": pytest.approx(0.5)}


def test_the_cost_of_a_chained_launch_is_read_off_what_it_saves():
    plain = [Timing(Matmul(16, 1024, k), None, k / 100) for k in (1024, 2048, 4096)]
    chained = [replace(each, us=each.us - 0.75, dependent=True) for each in plain]
    fitted = regression.with_constants(H100, extremes.chained_launch(chained, plain, H100))
    assert chain.overlap_us(10, fitted) == pytest.approx(0.75)
