from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import records
from benchmarks.fitting import timings
from benchmarks.run.rehearsal import Rehearsal, stand_in_cuda
from inductor_ext.calibrate import sweep
from inductor_ext.calibrate.cases import claimed
from inductor_ext.measure import programs
from schedules import Matmul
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
